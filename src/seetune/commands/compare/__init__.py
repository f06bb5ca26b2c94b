"""`seetune compare`: the settings and the stored scores of runs, side by side. It imports no torch."""
