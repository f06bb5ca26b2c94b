"""Fitting a run into the memory and the disk, before it starts."""
