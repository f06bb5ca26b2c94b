"""The page's Train view."""
