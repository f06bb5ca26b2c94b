"""How near a generated answer is to the right ones. `table.py` lists the metrics."""
