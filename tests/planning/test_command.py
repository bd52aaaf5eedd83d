"""`distembed plan`, and the calibration behind `--calibrate`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import distembed as de
from distembed.diagnostics import calibration
from distembed.diagnostics.calibration import fit_rates
from distembed.experiment.cli import main
from distembed.planning.rates import DEFAULTS, Calibration
from tests.planning.models import GIB, bags


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["plan", *arguments], catch_exceptions=False)


def test_mlperf_plans_at_full_size_on_any_machine(run, tmp_path):
    result = run("mlperf-dcnv2", "topology.world_size=16", "--json", "out/plan.json", "--html", "plan.html")
    assert result.exit_code == 0, result.output
    plan = de.Plan.load("out/plan.json")
    assert plan.topology == de.Topology(16, 8, 80 * GIB) and plan.workload.batch_size == 65536 // 16
    assert max(placement.rows for placement in plan.placements.values()) >= 40_000_000
    assert result.stdout == f"{plan}\n" and (tmp_path / "plan.html").read_text() == plan.to_html()


def test_keys_amend_this_machine_and_take_units(run):
    keys = "topology.device_memory=1.5GB", "topology.reserve=2 MiB", "topology.inter_node_bandwidth=1e9"
    topology = json.loads(run(*keys, "--json", "-").stdout)["topology"]
    assert [topology[key] for key in ("world_size", "device_memory", "reserve", "inter_node_bandwidth")] == [
        1,
        1.5e9,
        2**21,
        1e9,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("topology.device_memory=1KiB", "more than its device's 1 KiB"),
        ("topology.device_memory=lots", "expected bytes, as in 80GiB"),
        ("topology.inter_node_bandwidth=400Gb/s", "expected bytes, as in 50GB/s"),
        ("topology.world_size=0", "world_size is 0"),
        ("topology.worldsize=2", "world_size"),
        ("topology.world_size=2 sharding.plan=plan.json", "would be ignored"),
        ("sharding.calibration=absent.json", "absent.json: cannot be read"),
        ("--nproc 2", "topology.world_size=N"),
        ("--json - --html -", "the same file"),
        ("--calibrate rates.json criteo", "only measures"),
    ],
)
def test_mistakes_get_a_message(run, arguments, message):
    result = run(*arguments.split())
    assert result.exit_code != 0 and message in result.stderr


def test_a_calibration_is_saved_and_reused(run, monkeypatch):
    monkeypatch.setattr(calibration, "probes", lambda topology: [calibration.Probe(1, 100, 16, 2, 8)])
    with de.flags.override(backend="reference"):
        result = run("--calibrate", "rates.json")
    assert result.exit_code == 0 and "measured on 1 rank" in result.stdout
    saved = Calibration.load("rates.json")
    assert saved.seconds.step != DEFAULTS[saved.device].seconds.step
    plan = de.Plan.from_json(
        run("topology.world_size=4", "sharding.calibration=rates.json", "--json", "-").stdout
    )
    assert plan.topology.rates == saved.seconds and saved.source in str(plan)
    with pytest.raises(de.PlanError, match="expected one made on"):
        replace(plan.topology, device={"cpu": "cuda", "cuda": "cpu"}[saved.device])


def test_the_probes_pin_down_the_rates():
    """On a made-up machine, whose step times follow the cost model with a few percent of noise."""
    topology, start, random = (
        de.Topology(4, 2, device="cpu"),
        DEFAULTS["cpu"].seconds,
        np.random.default_rng(0),
    )
    truth = start._make(np.array(start) * 4 ** random.uniform(-1, 1, len(start)))
    estimates = [
        calibration.plan_probe(probe, topology)[1].estimate for probe in calibration.probes(topology)
    ]
    fitted = fit_rates(
        estimates, [each.step_seconds(truth) * random.normal(1, 0.02) for each in estimates], start
    )
    assert (fitted.ssd_byte, fitted.host_byte) == (start.ssd_byte, start.host_byte)
    for kind in ("table_wise", "row_wise", "grid_shard", "data_parallel"):
        unseen = de.plan(
            bags(a=(10**6, 48)), topology, batch_size=3000, ids_per_sample={"a": 7}, sharding={"a": kind}
        )
        assert unseen.estimate.step_seconds(fitted) == pytest.approx(
            unseen.estimate.step_seconds(truth), rel=0.1
        )
