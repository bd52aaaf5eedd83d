"""Numba loops over host memory and files, for the cached storage tiers, checkpoints, padding and search.

Each has one version whatever the compute device, and none is an op.
"""
