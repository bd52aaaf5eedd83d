"""The two ops as decompositions into plain torch, for portable exports."""

from typing import Any

from torch import Tensor

from distembed.inference.checks import assert_none
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import reference, shared_linear
from distembed_kernels.shared_lookup import shared_lookup


def _lookup(packed: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    layout = Layout(*fields)
    safe = ids.clamp(0, layout.rows - 1)
    assert_none((safe != ids).sum(), f"an id of the shared embedding is outside 0 to {layout.rows - 1}")
    return layout.decode(packed, safe)


def _linear(packed: Tensor, x: Tensor, *fields: Any) -> Tensor:
    return reference.product(packed, x, Layout(*fields))


PORTABLE = {shared_lookup: _lookup, shared_linear: _linear}
