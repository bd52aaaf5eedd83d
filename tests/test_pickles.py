"""Whole models saved with `torch.save`, by the released commits and by this one."""

import copy
import gzip
import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import distembed as de
from tests.fixtures import make_pickles as made
from tests.fixtures.make_pickles import FOLDER, batch
from tests.support.simulated import simulate

TRAINABLE = made.TRAINABLE | made.TRAINABLE_SINCE_514FF65
STORED = [("8334f1f", name) for name in made.TRAINABLE] + [("514ff65", name) for name in TRAINABLE]


def stored(commit, name):
    return load_file(FOLDER / commit / f"{name}.safetensors")


@pytest.mark.parametrize(("commit", "name"), STORED)
def test_an_old_model_answers_and_trains_on_as_it_did(commit, name):
    model, dense = made.read(FOLDER / commit / name)
    assert list(map(id, dense.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert model.bags.embedding_bags["item"] is model.sequences.embeddings["item"]
    assert (type(model.queries), model.queries.language, model.queries.scale) == (made.Queries, "fr", 3)
    assert model.bags.training == (name != "dynamic")
    found, expected = made.continued(name, model, dense), stored(commit, name)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        exact = key.startswith("saved/") or not value.is_floating_point()
        tolerance = 0 if exact else 1e-5
        if name == "unsharded" and not exact:  # torch's own optimizer rounds differently from 2.16 on
            tolerance = max(tolerance, torch.finfo(value.dtype).eps)
        torch.testing.assert_close(found[key], value, atol=tolerance, rtol=tolerance, msg=key)


@pytest.mark.parametrize("commit", ["8334f1f", "514ff65"])
def test_an_old_model_keeps_its_options_counters_and_moments(commit):
    cut, whole, cached = (made.read(FOLDER / commit / name)[0] for name in ("cut", "whole", "cached"))
    features = batch(0)
    features.values()[0] = 1000
    before = cut.bags.stats()
    cut(features)
    assert before["ids_looked_up"] > 0 and cut.bags.stats()["skipped_ids"] == before["skipped_ids"] + 1
    with pytest.raises(de.InputError, match="1000"):
        whole(features)
    trained = {int(each) for step in range(4) for each in batch(step)["user"].values()}
    for model in whole, cached:
        masks = de.keep_masks(model, {"user": (len(trained) - 0.5) / made.ROWS["user"]}, by="optimizer")
        assert set(masks["user"].nonzero()[:, 0].tolist()) == trained
    assert "user" in str(cached.bags.plan)


@pytest.mark.slow
def test_an_old_model_opens_in_a_process_that_has_not_imported_distembed(tmp_path):
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    for commit in "8334f1f", "514ff65":
        (tmp_path / "model.pt").write_bytes(gzip.decompress((FOLDER / commit / "cached.pt.gz").read_bytes()))
        subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


def test_old_quantised_models_answer_and_take_changes():
    folder = FOLDER / "514ff65"
    served = made.read(folder / "served")
    torch.testing.assert_close(made.read(folder / "spread")(batch(3, True)), stored("514ff65", "spread"))
    torch.testing.assert_close(served(batch(3, True)), stored("514ff65", "served"))
    de.apply_changes(served, folder / "served.changes")
    torch.testing.assert_close(served(batch(5, True)), stored("514ff65", "served-changed"))


@pytest.mark.parametrize("commit", ["8334f1f", "514ff65"])
def test_old_containers_configs_and_plans(commit):
    old, new = made.read(FOLDER / commit / "objects"), made.plain_objects()
    for name in "batch", "variable":
        assert old[name].keys() == new[name].keys()
        assert old[name].stride_per_key() == new[name].stride_per_key()
        torch.testing.assert_close(old[name]["item"].to_dense(), new[name]["item"].to_dense())
    torch.testing.assert_close(old["batch"].weights(), new["batch"].weights())
    torch.testing.assert_close(old["variable"].inverse_indices()[1], new["variable"].inverse_indices()[1])
    torch.testing.assert_close(old["jagged"].to_dense_weights(), new["jagged"].to_dense_weights())
    torch.testing.assert_close(old["keyed"].to_dict(), new["keyed"].to_dict())
    assert old["configs"] == new["configs"]
    assert old["plan"].to_json() == de.Plan.load(FOLDER / commit / "plan.json").to_json()


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def trained(name):
    model = TRAINABLE[name]()
    dense = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    if model.bags.plan is not None:
        made.train(model, [de.optim.Adam(model, lr=0.05), dense], range(4), name.startswith("dynamic"))
    return model, dense


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_copy_goes_on_exactly_as_its_original(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = trained(name)
    copies = [through_torch_save(original), copy.deepcopy(original)]
    if original[0].bags.plan is not None:
        assert [each[0].bags.stats() for each in copies] == [original[0].bags.stats()] * 2
    found = [made.continued(name, *each) for each in copies]
    torch.testing.assert_close(found, [made.continued(name, *original)] * 2, atol=0, rtol=0)


SETTINGS = {
    "distembed.modules.bags": {"EmbeddingBagCollection"},
    "distembed.modules.sequences": {"EmbeddingCollection"},
    "distembed.table.initial": {"Initial"},
    "distembed.tables": {"DataType", "Dynamic", "EmbeddingBagConfig", "EmbeddingConfig", "PoolingType"},
}


@pytest.mark.parametrize("name", ["unsharded", "cut", "dynamic", "dynamic-cached"])
def test_a_new_pickle_names_no_class_of_the_engine(name):
    """Whatever a pickle names can never be renamed or changed again without a migration."""
    operations = pickletools.genops(pickle.dumps(trained(name), protocol=2))
    for module, kind in (argument.split() for op, argument, _ in operations if op.name == "GLOBAL"):
        if module == "distembed.modules.pickling":
            assert kind.startswith("restore_")
        elif module.startswith("distembed"):
            assert kind in SETTINGS.get(module, ()), f"{module}.{kind}"


def test_a_model_on_several_ranks_is_copied_but_not_pickled():
    def rank(group):
        model = de.shard(made.Net("meta"), group=group, device="cpu")
        torch.testing.assert_close(copy.deepcopy(model)(batch(0)), model(batch(0)))
        with pytest.raises(TypeError, match=r"distembed\.save"):
            pickle.dumps(model)

    simulate(2, rank)


@pytest.mark.parametrize(
    "path", ["ranking_models.TwoTower", "models.Recommender", "models.interactions.CrossNetwork"]
)
def test_the_commands_models_are_found_under_their_old_paths(path):
    module, _, name = path.rpartition(".")
    found = pickle.loads(f"cdistembed.experiment.{module}\n{name}\n.".encode())
    assert issubclass(found, torch.nn.Module) and found.__name__ == name
