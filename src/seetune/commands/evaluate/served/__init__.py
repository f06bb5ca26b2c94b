"""`seetune eval --endpoint`: a server's answers to the held-out rows, beside the run's own."""
