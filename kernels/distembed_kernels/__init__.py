"""The hot loops of distembed, as `torch.ops.distembed.*`.

Each op is a package: `__init__` holds its contract, schema and fake; `reference` is plain torch,
`cpu` is Numba and `gpu` is Triton. Ops take tensors and numbers only.
"""
