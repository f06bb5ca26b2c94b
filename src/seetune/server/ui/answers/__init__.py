"""The page's Answers view."""
