"""Small training runs, in this process, on pooled ranks or in processes of their own."""

import csv
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import torch
from click.testing import CliRunner

import distembed as de
from distembed.experiment.cli import main
from distembed.experiment.config import split_arguments
from distembed.experiment.training import run as training_run
from distembed.experiment.training.model_setup import open_run
from distembed.experiment.training.resuming import config_for
from distembed.job import Job

CPU = torch.device("cpu")
# 721 training rows: the last batch of an epoch has one row, which leaves all but one rank empty.
SMALL = [
    "data.generated={samples: 1001, rows: [50, 3, 200], ids_per_sample: [1, 1, 4]}",
    "train={batch_size: 80, epochs: 2, log_every: 3, eval_every: 10, device: cpu}",
]


def train(group, *arguments):
    settings = [each for each in arguments if each != "--trust-code"]
    try:
        config = config_for(*split_arguments(settings), trust_code="--trust-code" in arguments)
        return training_run.train(config, Job(CPU, group))
    finally:
        de.flags.configure({})


def distembed(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def printed_rows(*arguments):
    return list(csv.DictReader(distembed(*arguments).stdout.splitlines()))


def weights(folder):
    return de.full_state_dict(open_run(folder, Job(CPU), trust_code=True).model)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(folder, expected, tolerance=0.0):
    """Every logged figure and every weight."""
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=tolerance)
    assert summary(folder)["best_step"] == summary(expected)["best_step"]
    for ours, theirs in zip(metrics(folder), metrics(expected), strict=True):
        for name in "samples_per_second", "data_wait", "cache_hit_rate":  # of the machine and the plan
            ours.pop(name, None), theirs.pop(name, None)
        assert ours.pop("split") == theirs.pop("split")
        # One pair of rows changing places moves the AUC of a few hundred rows by 1e-3 at most.
        assert abs(ours.pop("auc", 0) - theirs.pop("auc", 0)) <= (tolerance and 1e-3)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance or 1e-12)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def python(*arguments, cwd=None, **environment):
    """A child process that does not outlive the block."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()  # which gives a torchrun agent the time to end its ranks


def finish(process, status=0):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == status, output
    return output
