"""`read_rows`, `write_rows` and `iter_rows`, for fixed and dynamic tables."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import distembed as de
from distembed.comm.ranks import Ranks
from distembed.planning.placement import KINDS
from distembed.table import transfer
from tests.support.batches import one_hot
from tests.support.by_id import (
    CUT,
    RAW_IDS,
    WIDTH,
    Job,
    Setup,
    assert_close,
    check_write_and_read,
    rows_of,
    values,
    write_and_read,
)
from tests.support.simulated import simulate

FIXED = Setup(dynamic=None)
WAITING = de.Dynamic(admit_after=2, evict="lfu", ttl=3)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 2048)


@pytest.mark.parametrize(
    ("world", "setup"),
    [
        (1, Setup(rows=200)),
        (3, Setup(CUT, dynamic=WAITING)),
        (2, Setup("data_parallel", data_type="BF16")),
        (2, Setup("row_wise", de.Host(130), WAITING, "FP16")),
        (3, replace(FIXED, sharding=CUT, storage=de.Host(130))),
        (2, replace(FIXED, sharding="data_parallel", data_type="FP16")),
    ],
)
def test_writes_and_reads_match_a_dictionary(world, setup):
    check_write_and_read(simulate(world, write_and_read, setup), setup)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dynamic", [None, de.Dynamic(), WAITING])
@pytest.mark.parametrize("tier", ["resident", "ssd"])
def test_every_placement_and_tier(kind, dynamic, tier, tmp_path):
    storage = de.SSD(tmp_path, 130) if tier == "ssd" and kind != "data_parallel" else None
    setup = Setup(kind, storage, dynamic)
    check_write_and_read(simulate(4, write_and_read, setup), setup)


def refused(group, setup):
    job, good = Job(group, setup), [3, 4]
    job.train([0])
    before = job.rows()
    cases = [
        ("no table 'x'|calls write_rows of table 'x'", "x", good, values(good, 0)),
        (r"shape \(2, 6\)", "t", good, torch.zeros(2, 5)),
        (r"shape \(2, 6\)", "t", good, torch.zeros(3, WIDTH)),
        ("1-D integers", "t", [1.0, 2.0], values(good, 0)),
        ("1-D integers", "t", [good], values(good, 0)),
        ("not an array of numbers", "t", ["a", "b"], values(good, 0)),
        (r"2\*\*63 or more", "t", np.array([1, 2**63], np.uint64), values(good, 0)),
        ("too large for torch.float16", "t", good, torch.full((2, WIDTH), 1e6)),
    ]
    if setup.dynamic:
        cases.append(("find no room", "t", RAW_IDS, values(RAW_IDS, 0)))
    else:
        cases += [("outside the table", "t", [3, id_], values(good, 0)) for id_ in (-1, setup.rows)]
    for match, *arguments in cases:
        with pytest.raises(de.InputError, match=match):
            de.write_rows(job.model, *(arguments if job.rank == 1 else ("t", good, values(good, 0))))
    with pytest.raises(de.InputError, match="1-D integers"):
        de.read_rows(job.model, "t", [0.5] if job.rank else good)
    with pytest.raises(de.InputError, match=r"no table 'x'; it has \['t'\]"):
        de.iter_rows(job.model, "x")
    assert job.rows() == before
    job.train([1])


@pytest.mark.parametrize("setup", [FIXED, Setup(dynamic=de.Dynamic(evict=None)), Setup()])
def test_a_bad_call_on_one_rank_raises_on_all_and_changes_nothing(setup):
    simulate(2, refused, replace(setup, sharding="row_wise", data_type="FP16"))


def write_in_chunks(group, setup, steps_between):
    job, kept = Job(group, setup), []
    with pytest.raises(de.InputError, match=r"find no room.* twice the number of ids"):
        for chunk in torch.arange(setup.rows).split(50):
            ids = chunk.tolist()[job.rank :: job.world]
            de.write_rows(job.model, "t", ids, values(ids, 0))
            kept += chunk.tolist()
            if steps_between:
                job.optimizer.step()
    assert job.rows() == dict(zip(kept, values(kept, 0).tolist(), strict=True)) and len(kept) > 700


@pytest.mark.parametrize(("world", "sharding"), [(2, CUT), (2, "data_parallel")])
@pytest.mark.parametrize("steps_between", [False, True])
def test_writes_within_the_capacity_keep_every_row_or_raise(world, sharding, steps_between):
    simulate(world, write_in_chunks, Setup(sharding, rows=1000), steps_between)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_write_to_a_full_table_evicts_trained_rows_but_not_those_of_the_write_before(evict):
    job = Job(None, Setup(dynamic=de.Dynamic(evict=evict), rows=120))
    job.train([0, 0])
    de.write_rows(job.model, "t", range(-70, -10), values(range(60), 0))
    with pytest.raises(de.InputError, match="would evict rows that were just written"):
        de.write_rows(job.model, "t", range(-200, -130), values(range(70), 0))
    assert len(job.rows()) == 120 and job.rows().keys() >= set(range(-70, -10))


def write_everything(group):
    job = Job(group, replace(FIXED, rows=3000))
    de.write_rows(job.model, "t", range(3000), values(range(3000), job.rank))
    assert torch.equal(de.read_rows(job.model, "t", range(3000)), values(range(3000), 0))
    assert max(rows.nbytes for _, rows in de.iter_rows(job.model, "t")) <= transfer.CHUNK_BYTES


def test_values_travel_in_bounded_rounds(monkeypatch):
    sizes, all_to_all = [], Ranks.all_to_all

    def noting(self, tensor, send, receive, call):
        sizes.append(4 * sum(receive) * tensor.is_floating_point())
        return all_to_all(self, tensor, send, receive, call)

    monkeypatch.setattr(Ranks, "all_to_all", noting)
    simulate(2, write_everything)
    assert 0 < max(sizes) <= transfer.CHUNK_BYTES


def test_a_write_between_backward_and_step_is_trained_on():
    job = Job(None, Setup())
    job.model(one_hot(t=[7])).values().sum().backward()
    de.write_rows(job.model, "t", [7], torch.ones(1, WIDTH))
    job.optimizer.step()
    torch.testing.assert_close(job.rows(), {7: [1 - 0.25 / 1.5] * WIDTH})


def test_an_unsharded_table():
    model = FIXED.collection("cpu")
    weight = model.embedding_bags["t"].weight
    expected = weight.detach().clone()
    de.write_rows(model, "t", np.array([5, 2, 5], np.int32), np.arange(18.0).reshape(3, WIDTH))
    expected[[5, 2]] = torch.arange(12.0).view(2, WIDTH)
    assert torch.equal(weight, expected)
    assert torch.equal(de.read_rows(model, "t", [2, 9, 2]), expected[[2, 9, 2]])
    assert de.read_rows(model, "t", []).shape == (0, WIDTH)
    de.write_rows(model, "t", torch.arange(300).flip(0), weight)
    assert rows_of(model) == dict(enumerate(expected.flip(0).tolist()))


def test_models_that_cannot_be_written_to_say_why():
    dynamic = Setup().collection("cpu")
    assert rows_of(dynamic) == {} and not de.read_rows(dynamic, "t", [-5]).any()
    for match, model in [
        ("until it is sharded", dynamic),
        ("meta device", FIXED.collection()),
        ("is quantised", de.quantize(FIXED.collection("cpu"))),
        ("two tables are named 't'", nn.ModuleList([FIXED.collection("cpu"), FIXED.collection("cpu")])),
    ]:
        with pytest.raises(de.InputError, match=match):
            de.write_rows(model, "t", [1], values([1], 0))


@pytest.mark.parametrize(("data_type", "remap"), [("INT4", "hash"), ("NFP8", "array"), ("INT8", None)])
def test_a_quantised_table_reads_as_its_lookups_do(data_type, remap):
    model, kept = FIXED.collection("cpu"), torch.arange(300) % (3 if remap else 1) == 0
    pruning = {"keep": {"t": kept}, "remap": remap} if remap else {}
    plan = de.plan(model, de.Topology(2), sharding={"t": CUT})
    served = de.shard_for_inference(de.quantize(model, de.DataType[data_type], **pruning), ["cpu"] * 2, plan)
    looked_up = served(one_hot(t=range(300))).values()
    ids = torch.tensor([299, 0, 150, 1, 0])
    torch.testing.assert_close(de.read_rows(served, "t", ids), looked_up[ids])
    expected = {id_: looked_up[id_].tolist() for id_ in range(300) if kept[id_]}
    torch.testing.assert_close(rows_of(served), expected, atol=1e-6, rtol=0)


def test_a_quantised_dynamic_table_reads_as_its_lookups_do():
    job, ids = Job(None, Setup()), [*RAW_IDS, 12345]
    assert not de.read_rows(de.quantize(job.model), "t", ids).any()
    job.train(range(2))
    plan = de.plan(job.setup.collection(), de.Topology(2), sharding={"t": CUT})
    served = de.shard_for_inference(de.quantize(job.model), ["cpu"] * 2, plan)
    torch.testing.assert_close(de.read_rows(served, "t", ids), served(one_hot(t=ids)).values())
    assert_close(rows_of(served), job.rows(), 0.01)


def wrapped(group, kind):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, rank = FIXED.collection("cpu"), group.rank()
    expected = model.embedding_bags["t"].weight.detach().clone()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    de.write_rows(model, "t", [299 * (1 - rank), 7], values([0, 1], rank))
    expected[[299, 7, 0]] = torch.cat([values([0, 1], 0), values([0], 1)])
    assert torch.equal(de.full_state_dict(model)["embedding_bags.t.weight"], expected)
    assert torch.equal(de.read_rows(model, "t", [rank, 299]), expected[[rank, 299]])
    assert rows_of(model) == dict(enumerate(expected.tolist()))


def test_real_ranks(ranks):
    setup = Setup(CUT, dynamic=WAITING, data_type="BF16")
    check_write_and_read(ranks(2, write_and_read, setup), setup)
    for kind in "ddp", "fsdp":
        ranks(2, wrapped, kind)
