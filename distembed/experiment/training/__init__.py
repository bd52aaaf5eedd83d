"""`distembed train`: `run` prepares a run, and `trainer` loops over it."""
