"""Numba loops for the cached storage tiers and for checkpoints. They work on host memory and files whatever
the compute device, so each has one version and none is an op."""
