"""The hot loops of distembed.

Each op is a package: `__init__` holds its contract, `reference` is plain torch, `cpu` is Numba and `gpu` is
Triton. The training ops are functions that take `tables.Tables` and `segments.Bags`, which are prepared once
and reused. The ops that exported programs call are `torch.ops.distembed.*`, and take tensors and numbers.

These words have one meaning throughout:

- A *bag* is the ids of one sample and feature. A *segment* is a range of bags that use one table.
- A *descriptor* is a row of int64 numbers and addresses from which a kernel learns about one table.
- A *bad* id lies outside its table. The ops count those in a batch's `faults`, and read no row for them.
- A *launch plan* is what a backend derives from the tables and segments alone. It is computed once.
- In the update, a *run* is the sorted ids that refer to one row.
- A *tile* is the rows and columns that one Triton program, or one pass of a Numba loop, holds in registers.
"""
