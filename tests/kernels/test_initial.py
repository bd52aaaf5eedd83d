import numpy as np
import pytest
import torch

from distembed_kernels.initial import initialise
from tests.kernels import oracle
from tests.kernels.cases import BF16, F16, F32


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(
    ("shape", "key", "first_row", "rows", "first_column"),
    [
        ((40, 36), 1, 0, None, 0),
        ((1100, 1), 2**31 + 7, 2**31 + 1, None, 5),
        ((3, 259), -(2**63), 2**40, [9, 0, 2**33], 1),
        ((0, 4), 0, 0, None, 0),
    ],
)
def test_values_are_exactly_the_definitions(backend, dtype, shape, key, first_row, rows, first_column):
    low, high = -0.013, 0.21
    out = torch.full((shape[0] + 1, shape[1]), 9, dtype=dtype, device=backend)
    listed = None if rows is None else torch.tensor(rows, device=backend)
    initialise(out[:-1], key, first_row, listed, first_column, low, high)
    bits = [
        [oracle.bits(key, first_row + row, first_column + column) for column in range(shape[1])]
        for row in rows or range(shape[0])
    ]
    uniform = (np.array(bits, np.int64).reshape(shape) >> 8) / 2**24
    expected = float(np.float32(low)) + uniform * float(np.float32(high - low))
    assert torch.equal(out[:-1].cpu(), torch.tensor(expected).float().to(dtype))
    assert (out[-1] == 9).all()


def test_values_are_uniform_and_uncorrelated():
    out = torch.empty(1000, 1000)
    initialise(out, 5, 0, None, 0, 0.0, 1.0)
    counts = out.histc(100, 0, 1)
    assert ((counts - 1e4) ** 2 / 1e4).sum() < 170  # chi-squared with 99 degrees: 1 in 100,000 is above
    centred = (out - 0.5) * 12**0.5
    for product in (centred[1:] * centred[:-1], centred[:, 1:] * centred[:, :-1]):
        assert product.mean().abs() < 5e-3
