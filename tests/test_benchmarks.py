"""The GPU report and the benchmarks that it runs. No test here judges a speed."""

import importlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from benchmarks import dcn, gpu_report
from benchmarks.gpu_report import Part
from tests.experiment.runs import finish, python

HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("process", os.getpid())
time.sleep(600)
"""
MEASURES = 'print("forward: 71%; GPU target 80%: MISSED")'


def write_report(monkeypatch, path, gpus, parts):
    monkeypatch.setattr(gpu_report, "machine", lambda: (gpus, [("cpu", "an abacus")]))
    monkeypatch.setattr(gpu_report, "parts", lambda gpus: parts)
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", f"--output={path}"])
    with pytest.raises(SystemExit) as ended:
        gpu_report.main()
    return ended.value.code, path.read_text()


def test_the_report_has_every_result_and_target_and_a_failed_part_fails_it(monkeypatch, tmp_path):
    parts = [Part("broken", 1, ["-c", "1 / 0"]), Part("timed", 1, ["-c", MEASURES])]
    status, text = write_report(monkeypatch, tmp_path / "report.md", 2, parts)
    assert status == 1 and "| broken | FAILED with status 1 |" in text and "ZeroDivisionError" in text
    assert "| timed | passed |" in text and "| forward | 71% | 80% | MISSED |" in text
    assert "| cpu | an abacus |" in text and "No GPU" not in text

    status, text = write_report(monkeypatch, tmp_path / "report.md", 0, parts[1:])
    assert status == 0 and "No GPU was used" in text


def test_a_part_that_hangs_is_stopped_and_its_output_kept(monkeypatch):
    monkeypatch.setattr(gpu_report, "GRACE", 1.2)
    result = gpu_report.run(Part("hangs", 1, ["-S", "-c", HANGS]), limit=3)
    assert result.verdict.startswith("STOPPED")
    with pytest.raises(ProcessLookupError):
        os.kill(int(re.search(r"process (\d+)", result.output)[1]), 0)


def test_doctor_gets_every_gpu():
    ranks = {gpus: gpu_report.parts(gpus)[0].arguments[-2:] for gpus in (0, 1, 8)}
    assert ranks[0] == ["--nproc", "2"] and ranks[8] == ["--nproc", "8"] and "--nproc" not in ranks[1]
    sharing = [gpus for gpus in (0, 1, 8) if "shared-gpu" in [part.name for part in gpu_report.parts(gpus)]]
    assert sharing == [0, 1]


def test_the_gpu_is_busy_while_any_kernel_runs():
    def event(name, start, end, device_type=DeviceType.CUDA, **options):
        return FunctionEvent(0, name, 0, start, end, device_type=device_type, **options)

    events = [
        event("on another stream", 20, 50),
        event("first", 10, 40),
        event("inside those", 25, 30),
        event("Memcpy HtoD (Pinned -> Device)", 50, 90),
        event("Optimizer.step", 0, 200, is_user_annotation=True),
        event("cudaLaunchKernel", 0, 200, DeviceType.CPU),
        event("Memcpy DtoD (Device -> Device)", 100, 105),
    ]
    assert dcn.busy_seconds(events) == pytest.approx(45e-6)


def test_the_dcn_step_runs_and_gives_the_report_its_target(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dcn.py", "--device=cpu", "--max-rows=20", "--batch=2", "--steps=1"])
    dcn.main()
    ((_, measured, target, verdict),) = gpu_report.TARGET_LINE.findall(capsys.readouterr().out)
    assert (measured, target, verdict) == ("not measured", "90%", "not judged on a CPU")


@pytest.fixture
def gpu_race(monkeypatch):
    monkeypatch.syspath_prepend(Path(gpu_report.__file__).parent)
    return importlib.import_module("gpu_race")


def race_on_the_cpu(gpu_race, monkeypatch, capsys, *parts):
    """The output, and each target's figure by its name."""
    monkeypatch.setattr(sys, "argv", ["gpu_race.py", *parts, "--device=cpu", "--workloads", "tiny"])
    gpu_race.main()
    output = capsys.readouterr().out
    lines = gpu_report.TARGET_LINE.findall(output)
    assert {verdict for *_, verdict in lines} == {"not judged on a CPU"}
    return output, {name: measured for name, measured, _, _ in lines}


@pytest.mark.slow
def test_the_races_run_beside_their_peers(gpu_race, monkeypatch, capsys):
    pytest.importorskip("torchrec")
    output, figures = race_on_the_cpu(gpu_race, monkeypatch, capsys)
    assert "left out" not in output and len(figures) == 7
    assert all(re.fullmatch(r"[\d.,]+(×| µs)", figure) for figure in figures.values())


def test_a_missing_peer_is_named_and_a_wrong_one_fails_the_race(gpu_race, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchrec", None)
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    output, figures = race_on_the_cpu(gpu_race, monkeypatch, capsys, "peers")
    assert "FBGEMM was left out" in output and "TorchRec was left out" in output
    assert set(figures.values()) == {"not measured"}

    def other_rows(workload, weights, device):
        peer = gpu_race.Ours(workload)
        peer.weights()[0].zero_()
        return peer

    monkeypatch.setattr(gpu_race, "Fbgemm", other_rows)
    with pytest.raises(AssertionError, match="FBGEMM's before a step differ"):
        gpu_race.main()


def test_a_gpu_is_judged_against_its_targets(gpu_race):
    bench = gpu_race.Bench(torch.device("cuda:0"), small=False)
    lines = [bench.speed_up_target("step", speed_up, 1.2) for speed_up in (1.25, 1.15, None)]
    lines.append(bench.target("replay", "120 µs", "100 µs", met=False))
    assert gpu_report.TARGET_LINE.findall("\n".join(lines)) == [
        ("step", "1.25×", "1.2×", "met"),
        ("step", "1.15×", "1.2×", "MISSED"),
        ("step", "not measured", "1.2×", "not judged"),
        ("replay", "120 µs", "100 µs", "MISSED"),
    ]


@pytest.mark.slow
def test_the_report_from_end_to_end_on_the_cpu(tmp_path):
    script = Path(gpu_report.__file__)
    parts = [part.name for part in gpu_report.parts(0) if "pytest" not in part.arguments]
    with python(script, "--only", *parts, cwd=tmp_path, CUDA_VISIBLE_DEVICES="") as process:
        finish(process)
    text = (tmp_path / "gpu-report.md").read_text()
    assert "No GPU was used" in text and text.count("Every check passed") == 2
    assert text.count("| not judged on a CPU |") == 20
