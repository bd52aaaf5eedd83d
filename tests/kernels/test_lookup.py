import numpy as np
import pytest
import torch
import torch.nn.functional as F

from distembed_kernels.lookup import lookup
from tests.kernels import oracle
from tests.kernels.cases import CASES, F32, ints, make, mixed


def assert_pooled(case, out, faults):
    expected, expected_faults = oracle.lookup(case)
    covered = ~np.isnan(expected)
    np.testing.assert_allclose(out.numpy()[covered], expected[covered], rtol=1e-5, atol=3e-5)
    assert faults == expected_faults


@pytest.mark.parametrize("name", CASES)
def test_lookup_matches_the_oracle(backend, name):
    case = CASES[name]()
    assert_pooled(case, *case.lookup(backend))


@pytest.mark.parametrize("name", CASES)
def test_weight_grad_matches_the_oracle(backend, name):
    case = CASES[name]()
    np.testing.assert_allclose(case.weight_grad(backend), oracle.weight_grad(case), rtol=1e-5, atol=1e-4)


def test_the_oracle_is_torchs_embedding_bag():
    case = make([(9, 6, F32)], weighted=True)
    weights = case.weights.requires_grad_()
    out = F.embedding_bag(case.ids, case.tables[0], case.offsets[:-1], mode="sum", per_sample_weights=weights)
    out.flatten().backward(case.grad)
    case = case.but(weights=weights.detach())
    assert_pooled(case, out.detach().flatten(), 0)
    np.testing.assert_allclose(weights.grad, oracle.weight_grad(case), atol=1e-5)


def test_overlapping_bags_are_each_pooled(backend):
    case = make([(9, 4, F32)], lengths=[[300, 0, 0, 0, 0]]).but(
        offsets=torch.tensor([0, 300, 0, 300, 0, 300])
    )
    assert_pooled(case, *case.lookup(backend))


def test_a_bad_id_hides_its_weight_and_other_rows(backend):
    case = make([(3, 4, F32)], lengths=[[2, 1]], weighted=True).but(ids=torch.tensor([1, 3, -1]))
    case.tables[0][[0, 2]] = case.weights[1:] = torch.nan
    assert_pooled(case, *case.lookup(backend))


def test_a_bags_sum_does_not_depend_on_the_batch(backend):
    """So a table gives the same bits whichever tables share its call."""
    case = make([(20, 8, F32)], lengths=[[7, 300, 3]], weighted=True)
    padding = case.offsets[-1].repeat(400)  # as many bags as ids
    sparse = case.but(offsets=torch.cat([case.offsets, padding]))
    assert torch.equal(case.lookup(backend)[0], sparse.lookup(backend)[0])


def test_tables_need_no_alignment(backend):
    case = mixed()
    shifted = [torch.cat([t.new_zeros(1), t.flatten()]).to(backend)[1:].view(t.shape) for t in case.tables]
    ids = torch.cat([case.ids[:1], case.ids]).to(backend)[1:]
    out, faults = lookup(shifted, ids, case.offsets.to(backend), None, case.segments, len(case.grad))
    assert_pooled(case, out.cpu(), faults.item())


def test_segments_are_read_again_when_changed_in_place(backend):
    case = make([(9, 4, F32)])
    inputs = ([case.tables[0].to(backend)], case.ids.to(backend), case.offsets.to(backend), None)
    for mean in (0, 1):
        case.segments[0, 5] = mean
        out, faults = lookup(*inputs, case.segments, len(case.grad))
        assert_pooled(case, out.cpu(), faults.item())


@pytest.mark.parametrize(
    "segment",
    [(1, 0, 5, 0, 4, 0), (-1, 0, 5, 0, 4, 0), (0, 1, 5, 0, 4, 0), (0, 0, 5, 1, 4, 0), (0, 0, 5, 16, -4, 0)],
)
@pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
def test_a_segment_outside_its_buffers_is_refused(backend, segment):
    case = make([(9, 4, F32)]).but(segments=ints([segment], 6))
    for call in (case.lookup, case.weight_grad):
        with pytest.raises(ValueError, match="outside"):
            call(backend)
