"""The commands. `api.py` has the public functions, and the other files do their work."""
