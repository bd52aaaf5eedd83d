import atexit
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import TCPStore

import distembed as de
from distembed.comm import startup
from distembed.comm.startup import _unused_part
from tests.experiment.runs import finish, free_port, python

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
    monkeypatch.setattr(atexit, "register", lambda function: function)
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


def test_restarted_ranks_agree_on_a_part_of_the_store_that_dead_ones_never_used():
    store = TCPStore("127.0.0.1", 0, is_master=True)
    clients = {rank: TCPStore("127.0.0.1", store.port) for rank in (1, 2)}
    store.set("attempt", "cut short")
    store.add("cut short/1", 1)
    with ThreadPoolExecutor(3) as pool:
        for attempt in ("first", "second"):
            early = [pool.submit(_unused_part, client, rank, 3) for rank, client in clients.items()]
            time.sleep(0.1)  # they meet the last attempt's name first
            parts = [_unused_part(store, 0, 3), *(future.result() for future in early)]
            assert not parts[0].check(["address"])
            parts[0].set("address", attempt)
            assert [part.get("address").decode() for part in parts] == [attempt] * 3
