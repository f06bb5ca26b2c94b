"""`seetune correct`: right answers, saved as rows of a new file."""
