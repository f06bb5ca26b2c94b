"""From indexed rows to each step's packed batches."""
