import numpy as np
import pytest
import torch
import torch.nn.functional as F

from distembed_kernels.check_batch import count_bad_ids
from distembed_kernels.lookup import lookup
from distembed_kernels.segments import BAD_IDS
from distembed_kernels.tables import Table, Tables
from tests.kernels import oracle
from tests.kernels.cases import BF16, CASES, F16, F32, ints, is_defined, make, mixed, no_faults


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
    found = case.weight_grad(backend)
    if is_defined(name, backend):
        np.testing.assert_allclose(found, oracle.weight_grad(case), rtol=1e-5, atol=1e-4)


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
    tables, bags = Tables([*map(Table, shifted)], backend), case.bags(backend)._replace(ids=ids)
    assert_pooled(case, lookup(tables, bags, case.grad.to(backend, copy=True)).cpu(), 0)


def test_a_launch_plan_follows_the_tables_that_it_is_given(backend):
    case, narrow = make([(9, 8, F32)]), make([(9, 8, F16)], seed=1).tables
    tables, bags, out = case.described(backend), case.bags(backend), case.grad.to(backend, copy=True)
    assert_pooled(case, lookup(tables, bags, out).cpu(), 0)
    tables.replace(0, Table(narrow[0].to(backend)))
    assert_pooled(case.but(tables=narrow), lookup(tables, bags, out).cpu(), 0)


def test_ids_past_the_last_bag_are_ignored(backend):
    case = mixed(weighted=True)
    padding = torch.tensor([3, -1, 2**40] * 200)
    padded = case.but(
        ids=torch.cat([case.ids, padding]), weights=torch.cat([case.weights, padding * torch.nan])
    )
    assert_pooled(case, *padded.lookup(backend))
    assert torch.equal(padded.weight_grad(backend), F.pad(case.weight_grad(backend), (0, len(padding))))


@pytest.mark.parametrize("name", ["mixed", "bad ids", "bad int32 ids", "segments out of order, with gaps"])
def test_bad_ids_are_counted_without_a_lookup(backend, name):
    case, faults = CASES[name](), no_faults(backend)
    count_bad_ids(case.shapes(), case.bags(backend), faults)
    assert faults[BAD_IDS] == oracle.visit(case)[1]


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


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_half_precision_result_is_the_float32_one_rounded(backend, dtype):
    shapes = [(9, 1, F32), (9, 37, F32), (9, 16, BF16), (9, 136, F32)]
    for case in (
        make(
            shapes, [(0, 1), (1, 0), (2, 1), (3, 0)], lengths=[[1, 0, 3], [2, 1100, 1], [1, 2, 1], [0, 1, 2]]
        ),
        make([(9, 16, F16)], batch=20, weighted=True),
        make([(9, 12, F16), (9, 16, BF16)]),
    ):
        case.tables[0][:4, 0] = torch.tensor([torch.nan, torch.inf, 1e5, 1 + 2**-8])
        case.tables[-1][::2, 1] = torch.nan
        out = torch.empty_like(case.grad, dtype=dtype, device=backend)
        lookup(case.described(backend), case.bags(backend), out)
        torch.testing.assert_close(
            out.cpu(), case.lookup(backend)[0].to(dtype), atol=0, rtol=0, equal_nan=True
        )
