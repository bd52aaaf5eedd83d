"""Splits the bags of each feature among the row blocks of its table.

Each row block gets a copy of every bag of the feature with only the ids in its range, renumbered from the
range's start and in their order. A feature with one row block is just checked and copied.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_bags, check_faults

FIRST_BAG, BAGS, FIRST_BLOCK, BLOCKS = range(4)  # columns of `features`
ROW_START, ROW_STOP, OUT_BAG = range(3)  # columns of `blocks`


def _fake(
    ids: Tensor,
    offsets: Tensor,
    features: Tensor,
    blocks: Tensor,
    bags: int,
    dtype: torch.dtype,
    trace: bool,
    faults: Tensor,
) -> tuple[Tensor, ...]:
    return (
        ids.new_empty(ids.shape, dtype=dtype),
        ids.new_empty(bags, dtype=dtype),
        ids.new_empty(bags + 1, dtype=torch.int64),
        ids.new_empty(ids.shape if trace else 0, dtype=torch.int64),
    )


@define(
    "route(Tensor ids, Tensor offsets, Tensor features, Tensor blocks, SymInt bags, ScalarType dtype,"
    " bool trace, Tensor(a!) faults) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
)
def route(
    ids: Tensor,
    offsets: Tensor,
    features: Tensor,  # [features, 4] int64, on the CPU; they share no bags
    blocks: Tensor,  # [row blocks, 3] int64, on the CPU; a feature's ranges ascend without gaps from row 0
    bags: int,  # output bags; a row block fills `BAGS` of them from `OUT_BAG`, and any others are empty
    dtype: torch.dtype,  # of the routed ids and lengths; int32 only if every range is shorter than 2**31
    trace: bool,
    faults: Tensor,  # its first word gains the number of bad ids and bad bags (see `segments`)
) -> tuple[Tensor, ...]:
    """Returns the routed ids; their lengths [bags] and int64 offsets [bags + 1]; and with `trace`, each
    one's int64 position in `ids`. Bad ids are left out.

    So that the host need not wait for a size, the ids and positions have room for all of `ids`. What lies
    past the last offset is undefined.
    """
    check_bags(ids, offsets)
    check_faults(faults, ids.device)
    if not _is_sound(features.numpy().tobytes(), blocks.numpy().tobytes(), offsets.numel(), bags):
        raise ValueError("features must list the row blocks in order and stay within the bags")
    return implementation(__name__, ids.device).route(
        ids, offsets, features, blocks, bags, dtype, trace, faults
    )


@lru_cache(maxsize=64)  # most calls repeat an earlier one's layout
def _is_sound(features: bytes, blocks: bytes, offsets: int, bags: int) -> bool:
    feature = np.frombuffer(features, np.int64).reshape(-1, 4)
    block = np.frombuffer(blocks, np.int64).reshape(-1, 3)
    return not (
        (feature < 0).any()
        or (block < 0).any()
        or (feature[:, FIRST_BAG] + feature[:, BAGS] >= offsets).any()
        or (feature[:, BLOCKS] < 1).any()
        or (feature[:, FIRST_BLOCK] != feature[:, BLOCKS].cumsum() - feature[:, BLOCKS]).any()
        or feature[:, BLOCKS].sum() != len(block)
        or (block[:, OUT_BAG] + feature[:, BAGS].repeat(feature[:, BLOCKS]) > bags).any()
    )
