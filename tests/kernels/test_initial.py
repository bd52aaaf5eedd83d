from statistics import NormalDist

import numpy as np
import pytest
import torch

from distembed import flags
from distembed_kernels import noise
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


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("limit", [8, 1.5])
def test_normal_values_are_the_quantiles_of_the_bits(backend, dtype, limit):
    mean, std, (rows, width) = 0.25, 0.5, (50, 37)
    out, exact = (torch.empty(rows, width, dtype=each, device=backend) for each in (dtype, F32))
    arguments = -7, 2**33, None, 3, mean - limit * std, mean + limit * std, std
    initialise(out, *arguments)
    with flags.override(backend="reference"):
        initialise(exact, *arguments)
    assert torch.equal(out, exact.to(dtype))

    def quantile(bits):
        tail = 2 * NormalDist().cdf(-limit)
        size = -NormalDist().inv_cdf((tail + (1 - tail) * (bits % 2**31) / 2**31) / 2)
        return mean + std * (-size if bits >> 31 else size)

    expected = [[quantile(oracle.bits(-7, 2**33 + r, 3 + c)) for c in range(width)] for r in range(rows)]
    torch.testing.assert_close(exact.cpu(), torch.tensor(expected), atol=2e-4, rtol=0)


def test_normal_values_are_accurate_into_the_tails_and_never_change():
    counts = torch.logspace(0, 31, 5000, 2, dtype=torch.float64).long().clamp(max=2**31 - 1)
    exact = -torch.special.ndtri(counts.double() / 2**32)
    assert (noise.normal(counts, 1) - exact).abs().max() < noise.NORMAL_ERROR
    out = torch.empty(1, 3)  # checkpoints leave out rows that were never written
    initialise(out, 5, 0, None, 0, -8.0, 8.0, 1.0)
    assert out.tolist() == [[-0.762301504611969, 0.29962819814682007, -0.4088665544986725]]
