"""The page's Ask tab, and the forms that correct an answer."""
