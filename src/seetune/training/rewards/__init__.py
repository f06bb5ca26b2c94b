"""Reward functions, and the advantages and measures that follow from their values."""
