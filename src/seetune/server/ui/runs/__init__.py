"""The page's Runs view."""
