"""`distembed doctor` and `distembed bench`."""

import re
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from distembed import flags
from distembed.diagnostics import kernel_cases, kernel_checks, training_checks
from distembed.diagnostics.bench import WORKLOADS
from distembed.experiment.cli import main
from distembed.job import Job
from distembed.planning.placement import KINDS, STRATEGIES
from distembed_kernels import registry
from tests.experiment.runs import finish, free_port, python

CPU = torch.device("cpu")
RANK_1_LOADS_WRONGLY = """
import os
import distembed as de
from distembed.experiment.cli import main

def load_wrongly(path, model, *optimizers, load=de.load):
    load(path, model, *optimizers)
    model.scale.data *= 2

if os.environ["RANK"] == "1":
    de.load = load_wrongly
main()
"""


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_doctor_passes_and_reports_the_setup(name):
    with flags.override(backend=name):
        result = run("doctor")
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__.partition('+')[0]}" in result.output
    assert f"int32_indices=true, backend={name}" in result.output
    assert re.search(r"cut tables +ok", result.output)
    assert "Collectives were not checked" in result.output and "doctor --nproc 2" in result.output
    assert not torch.distributed.is_initialized()


def test_doctor_checks_every_op_that_has_kernels():
    packages = {path.parent.name for path in Path(registry.__file__).parent.glob("*/gpu.py")}
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    try:
        with flags.override(backend="reference"):
            for _, function, arguments in kernel_cases.calls(2):
                function(*arguments)
    finally:
        sys.setprofile(None)
    assert {path.parent.name for path in map(Path, entered) if path.name == "reference.py"} == packages


def test_doctor_names_a_wrong_kernel_and_goes_on(monkeypatch):
    every = kernel_checks.kernel_checks
    monkeypatch.setattr(
        kernel_checks, "kernel_checks", lambda device: {"weight_grad": every(device)["weight_grad"]}
    )
    kernels = registry.implementation("distembed_kernels.weight_grad", CPU)
    monkeypatch.setattr(kernels, "weight_grad", lambda tables, bags, _: torch.zeros(len(bags.ids)))
    result = run("doctor", "--device", "cpu")
    assert result.exit_code == 1
    assert re.search(r"weight_grad +FAILED.*\nwhole tables +ok", result.output)
    assert re.search(r"1 of \d checks failed: weight_grad\n", result.output)


def train_in_every_setup(group):
    setups = training_checks.setups(group.size())
    for setup in setups.values():
        training_checks.check_training(setup, Job(CPU, group), None)
    return set(setups)


def test_three_ranks_pass_every_check_of_collectives(ranks):
    for names in ranks(3, train_in_every_setup):
        assert names >= {*KINDS, *STRATEGIES, "DDP", "pipeline", "cache", "save and load"}


@pytest.mark.slow
def test_a_fault_on_one_rank_is_printed_by_rank_0_and_fails_every_rank(tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job["DISTEMBED_FLAGS"] = "backend=reference"
    doctor = "-c", RANK_1_LOADS_WRONGLY, "doctor", "--device=cpu", f"--folder={tmp_path}"
    with python(*doctor, RANK="0", **job) as first, python(*doctor, RANK="1", **job) as second:
        printed, silent = finish(first, status=1), finish(second, status=1)
    assert "2 in 1 node, over gloo" in printed and "Collectives were not checked" not in printed
    assert re.search(r"save and load +FAILED  on rank 0-1: WrongResult: differs from one process", printed)
    assert re.search(r"1 of \d+ checks failed: save and load\n", printed)
    assert not re.search("ok|FAILED|Error", silent) and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_starts_its_own_ranks():
    with python("-m", "distembed", "doctor", "--device=cpu", "--nproc=4") as process:
        output = finish(process)
    assert output.count("Every check passed") == 1 and re.search("node_reduce +ok", output)


def test_doctor_says_what_triton_lacks(monkeypatch, tmp_path):
    compiler = tmp_path / "gcc"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: str(tmp_path))
    with pytest.raises(RuntimeError, match="neither gcc nor clang"):
        kernel_checks.check_compiler()
    compiler.write_text("#!/bin/sh\necho 'no stdlib.h' >&2; exit 1\n")
    compiler.chmod(0o755)
    with pytest.raises(RuntimeError, match=r"has no Python\.h"):
        kernel_checks.check_compiler()
    (tmp_path / "Python.h").touch()
    with pytest.raises(RuntimeError, match=r"cannot compile.*no stdlib\.h"):
        kernel_checks.check_compiler()
    compiler.write_text("#!/bin/sh\n")
    kernel_checks.check_compiler()


@pytest.mark.parametrize("command", ["doctor", "bench", "train"])
def test_a_missing_triton_gets_one_line(monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTEMBED_FLAGS", "backend=triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    result = run(command)
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: the GPU kernels need Triton.*pip install triton.*\n", result.output)


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_a_bad_flag_gets_one_line(monkeypatch, command):
    monkeypatch.setenv("DISTEMBED_FLAGS", "backend=fast")
    result = run(command)
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: DISTEMBED_FLAGS: .*'fast'.*\n", result.output)


def test_bench_prints_a_line_for_each_workload():
    result = run("bench", "--rows", "50", "--batch", "4", "--seconds", "0")
    assert result.exit_code == 0, result.output
    for name in WORKLOADS:
        assert re.search(rf"^{name} +50 +4( +[\d.]+[×%]?){{7}}$", result.output, re.MULTILINE)


def test_the_workloads_have_the_ids_they_describe():
    def first(name):
        return WORKLOADS[name].make_batches(1000, 100, 2, CPU)[0]

    def top_share(name):
        ids, lengths = first(name)
        assert lengths.sum() == ids.numel()
        return ids.flatten().bincount().max() / ids.numel()

    assert top_share("uniform") < 0.003
    assert top_share("zipf") == pytest.approx(1 / sum(rank**-1.05 for rank in range(1, 1001)), rel=0.1)
    assert top_share("one-id") == 1
    assert first("one-bag")[1].count_nonzero() == 1
