from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import distembed as de
from distembed.job import CommandError, pick_device
from distembed.planning.topology import host_memory


@pytest.fixture(autouse=True)
def no_torchrun(monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


def test_cpu_ranks_share_their_host(monkeypatch):
    assert de.Topology.detect(device="cpu") == de.Topology(1, 1, host_memory(), device="cpu")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert de.Topology.detect(device="cpu") == de.Topology(8, 4, host_memory() // 4, device="cpu")
    pair = SimpleNamespace(size=lambda: 2)
    assert de.Topology.detect(pair, "cpu") == de.Topology(2, 2, host_memory() // 4, device="cpu")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "auto")
    with pytest.raises(de.PlanError, match="LOCAL_WORLD_SIZE is 'auto'"):
        de.Topology.detect()


def test_a_gpu_rank_describes_its_own_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=10 + index)
    )
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert de.Topology.detect() == de.Topology(4, 4, 13, host_memory=host_memory(), device="cuda")


def test_an_accelerator_without_kernels_is_not_picked(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert de.Topology.detect().device == pick_device().type == "cpu"
    with pytest.raises(CommandError, match="finds no GPU"):
        pick_device("cuda")


def _subgroup(group):
    import os

    os.environ["LOCAL_WORLD_SIZE"] = "1"
    try:
        return de.Topology.detect(group, "cpu")
    finally:
        del os.environ["LOCAL_WORLD_SIZE"]


def test_a_real_group_is_described(ranks):
    assert ranks(2, _subgroup) == [de.Topology(2, 1, host_memory(), device="cpu")] * 2


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("0::/", {"memory.max": "4096\n"}),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_cgroup_limits_bound_the_host(tmp_path, groups, files):
    assert host_memory(tmp_path) > 4096
    for name, text in (
        {f"sys/fs/cgroup/{k}": v for k, v in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == 4096


def test_gpu_defaults_are_labelled_and_given_bandwidths_win():
    topology = de.Topology(16, 8, 80e9)
    assert "data-sheet" in topology.rates_source and "not measured" in topology.rates_source
    slow = replace(topology, inter_node_bandwidth=1e9)
    assert slow.rates == topology.rates._replace(inter_node_byte=1e-9)
    assert "inter-node bandwidth as given" in slow.rates_source


@pytest.mark.parametrize(
    "arguments",
    [
        {"world_size": 0},
        {"world_size": 2.5},
        {"local_world_size": 0},
        {"device_memory": "80GB"},
        {"device_memory": -1},
        {"ssd_bandwidth": 0},
        {"device": "tpu"},
        {"calibration": "absent.json"},
    ],
)
def test_bad_topologies_are_refused(arguments):
    with pytest.raises(de.PlanError, match=str(next(iter(arguments.values())))):
        de.Topology(**{"world_size": 2} | arguments)


def test_a_world_past_the_limit_is_refused():
    assert de.Topology(131_072).world_size == 131_072
    with pytest.raises(de.PlanError, match="100,000,000, over the limit of 131,072 ranks"):
        de.Topology(10**8)
