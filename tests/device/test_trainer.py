"""`distembed train` on two ranks of an accelerator."""

from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch

from distembed.experiment.config import split_arguments
from distembed.experiment.training import run
from distembed.experiment.training.resuming import config_for
from distembed.job import Job
from tests.experiment.runs import assert_same_run, finish, free_port, python, summary, train
from tests.support import stand_in
from tests.support.datafiles import write

ROOT = Path(__file__).parents[2]
TINY = [
    "data.generated={samples: 400, rows: [30, 3, 40], ids_per_sample: [1, 1, 3]}",
    "train={batch_size: 16, max_steps: 3, log_every: 1, eval_every: 3}",
    "model={embedding_dim: 8, linear: false, bottom: [8], top: [8]}",
    "sharding.kinds={C1: table_wise, C2: data_parallel, C3: row_wise}",
    # Adam would turn a gradient that is only rounding error into a whole step.
    "optimizer.dense={name: SGD, lr: 0.1}",
]


def test_the_command_on_two_ranks_equals_one_cpu(real_gpu, tmp_path):
    if real_gpu and torch.accelerator.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    wrapper = () if real_gpu else ("-m", "tests.support.stand_in")
    command = *wrapper, "-m", "distembed", "train", *TINY, f"output={tmp_path / 'device'}"
    job = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    with ExitStack() as stack:
        processes = [
            stack.enter_context(python(*command, cwd=ROOT, RANK=rank, LOCAL_RANK=rank, **job))
            for rank in "01"
        ]
        train(None, *TINY, "train.device=cpu", f"output={tmp_path / 'cpu'}")
        printed, _ = map(finish, processes)
    assert f"2 rank(s) on {'cuda' if real_gpu else stand_in.NAME}, triton kernels" in printed
    assert summary(tmp_path / "device")["steps"] == 3
    assert_same_run(tmp_path / "device", tmp_path / "cpu", tolerance=1e-5)


def printed_by_a_run(group, device, *arguments):
    with redirect_stdout(printed := StringIO()), redirect_stderr(printed):
        run.train(config_for(*split_arguments(arguments)), Job(device, group))
    return printed.getvalue()


def test_a_captured_run_equals_one_on_the_cpu_which_can_also_resume_it(on_device, tmp_path):
    settings = (
        *(each for each in TINY if not each.startswith(("sharding", "optimizer"))),
        "train={capture: true, max_steps: 5, eval_every: 9}",
        "optimizer={warmup_steps: 9, max_grad_norm: 1, dense: {name: Adam, lr: 0.1, options: {eps: 0.01}}}",
    )
    (printed,) = on_device(1, printed_by_a_run, *settings, f"output={tmp_path / 'device'}")
    assert "train.capture: 3 replayed, 2 eager" in printed
    train(None, *settings, "train.device=cpu", f"output={tmp_path / 'cpu'}")
    assert_same_run(tmp_path / "device", tmp_path / "cpu", tolerance=1e-5)
    for name in ("device", "cpu"):
        train(None, f"resume={tmp_path / name}", "train={max_steps: 6, device: cpu}")
    assert_same_run(tmp_path / "device", tmp_path / "cpu", tolerance=1e-5)


def waits_of_a_run(group, device, *arguments):
    with stand_in.watch() as trace:
        run.train(config_for(*split_arguments(arguments)), Job(device, group))
    return trace.waits


@pytest.mark.parametrize("prefetch", [True, False])
def test_the_trainer_adds_no_wait_to_a_step(on_stand_in, tmp_path, prefetch):
    waits = {}
    for steps in (2, 4):
        settings = f"train={{max_steps: {steps}, log_every: 9, eval_every: {steps}, prefetch: {prefetch}}}"
        (waits[steps],) = on_stand_in(1, waits_of_a_run, *TINY, settings, f"output={tmp_path / str(steps)}")
    added = waits[4] - waits[2]
    assert added.total() <= 2, added  # the collection's own, once a step
    assert not [line for line in added if line.startswith(("training/", "experiment/", "data/"))]


def metric_of_a_run(group, device, name, *arguments):
    return run.train(config_for(*split_arguments(arguments)), Job(device, group))[name]


@pytest.mark.parametrize(
    ("metric", "settings"),
    [
        (
            "group_auc",
            ["data={label: [a, b], user: user, weight: time, sparse: [item]}", "model.linear=false"],
        ),
        ("rmse", ["regression", "data={label: time, sparse: [item]}", "model.linear=false"]),
        ("ndcg@10", ["retrieval", "data={user: user, item: item, sparse: []}"]),
        (
            "ndcg@10",
            ["next_item", "data={user: user, item: item, time: time, sparse: []}", "model.dropout=0"],
        ),
    ],
)
def test_each_task_gives_the_cpus_result(on_stand_in, tmp_path, metric, settings):
    rows = [(n % 3, n * n % 11, n, n // 3 % 2, n // 6 % 2) for n in range(30)]
    path = write(tmp_path / "rows.csv", [("user", "item", "time", "a", "b"), *rows])
    small = "train={max_steps: 1, eval_every: 9}", "model.embedding_dim=4", "optimizer.dense={name: SGD}"
    arguments = *settings, *small, f"data.path={path}", "data.validation_fraction=0"
    (found,) = on_stand_in(1, metric_of_a_run, metric, *arguments, f"output={tmp_path / 'device'}")
    assert found == pytest.approx(train(None, *arguments, f"output={tmp_path / 'cpu'}")[metric], rel=1e-4)
