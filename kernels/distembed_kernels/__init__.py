"""The hot loops of distembed.

Each op is a package: `__init__` holds its contract, `reference` is plain torch, `cpu` is Numba and `gpu` is
Triton. The training ops are functions that take `tables.Tables` and `segments.Bags`, which are prepared once
and reused. The ops that exported programs call are `torch.ops.distembed.*`, and take tensors and numbers.
"""
