"""What version 0.1 stored opens whole, and gives what that version computed from it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import distembed as de
from tests.fixtures import make_release_0_1 as made
from tests.fixtures.make_release_0_1 import FOLDER
from tests.support.simulated import simulate

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
reads_exports = pytest.mark.skipif(
    torch.__version__ < EXPECTED["torch"], reason="torch does not promise to load a later version's exports"
)


def stored(name):
    return load_file(FOLDER / f"{name}.safetensors")


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def resume(group, name, sharding, storage):
    training = made.Training(group, 2, sharding, storage, made.CHECKPOINTS[name][2])
    step = de.load(FOLDER / f"checkpoint-{name}", *training.state)["step"]
    same(de.full_state_dict(training.model), stored(f"checkpoint-{name}-saved"))
    # Three more steps show every moment, setting and step count.
    resumed = training.train(range(step, 6))
    for key, expected in stored(f"checkpoint-{name}-resumed").items():
        torch.testing.assert_close(
            resumed[key], expected, atol=1e-4, rtol=2 * torch.finfo(expected.dtype).eps
        )


@pytest.mark.parametrize("name", made.CHECKPOINTS)
def test_a_checkpoint_resumes_under_its_own_plan_and_another(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate(2, resume, name, *made.CHECKPOINTS[name][:2])
    resume(None, name, None, {"user": de.Host(23), "token": de.Host(17)})


def test_a_checkpoint_is_quantised_without_a_model_and_can_be_replaced(tmp_path):
    path, model = shutil.copytree(FOLDER / "checkpoint-cached", tmp_path / "copy"), made.Net(2)
    model.load_state_dict(stored("checkpoint-cached-saved"))
    served = de.quantize(made.Net(2, "meta"), de.DataType.FP32, checkpoint=path)
    torch.testing.assert_close(served(made.every_id()), model(made.every_id()), check_dtype=False)
    de.save(path, model, extra="new")
    assert de.load(path, model) == "new" and len(list(path.iterdir())) == 2


def rows_under(group, plan):
    return de.full_state_dict(de.shard(made.Net(0, "meta"), plan, group=group, device="cpu"))


@pytest.mark.parametrize("name", EXPECTED["plans"])
def test_a_plan_shards_a_model_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = de.Plan.load(FOLDER / f"plan-{name}.json")
    assert made.describe(plan) == EXPECTED["plans"][name]
    assert "user" in str(plan) and "user" in plan.to_html()
    for state in simulate(plan.topology.world_size, rows_under, plan):
        same(state, made.Net(0).state_dict())


@pytest.mark.parametrize("name", made.QUANTISED)
def test_a_quantised_state_dict_and_a_pickled_model(name):
    model, state = made.quantised(3, *made.QUANTISED[name]), torch.load(FOLDER / f"quantised-{name}.pt")
    model.load_state_dict(state)
    pickled = torch.load(FOLDER / f"quantised-{name}.pickle", weights_only=False)
    for each in model, pickled, made.quantised(1, *made.QUANTISED[name]):
        same(made.all_rows(each), stored(f"quantised-{name}-rows"))
        same(each.state_dict(), state)


@pytest.mark.parametrize("name", made.SHARED)
def test_a_shared_embeddings_state_dict_and_a_pickled_model(name):
    model, state = made.language_model(2, *made.SHARED[name]), torch.load(FOLDER / f"shared-{name}.pt")
    model.load_state_dict(state)
    pickled = torch.load(FOLDER / f"shared-{name}.pickle", weights_only=False)
    for each in model, pickled, made.language_model(1, *made.SHARED[name]):
        torch.testing.assert_close(each(made.TOKENS), stored(f"shared-{name}-logits")["logits"])
        same(each.state_dict(), state)


@reads_exports
@pytest.mark.parametrize("kind", ["portable", "fast"])
def test_an_export_runs(kind):
    ids, program = made.every_id(), torch.export.load(FOLDER / f"export-bags-{kind}.pt2").module()
    expected = stored("quantised-hash-spread-rows")["bags"]
    torch.testing.assert_close(program((ids.values(), ids.lengths())), expected)
    program = torch.export.load(FOLDER / f"export-shared-{kind}.pt2").module()
    torch.testing.assert_close(program(made.TOKENS), stored("shared-3-bit-logits")["logits"])


def assert_predicts(model, kind):
    found = made.predictions(model, FOLDER / "unseen.csv")
    assert found == pytest.approx(EXPECTED["run"][kind], abs=1e-6)


@reads_exports
def test_a_runs_exports_predict():
    assert_predicts(FOLDER / "run", "portable")
    assert_predicts(FOLDER / "run-fast.pt2", "fast")


def test_a_run_folder_exports_and_resumes(tmp_path):
    run = shutil.copytree(FOLDER / "run", tmp_path / "run")
    made.command("export", run, "dtype=fp32", "portable=false", "evaluate=false")
    assert_predicts(run, "fast")
    made.command("train", f"resume={run}", "train.max_steps=null", f"data.path={FOLDER / 'clicks.csv'}")
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for found, expected in zip(logged, EXPECTED["run"]["metrics"], strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_seed_gives_the_same_initial_values_and_splits():
    same(made.initial_values(), stored("initial-values"))
    assert made.splits() == EXPECTED["splits"]
