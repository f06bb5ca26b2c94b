"""`seetune predict`: answers to pictures and rows that have none, as one JSON line each."""
