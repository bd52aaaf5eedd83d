"""`distembed train`: `start` prepares a run, and `trainer` loops over it."""
