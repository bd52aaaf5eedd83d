"""Random mixtures of everything that the other tests try one at a time."""

import numpy as np
import pytest
import torch

from distembed_kernels.update.rules import KERNEL_RULES
from tests.kernels import oracle
from tests.kernels.cases import BF16, F16, F32, make, with_bad_ids
from tests.kernels.test_lookup import assert_pooled
from tests.kernels.test_routing import check_route
from tests.kernels.test_update import EVERYTHING, check


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 60))]
)
def test_a_random_call_matches_the_oracle(backend, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    widths = pick((1, 2, 3, 6, 17, 33), (4, 8, 12, 24, 40), (8, 16, 64, 136))
    shapes = [(pick(1, 3, 20), pick(*widths), pick(F32, F32, F16, BF16)) for _ in range(pick(1, 2, 4))]
    features = [(int(random.integers(len(shapes))), pick(0, 1)) for _ in range(pick(1, 3, 5))]
    lengths = random.integers(0, pick(2, 4, 12), (len(features), pick(1, 4, 9)))
    lengths.flat[random.integers(lengths.size)] = pick(0, 5, 70, 290)
    dtype = pick(torch.int32, torch.int64)
    case = make(shapes, features, weighted=pick(False, True), dtype=dtype, lengths=lengths, seed=seed)
    case = pick(case, with_bad_ids(case))
    case = case.but(segments=case.segments[random.permutation(len(features))])

    assert_pooled(case, *case.lookup(backend))
    np.testing.assert_allclose(case.weight_grad(backend), oracle.weight_grad(case), rtol=1e-5, atol=1e-4)
    check(case, backend, pick(*KERNEL_RULES), EVERYTHING)
    rows = [shapes[table][0] for table in case.segments[:, 0]]
    check_route(backend, case, [sorted(random.integers(0, n + 1, pick(0, 1, 3))) for n in rows], dtype)
