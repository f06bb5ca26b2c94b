"""Training: `run.py` has the phases of a run, `loop.py` its steps, and `step.py` one of them."""
