"""`distembed doctor` and `distembed bench`."""

import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from distembed import flags
from distembed.experiment.cli import main
from distembed.experiment.diagnostics import checks
from distembed.experiment.diagnostics.timing import WORKLOADS
from distembed_kernels import registry

CPU = torch.device("cpu")


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_doctor_passes_and_reports_the_setup(name):
    with flags.override(backend=name):
        result = run("doctor")
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__.partition('+')[0]}" in result.output
    assert f"int32_indices=true, backend={name}" in result.output
    assert re.search(r"(gloo|nccl) step +ok", result.output)
    assert not torch.distributed.is_initialized()


def test_doctor_checks_every_op_that_has_kernels():
    sources = "".join(path.read_text() for path in Path(registry.__file__).parent.glob("*/__init__.py"))
    assert set(checks.kernel_checks(CPU)) == set(re.findall(r'@define\(\s*"(\w+)\(', sources))


def test_doctor_names_a_wrong_kernel_and_goes_on(monkeypatch):
    every = checks.kernel_checks
    monkeypatch.setattr(checks, "kernel_checks", lambda device: {"weight_grad": every(device)["weight_grad"]})
    kernels = registry.implementation("distembed_kernels.weight_grad", CPU)
    monkeypatch.setattr(kernels, "weight_grad", lambda tables, ids, *_: torch.zeros(len(ids)))
    result = run("doctor", "--device", "cpu")
    assert result.exit_code == 1
    assert re.search(r"weight_grad +FAILED.*\ngloo step +ok", result.output)
    assert "1 of 2 checks failed: weight_grad" in result.output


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
        return WORKLOADS[name].batches(1000, 100, 2, CPU)[0]

    def top_share(name):
        ids, lengths = first(name)
        assert lengths.sum() == ids.numel()
        return ids.flatten().bincount().max() / ids.numel()

    assert top_share("uniform") < 0.003
    assert top_share("zipf") == pytest.approx(1 / sum(rank**-1.05 for rank in range(1, 1001)), rel=0.1)
    assert top_share("one-id") == 1
    assert first("one-bag")[1].count_nonzero() == 1
