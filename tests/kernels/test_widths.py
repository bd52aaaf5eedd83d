"""The Numba kernels pick their tiles by width, so every width around a tile's edges is tried."""

import pytest
import torch

from distembed import flags
from distembed_kernels.update import rules
from tests.kernels.cases import F16, F32, make
from tests.kernels.test_lookup import assert_pooled
from tests.kernels.test_update import EVERYTHING, check

WIDTHS = [*range(1, 20), *(edge + step for edge in (32, 64, 96, 128, 192, 256) for step in range(-1, 6))]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def on_numba():
    with flags.override(backend="numba"):
        yield


@pytest.mark.parametrize(("dtype", "weighted"), [(F32, False), (F32, True), (F16, False)])
def test_lookup(dtype, weighted):
    case = make([(7, width, dtype) for width in WIDTHS], weighted=weighted)
    assert_pooled(case, *case.lookup(CPU))


@pytest.mark.parametrize("rule", [rules.SGD, rules.ROWWISE_ADAGRAD, rules.ADAM])
def test_update(rule):
    check(make([(7, width, F32) for width in WIDTHS]), CPU, rule, EVERYTHING)


@pytest.mark.parametrize("width", [3, 12, 100, 130])
def test_overlapping_tiles_add_each_block_of_a_long_bag_once(width):
    case = make([(500, width, F32)], lengths=[[2500, 1]])
    assert_pooled(case, *case.lookup(CPU))
    check(case, CPU, rules.ROWWISE_ADAGRAD, EVERYTHING)
