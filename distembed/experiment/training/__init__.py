"""`distembed train`: `run` sets a run up and writes its summary, and `trainer` has the training loop."""
