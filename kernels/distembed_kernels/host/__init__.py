"""Numba loops over host memory and files, for the cached storage tiers, checkpoints and padding. Each has one
version whatever the compute device, and none is an op."""
