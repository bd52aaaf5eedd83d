"""Plans that only just fit, that spill to host memory or SSD, and that cannot be made."""

import re
from dataclasses import replace

import pytest
import torch

import distembed as de
from distembed_kernels.update.rules import ADAM, SGD
from tests.planning.models import GIB, assert_covers, bags, resident_bytes


def table(gib, columns=127):
    """The shape that takes `gib` with row-wise state."""
    return int(gib * GIB / (4 * (columns + 1))), columns


@pytest.mark.parametrize("sizes", [[35], [6] * 5 + [4], [8, 8, 8, 8, 1, 1, 1], [0.35] * 100])
def test_tables_that_nearly_fill_the_devices_fit(sizes):
    shapes = {f"t{number}": table(size) for number, size in enumerate(sizes)}
    plan = de.plan(bags(**shapes), de.Topology(4, 2, 10 * GIB, host_memory=999 * GIB))
    assert resident_bytes(plan).max() <= 9 * GIB
    for name, shape in shapes.items():
        assert plan.placements[name].storage is None
        assert_covers(plan, name, *shape)


def test_the_reserve_follows_the_dense_part():
    model = torch.nn.ModuleList([bags(a=table(6)), torch.nn.Linear(2**14, 2**14, bias=False, device="meta")])
    with pytest.raises(de.PlanError, match="reserve 5 GiB"):
        de.plan(model, de.Topology(1, 1, 10 * GIB))
    assert de.plan(model, de.Topology(1, 1, 10 * GIB, reserve=GIB)).estimate.memory["reserve"][0] == GIB


def test_an_impossible_plan_says_what_by_how_much_and_what_would_help():
    model, topology = bags(huge=table(50), tiny=(10, 4)), de.Topology(2, 2, 10 * GIB)
    with pytest.raises(
        de.PlanError, match=r"16 GiB more than its device's 10 GiB(.|\n)*'huge' 25 GiB"
    ) as caught:
        de.plan(model, topology)
    message = str(caught.value)
    assert "FP16" in message and "ssd_directory" in message
    ranks, gib = re.search(r"more ranks: about (\d+).*devices of ([\d.]+) GiB", message).groups()
    for advised in (
        de.Topology(int(ranks), 2, 10 * GIB),
        replace(topology, device_memory=(float(gib) + 0.1) * GIB),
    ):
        assert resident_bytes(de.plan(model, advised)).max() < advised.device_memory
    with pytest.raises(de.PlanError):
        de.plan(model, de.Topology(int(ranks) - 1, 2, 10 * GIB))


@pytest.mark.parametrize("kind", ["table_wise", "data_parallel", de.Grid([1], [], [[0], [1]])])
def test_a_constraint_that_cannot_fit_is_named(kind):
    with pytest.raises(de.PlanError, match="lifting the constraints on 'a'"):
        de.plan(bags(a=table(12)), de.Topology(4, 4, 10 * GIB), sharding={"a": kind})


def test_optimizer_state_counts():
    model, topology = bags(a=table(4)), de.Topology(1, 1, 10 * GIB)
    with pytest.raises(de.PlanError, match=r"state 7\.94 GiB(.|\n)*an optimizer with less state"):
        de.plan(model, topology, optimizer=de.optim.Adam)
    plan = de.plan(model, topology)
    plan.check_fits({"a": SGD})
    with pytest.raises(de.PlanError, match=r"distembed\.plan\(model, optimizer="):
        plan.check_fits({"a": ADAM})


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ({"host_memory": 200 * GIB}, [None, de.Host, de.Host]),
        ({"ssd_directory": "rows"}, [None, de.SSD, de.SSD]),
        ({"host_memory": 60 * GIB, "ssd_directory": "rows"}, [None, de.Host, de.SSD]),
        ({"host_memory": 200 * GIB, "ssd_directory": "rows", "device": "cpu"}, [None, de.SSD, de.SSD]),
    ],
)
def test_the_coldest_tables_leave_full_devices(tiers, expected):
    model = bags(hot=table(12), warm=table(30), cold=table(30), small=(10, 4))
    plan = de.plan(model, de.Topology(2, 2, 10 * GIB, **tiers), ids_per_sample={"hot": 50, "warm": 5})
    placements = list(plan.placements.values())
    assert [each.storage and type(each.storage) for each in placements] == [*expected, None]
    assert 7 * GIB < resident_bytes(plan).max() <= 9 * GIB  # the caches grow into what is left
    assert plan.estimate.device_bytes.max() <= 10 * GIB
    assert "devices cannot hold it" in placements[1].reason


def test_a_whole_table_larger_than_a_device_spills_alone():
    topology = de.Topology(8, 8, 10 * GIB, host_memory=100 * GIB)
    plan = de.plan(
        bags(a=table(12), b=table(20)), topology, sharding={"a": "table_wise"}, ids_per_sample={"a": 50}
    )
    assert isinstance(plan.placements["a"].storage, de.Host) and plan.placements["b"].storage is None
    assert plan.placements["a"].storage.cache_rows >= 2 * 8 * 512 * 50  # a step, and the one prefetched


def test_ssd_is_never_used_unasked():
    with pytest.raises(de.PlanError, match="ssd_directory"):
        de.plan(bags(a=table(100)), de.Topology(2, 2, 10 * GIB, host_memory=50 * GIB))


def test_given_storage_is_kept_and_counted(tmp_path):
    model, ssd = bags(a=(10**9, 64)), de.SSD(tmp_path, cache_rows=10**6)
    assert de.plan(model, de.Topology(1, 1, GIB), storage={"a": ssd}).placements["a"].storage == ssd
    with pytest.raises(de.PlanError, match="fewer cache_rows"):
        de.plan(model, de.Topology(1, 1, GIB), storage={"a": de.SSD(tmp_path, cache_rows=10**8)})
    host = {"a": de.Host(cache_rows=10**6)}
    roomy = de.plan(model, de.Topology(2, 1, GIB, host_memory=150 * GIB), storage=host)
    assert 121 * GIB < roomy.estimate.host_bytes.max() <= 150 * GIB and "not counted" not in str(roomy)
    with pytest.raises(de.PlanError, match=r"node \d needs.*more than its 150 GiB"):
        roomy.check_fits({"a": ADAM})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_host_rows_that_cannot_all_fit_are_left_uncounted(device):
    model, topology = bags(a=(2**33, 64)), de.Topology(2, 2, GIB, host_memory=100 * GIB, device=device)
    plan = de.Plan.from_json(de.plan(model, topology, storage={"a": de.Host(1000)}).to_json())
    assert "not counted: the rows of 'a' on Host" in str(plan) and "not counted" in plan.to_html()
    plan.check_fits({"a": ADAM})
    with pytest.raises(de.PlanError, match="fewer cache_rows") as refusal:
        de.plan(model, topology, storage={"a": de.Host(10**8)})
    assert "host rows" not in str(refusal.value)


def test_a_cache_too_small_for_a_step_is_pointed_out():
    small, ample = (
        de.plan(bags(a=(10**6, 8)), de.Topology(1), storage={"a": de.Host(n)}) for n in (500, 600)
    )
    assert "a step may need about 512 rows" in str(small) and "WARNING" not in str(ample)
