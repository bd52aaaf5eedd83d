import atexit
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import TCPStore

import distembed as de
from distembed.comm import startup
from distembed.comm.startup import _fresh_prefix_store
from tests.experiment.runs import finish, free_port, python

MINUTE = timedelta(minutes=1)
# Rank 1 never joins the collective, and ends normally once the test has seen rank 0 exit.
ONE_RANK_IS_LATE = """
import os, time
from datetime import timedelta
import torch, torch.distributed as dist
from distembed.comm.startup import start_default_group

dist.destroy_process_group = lambda end=dist.destroy_process_group: (print("group ended"), end())
start_default_group(torch.device("cpu"), timedelta(seconds=4))
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def tables():
    return de.EmbeddingBagCollection([de.EmbeddingBagConfig(8, 4, "a", feature_names=["a"])], device="meta")


@pytest.fixture
def started(monkeypatch):
    """Makes this process a job of one rank, and lists the backend and timeout of each group it starts."""
    job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    calls, start = [], dist.init_process_group

    def start_gloo(backend, **options):
        calls.append((backend, options["timeout"]))
        start("gloo", **options)

    monkeypatch.setattr(dist, "init_process_group", start_gloo)
    monkeypatch.setattr(atexit, "register", lambda function, *arguments: function)
    monkeypatch.setattr("sys.exit", sys.exit)
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # torch replaces it
    yield calls
    if dist.is_initialized():
        dist.destroy_process_group()


def test_a_gpu_job_asks_for_no_backend_but_its_own(started):
    startup.start_default_group(torch.device("cuda", 0))
    assert started == [("nccl", None)]


def test_the_timeout_of_shard_reaches_the_group_or_is_refused(started):
    for bad in (0, "60", True, float("nan"), timedelta(0)):
        with pytest.raises(ValueError, match="seconds above 0"):
            de.shard(tables(), device="cpu", timeout=bad)
    de.shard(tables(), device="cpu", timeout=90)
    de.shard(tables(), device="cpu", timeout=timedelta(seconds=90))
    assert started == [("gloo", timedelta(seconds=90))]
    with pytest.raises(ValueError, match="timeout would be ignored"):
        de.shard(tables(), device="cpu", timeout=91)


def test_a_rank_that_times_out_exits_without_waiting_for_the_others(tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        python("-c", ONE_RANK_IS_LATE, cwd=tmp_path, RANK="0", **job) as failing,
        python("-c", ONE_RANK_IS_LATE, cwd=tmp_path, RANK="1", **job) as late,
    ):
        output = finish(failing, status=1)
        assert "Timed out" in output and "group ended" not in output
        (tmp_path / "go").touch()
        assert "group ended" in finish(late)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_arrives_fails_the_others_in_time(rank, started, monkeypatch):
    store = TCPStore("127.0.0.1", 0, is_master=True)  # as torchrun's agent keeps one
    store.set("attempt", "an earlier one")
    agent = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    for name, value in (agent | {"RANK": str(rank), "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(dist.DistStoreError, match=r"time(d )?out"):
        de.shard(tables(), device="cpu", timeout=0.2)


# Each ending runs in a fork, which spares an import of torch.
ENDS = """
import os, sys
import torch, torch.distributed as dist
from distembed.comm import startup

startup._GLOO_CLEAN_UP_SECONDS = 0
for ending in sys.argv[1:]:
    if not os.fork():
        dist.destroy_process_group = lambda: print("ended after", ending)
        exec(ending, {"sys": sys, "start": lambda: startup.start_default_group(torch.device("cpu")) or 3})
        break
    os.wait()
"""


def test_only_a_rank_that_has_succeeded_ends_its_group():
    good = ["start()", "start(); sys.exit()", "start(); sys.exit(0)"]
    failures = "sys.exit(1)", "sys.exit('why')", "raise SystemExit(2)", "exit(1)", "1 / 0"
    bad = ["sys.exit(start())", *(f"start(); {each}" for each in failures)]
    job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with python("-c", ENDS, *bad, *good, **job) as process:
        lines = finish(process).splitlines()
    assert [line.removeprefix("ended after ") for line in lines if line.startswith("ended")] == good


@pytest.mark.parametrize(
    ("group", "bound", "current", "visible", "expected"),
    [
        (False, None, 2, 4, 1),
        (True, 3, 2, 4, 3),
        (True, None, 2, 4, 2),
        (True, None, 0, 4, 0),
        (True, None, None, 4, 1),
        (True, None, None, 1, 0),
    ],
)
def test_the_gpu_is_the_one_that_the_user_chose_or_else_the_local_ranks(
    group, bound, current, visible, expected, monkeypatch
):
    """`current` is None where the user has not touched the GPUs."""
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(startup, "_no_device_was_chosen", False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current or 0)
    group = SimpleNamespace(bound_device_id=bound and torch.device("cuda", bound)) if group else None
    for initialised in current is not None, True:  # planning initialises CUDA
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda initialised=initialised: initialised)
        assert startup.own_device_index(torch.device("cuda"), group) == expected


def test_restarted_ranks_agree_on_a_part_of_the_store_that_dead_ones_never_used():
    store = TCPStore("127.0.0.1", 0, is_master=True)
    clients = {rank: TCPStore("127.0.0.1", store.port) for rank in (1, 2)}
    store.set("attempt", "cut short")
    store.add("cut short/1", 1)
    with ThreadPoolExecutor(3) as pool:
        for attempt in ("first", "second"):
            early = [
                pool.submit(_fresh_prefix_store, client, rank, 3, MINUTE) for rank, client in clients.items()
            ]
            time.sleep(0.1)  # they meet the last attempt's name first
            parts = [_fresh_prefix_store(store, 0, 3, MINUTE), *(future.result() for future in early)]
            assert not parts[0].check(["address"])
            parts[0].set("address", attempt)
            assert [part.get("address").decode() for part in parts] == [attempt] * 3
