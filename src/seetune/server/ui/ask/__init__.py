"""The page's Ask view."""
