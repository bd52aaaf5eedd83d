"""A cached table under threads, forks and interrupts gives the right rows, or raises."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

import distembed as de
from tests.support.batches import one_hot
from tests.support.interrupts import interrupt_at

ROWS, KEY = 64, "embedding_bags.t.weight"


@pytest.fixture(params=["host", "ssd"])
def tier(request, tmp_path):
    return de.Host(8) if request.param == "host" else de.SSD(tmp_path / "rows", 8)


def build(tier):
    """Row `i` holds `i`."""
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(ROWS, 1, "t")])
    model.embedding_bags["t"].weight.data[:, 0] = torch.arange(ROWS)
    model = de.shard(model, de.plan(model, de.Topology(1), storage={"t": tier}))
    return model, de.optim.SGD(model, lr=1)


@torch.no_grad()
def read(model, ids):
    return model(one_hot(t=ids)).values()[:, 0].tolist()


def whole(model):
    return de.full_state_dict(model)[KEY][:, 0].tolist()


def backward(model, ids):
    model(one_hot(t=ids)).values().sum().backward()


def test_threads_read_the_right_rows(tier):
    model, _ = build(tier)
    batches = torch.randint(ROWS, (200, 6), generator=torch.Generator().manual_seed(0)).tolist()

    def serve(ids):
        model.prefetch(one_hot(t=[(each + 1) % ROWS for each in ids]))
        return read(model, ids)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(serve, batches)) == batches
    finally:
        sys.setswitchinterval(interval)
    assert whole(model) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_reads_its_own_copy_or_raises(tier):
    model, optimizer = build(tier)
    backward(model, [0, 1])
    optimizer.step()
    expected, context = whole(model), multiprocessing.get_context("fork")

    def child():
        if isinstance(tier, de.SSD):
            with pytest.raises(RuntimeError, match="forked"):
                read(model, [9])
        else:
            assert [read(model, [row])[0] for row in range(ROWS)] == expected

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and whole(model) == expected


def test_a_lookup_interrupted_at_any_line_changes_nothing(tier):
    model, optimizer = build(tier)
    expected = list(range(ROWS))
    for line in count(1, 3):
        dirty, fresh = ([(11 * line + first + n) % ROWS for n in range(6)] for first in (0, 20))
        backward(model, dirty)
        optimizer.step()
        for row in dirty:
            expected[row] -= 1
        with interrupt_at(line) as interrupt:
            model.prefetch(one_hot(t=fresh[:2]))
            read(model, fresh)
        assert read(model, fresh) == [expected[row] for row in fresh] and whole(model) == expected
        if not interrupt.fired:
            break
    assert line > 300


def test_an_interrupted_step_leaves_the_model_whole_or_refusing(tmp_path):
    model, optimizer = build(de.Host(8))
    de.save(tmp_path / "start", model, optimizer)
    before, outcomes = whole(model), set()
    after = [value - (row < 3) for row, value in enumerate(before)]
    for line in count(1, 3):
        backward(model, [0, 1, 2])
        read(model, list(range(10, 18)))  # the step has to bring its rows in again
        with interrupt_at(line) as interrupt:
            optimizer.step()
        try:
            outcomes.add([before, after].index(whole(model)))
        except RuntimeError as error:
            outcomes.add("refuses")
            assert "distembed.load" in str(error)
            with pytest.raises((RuntimeError, de.CheckpointError), match="interrupted"):
                de.save(tmp_path / "spoilt", model)
            with pytest.raises(RuntimeError, match="interrupted"):
                backward(model, [0])
                optimizer.step()
        optimizer.zero_grad()
        de.load(tmp_path / "start", model, optimizer)
        if not interrupt.fired:
            break
    assert outcomes == {0, 1, "refuses"}


def test_ctrl_c_waits_for_the_end_of_a_step(monkeypatch):
    model, optimizer = build(de.Host(8))
    backward(model, [5])
    kernel = sys.modules["distembed.table.update"].update

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        kernel(*arguments)

    monkeypatch.setattr("distembed.table.update.update", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert whole(model)[4:7] == [4, 4, 6]
