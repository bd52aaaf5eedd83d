"""`top_k` equals a search in exact arithmetic, bit for bit, wherever the rows lie."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import distembed as de
from distembed import search
from distembed.comm.ranks import Ranks
from distembed.planning.placement import KINDS
from distembed.table import transfer
from tests.support.by_id import CUT, WIDTH, Job, Setup, rows_of
from tests.support.searching import as_jagged, check_search, expected_top, train_and_search
from tests.support.simulated import simulate

FIXED = Setup(dynamic=None)
QUERIES = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(search, "QUERIES_PER_TILE", 5)
    monkeypatch.setattr(search, "CPU_TILE", 300)


def table_of(rows):
    model = de.EmbeddingCollection([de.EmbeddingConfig(*rows.shape, "t")])
    de.write_rows(model, "t", range(len(rows)), rows)
    return model


def assert_exact(model, queries, k, exclude=None):
    found = de.top_k(model, "t", queries, k, exclude=exclude and as_jagged(exclude))
    torch.testing.assert_close(found, expected_top(rows_of(model), queries, k, exclude), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [*KINDS, CUT], ids=str)
@pytest.mark.parametrize("dynamic", [None, de.Dynamic(ttl=2)], ids=["fixed", "dynamic"])
def test_every_placement(kind, dynamic):
    setup = Setup(kind, dynamic=dynamic)
    check_search(simulate(3, train_and_search, setup), setup)


@pytest.mark.parametrize(
    "setup", [Setup(CUT, de.Host(130), data_type="BF16"), Setup("row_wise", de.Host(130), None, "FP16")]
)
def test_cached_and_half_precision_tables(setup):
    check_search(simulate(2, train_and_search, setup), setup)


@pytest.mark.parametrize("order", ["rising", "falling", "equal", "an ulp apart", "of every size"])
@pytest.mark.parametrize("k", [0, 1, 12, 500])
def test_rows_in_awkward_orders(order, k, monkeypatch):
    torch.manual_seed(k)
    row, steps = torch.rand(1, WIDTH), torch.arange(400.0)[:, None]
    rows = {
        "rising": row * steps,
        "falling": row * -steps,
        "equal": row.repeat(400, 1),
        "an ulp apart": row + torch.randint(3, (400, WIDTH)) * 2**-24,
        "of every size": torch.randn(400, WIDTH) * 10.0 ** torch.randint(-12, 12, (400, 1)),
    }[order]
    exclude = [[], [0, 399, 398, 1], list(range(395)), list(range(400)), list(range(0, 400, 2))]
    model, expected = table_of(rows), expected_top(dict(enumerate(rows.tolist())), QUERIES, k, exclude)
    for backend, few in ("numba", 0), ("numba", 5), ("reference", 0):  # the last is also the way of a GPU
        monkeypatch.setattr(search, "FEW_QUERIES", few)
        with de.flags.override(backend=backend):
            found = de.top_k(model, "t", QUERIES, k, exclude=as_jagged(exclude))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_lone_query_notices_bad_rows_and_overflow():
    model = table_of(torch.full((40, WIDTH), 1e30))
    with pytest.raises(de.InputError, match="could overflow"):
        de.top_k(model, "t", torch.full((1, WIDTH), 1e30), 2)
    de.write_rows(model, "t", [33], torch.full((1, WIDTH), torch.inf))
    with pytest.raises(de.InputError, match="row of id 33 is not finite"):
        de.top_k(model, "t", torch.zeros(1, WIDTH), 2)


def test_autocast_and_cheaper_products_change_nothing(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(search, "CPU_TILE", 2**13)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert_exact(table_of(1 + torch.randn(500, 32) / 300), torch.rand(5, 32).bfloat16(), 3)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_quantised_tables_rank_the_rows_that_they_keep():
    pruned = de.quantize(FIXED.collection("cpu"), de.DataType.INT4, keep={"t": torch.arange(300) % 3 == 0})
    job = Job(None, Setup())
    assert_exact(de.quantize(job.model), QUERIES, 2)
    job.train(range(2))
    plan = de.plan(job.setup.collection(), de.Topology(2), sharding={"t": CUT})
    for served in pruned, de.shard_for_inference(de.quantize(job.model), ["cpu"] * 2, plan):
        assert_exact(served, QUERIES, 120, [[0, 3]] * 5)


def test_a_dynamic_table_that_is_not_sharded_has_no_rows():
    scores, ids = de.top_k(Setup().collection("cpu"), "t", QUERIES.tolist(), 2)
    assert scores.isneginf().all() and ids.tolist() == [[-1, -1]] * 5


def search_for_one(group, setup):
    de.top_k(Job(group, setup).model, "t", QUERIES[:1], 1)


@pytest.mark.parametrize(("kind", "tables"), [("row_wise", 0), ("data_parallel", 0), ("column_wise", 1)])
def test_rows_travel_only_to_join_their_columns(kind, tables, monkeypatch):
    sizes, all_to_all = [], Ranks.all_to_all

    def noting(self, tensor, send, receive, call):
        sizes.append(sum(receive) * tensor.is_floating_point())
        return all_to_all(self, tensor, send, receive, call)

    monkeypatch.setattr(Ranks, "all_to_all", noting)
    simulate(2, search_for_one, replace(FIXED, sharding=kind, rows=3000))
    assert 0 <= sum(sizes) - tables * 3000 * WIDTH < 100 and 4 * max(sizes, default=0) <= transfer.CHUNK_BYTES


def refused(group):
    job, good = Job(group, replace(FIXED, sharding="row_wise")), (QUERIES, 2, None)
    falling = de.JaggedTensor(torch.arange(4), offsets=torch.tensor([0, 3, 2, 4, 4, 4]))
    for match, *arguments in [
        (r"shape \(queries, 6\)", QUERIES[0], 2, None),
        (r"shape \(queries, 6\)", QUERIES.T, 2, None),
        ("query 0 is not finite", QUERIES.double() * 1e300, 2, None),
        ("could overflow", QUERIES.sign() * 1e38, 2, None),
        ("k is -1", QUERIES, -1, None),
        ("k is 2.0", QUERIES, 2.0, None),
        ("expected a JaggedTensor", QUERIES, 2, [[1]] * 5),
        ("4 bags, expected one for each of the 5", QUERIES, 2, as_jagged([[1]] * 4)),
        ("id 300 is outside", QUERIES, 2, as_jagged([[300]] * 5)),
        ("offset 2 is 2", QUERIES, 2, falling),
    ]:
        queries, k, exclude = arguments if job.rank else good
        with pytest.raises(de.InputError, match=match):
            de.top_k(job.model, "t", queries, k, exclude=exclude)
    assert_exact(job.model, QUERIES, 2)
    de.write_rows(job.model, "t", [290], torch.full((1, WIDTH), torch.nan))
    with pytest.raises(de.InputError, match="row of id 290 is not finite"):
        de.top_k(job.model, "t", QUERIES, 2)


def test_a_bad_call_on_one_rank_raises_on_all():
    simulate(2, refused)


def wrapped(group, kind):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = FIXED.collection("cpu")
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    assert_exact(model, QUERIES[group.rank() :], 4)


def test_real_ranks(ranks):
    setup = Setup(CUT)
    check_search(ranks(2, train_and_search, setup), setup)
    for kind in "ddp", "fsdp":
        ranks(2, wrapped, kind)
