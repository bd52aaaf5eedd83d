"""What commit 514ff65 stored opens whole, and gives what that commit computed from it."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import distembed as de
from tests.fixtures import make_release_514ff65 as made
from tests.fixtures.make_pickles import Net, batch
from tests.fixtures.make_release_0_1 import TOKENS, command
from tests.fixtures.make_release_514ff65 import FOLDER
from tests.support.simulated import simulate
from tests.test_release_0_1 import reads_exports, same

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def stored(name):
    return load_file(FOLDER / f"{name}.safetensors")


def assert_resumes(training, name, step):
    """Three more steps show every moment, setting, step count and waiting id."""
    same(de.full_state_dict(training.model), stored(f"{name}-saved"))
    resumed = training.train(range(step, step + 3))
    for key, expected in stored(f"{name}-resumed").items():
        rtol = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
        torch.testing.assert_close(resumed[key], expected, atol=1e-4, rtol=rtol)


def resume(group, day, sharding, storage):
    training = made.Training(group, sharding, storage)
    assert_resumes(training, day, de.load(FOLDER / day, *training.state)["step"])


@pytest.mark.parametrize("day", ["tuesday", "wednesday"])
def test_grown_dynamic_and_incremental_checkpoints_resume_under_their_own_plan_and_another(day):
    assert ('"layer": 1' in (FOLDER / day / "manifest.json").read_text()) == (day == "wednesday")
    simulate(2, resume, day, made.SHARDING, made.STORAGE)
    resume(None, day, None, {"user": de.Host(23)})


def test_an_increment_is_saved_on_top_of_an_old_one(tmp_path):
    old, first, second = (
        shutil.copytree(FOLDER / "wednesday", tmp_path / "old"),
        made.Training(None),
        made.Training(None),
    )
    step = de.load(old, *first.state)["step"]
    trained = first.train([step])
    de.save(tmp_path / "new", *first.state, since=old)
    de.load(tmp_path / "new", *second.state)
    same(de.full_state_dict(second.model), trained)


def test_state_dicts_saved_by_torch_resume():
    training, state = made.Training(None, items=40), torch.load(FOLDER / "state-dicts.pt")
    for each, key in zip(training.state, ["model", "optimizer", "schedule"], strict=True):
        each.load_state_dict(state[key])
    assert_resumes(training, "state-dicts", 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads():
    model = made.Training(None, items=40).model
    dcp.load(state := {"model": model.state_dict()}, checkpoint_id=FOLDER / "dcp")
    model.load_state_dict(state["model"])
    same(de.full_state_dict(model), stored("state-dicts-saved"))


def test_a_plan_with_dynamic_tables_shards_a_model():
    def kinds(group):
        model = de.shard(Net("meta", dynamic=True), plan, group=group, device="cpu")
        return {name: model.bags.plan.placements[name].kind for name in made.SHARDING}

    plan = de.Plan.load(FOLDER / "plan.json")
    assert simulate(2, kinds) == [made.SHARDING] * 2
    assert plan.placements["item"].storage == made.STORAGE["item"]


def test_changes_and_a_packed_state_dict_give_the_later_model():
    changed, loaded = made.served("monday"), made.served("wednesday")
    for day in "tuesday", "wednesday":
        de.apply_changes(changed, FOLDER / f"{day}.changes")
    state = torch.load(FOLDER / "quantised.pt")
    same(loaded.state_dict(), state)
    loaded.load_state_dict(state)
    for model in changed, loaded:
        torch.testing.assert_close(model(batch(5, True, size=9)), stored("quantised"))


def run_export(path, *arguments):
    if path.suffix == ".pt2":
        return torch.utils._pytree.tree_leaves(torch.export.load(path).module()(*arguments))
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    tensors = torch.utils._pytree.tree_leaves(arguments)
    results = session.run(None, {f"input_{n}": tensor.numpy() for n, tensor in enumerate(tensors)})
    return list(map(torch.from_numpy, results))


@reads_exports
@pytest.mark.parametrize("name", made.EXPORTS)
def test_an_export_runs(name):
    ids, expected = batch(5, True, size=9), stored("quantised")
    found = run_export(FOLDER / f"model-{name}", (ids.values(), ids.lengths(), ids.weights()))
    torch.testing.assert_close(found, [expected[key] for key in ("scores", "history", "tokens", "token ids")])
    torch.testing.assert_close(run_export(FOLDER / f"shared-{name}", TOKENS), [stored("shared")["logits"]])


def test_a_pickled_shared_embedding():
    model = torch.load(FOLDER / "shared.pickle", weights_only=False)
    torch.testing.assert_close(model(TOKENS), stored("shared")["logits"])


def assert_prints(expected, *arguments):
    found = made.printed(*arguments)
    assert found == {key: pytest.approx(column, abs=1e-5) for key, column in expected.items()}


@reads_exports
@pytest.mark.parametrize("name", made.RUNS)
def test_a_runs_exports_predict(name):
    exports = {"predict": FOLDER / f"run-{name}"}
    exports |= {file.name.removeprefix(f"run-{name}-"): file for file in FOLDER.glob(f"run-{name}-*")}
    for kind, path in exports.items():
        assert_prints(EXPECTED[name][kind], "predict", path, FOLDER / "unseen.csv")


@pytest.mark.parametrize("name", made.RUNS)
def test_a_run_folder_recommends_and_resumes(name, tmp_path):
    run = shutil.copytree(FOLDER / f"run-{name}", tmp_path / "run")
    data = f"data.path={FOLDER / made.data_of(name)}"
    if name in made.RANKING:
        assert_prints(EXPECTED[name]["recommend"], "recommend", run, "--k", 3, data)
    command("train", f"resume={run}", "train.max_steps=8", data)
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for found, expected in zip(logged, EXPECTED[name]["metrics"], strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in made.RUNS])
def test_a_run_folder_exports_again(name, tmp_path):
    run = shutil.copytree(FOLDER / f"run-{name}", tmp_path / "run")
    command("export", run, "dtype=fp32", "evaluate=false")
    assert_prints(EXPECTED[name]["predict"], "predict", run, FOLDER / "unseen.csv")


def test_a_new_run_starts_from_a_grown_one(tmp_path):
    """With a rate of zero, it keeps the earlier run's rows for the values that both know."""
    old, new = shutil.copytree(FOLDER / "run-grown", tmp_path / "old"), tmp_path / "new"
    (tmp_path / "third.csv").write_text((FOLDER / "second.csv").read_text().replace("u1,", "u99,"))
    settings = "optimizer={tables: {lr: 0}, dense: {lr: 0}}", "train.max_steps=1", f"output={new}"
    command("train", f"init_from={old}", f"data.path={tmp_path / 'third.csv'}", *settings)
    rows = [next(de.iter_rows(next(run.glob("checkpoints/step-*")), "item")) for run in (old, new)]
    same(rows[1], rows[0])
