"""The page's Data view."""
