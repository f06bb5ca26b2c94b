"""Labelled pictures as their tools write them. Each format has a file, and `sets.py` turns what it reads into rows."""
