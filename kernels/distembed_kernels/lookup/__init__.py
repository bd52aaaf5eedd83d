"""Pooled lookup in many tables at once. A sequence lookup is a bag per id."""

from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import DTYPES, Bags, check_faults
from distembed_kernels.tables import Tables


def lookup(tables: Tables, bags: Bags, out: Tensor, faults: Tensor | None = None) -> Tensor:
    """Writes each bag's pooled rows to the flat buffer `out`, where `bags.segments` says, and returns `out`.

    Other elements of `out` are undefined. Sums are taken in float32, and rounded to the nearest value if
    `out` is float16 or bfloat16.

    `faults` comes from `check_batch` and serves one lookup. The number of out-of-range ids and offsets is
    added to `faults[BAD_IDS]`.
    """
    bags.check(out, out.dtype if out.dtype in DTYPES else DTYPES[0])
    if tables.device != out.device:
        raise ValueError(f"the ids are on {out.device}, but the tables are on {tables.device}")
    if faults is not None:
        check_faults(faults, tables.device)
    load(__name__, bags.backend).lookup(tables, bags, out, faults)
    return out
