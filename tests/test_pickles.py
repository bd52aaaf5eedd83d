"""Whole models saved with `torch.save`, by the released commits and by this one."""

import pytest
import torch
from safetensors.torch import load_file

import distembed as de
from tests.fixtures import make_pickles as made
from tests.fixtures.make_pickles import FOLDER, batch

TRAINABLE = made.TRAINABLE | made.TRAINABLE_SINCE_514FF65
STORED = [("514ff65", name) for name in TRAINABLE]


def stored(commit, name):
    return load_file(FOLDER / commit / f"{name}.safetensors")


@pytest.mark.parametrize(("commit", "name"), STORED)
def test_an_old_model_answers_and_trains_on_as_it_did(commit, name):
    found, expected = made.continued(name, *made.read(FOLDER / commit / name)), stored(commit, name)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        exact = key.startswith("saved/") or not value.is_floating_point()
        tolerance = 0 if exact else 1e-5
        torch.testing.assert_close(found[key], value, atol=tolerance, rtol=tolerance, msg=key)


def test_old_quantised_models_answer_and_take_changes():
    folder = FOLDER / "514ff65"
    served = made.read(folder / "served")
    torch.testing.assert_close(made.read(folder / "spread")(batch(3, True)), stored("514ff65", "spread"))
    torch.testing.assert_close(served(batch(3, True)), stored("514ff65", "served"))
    de.apply_changes(served, folder / "served.changes")
    torch.testing.assert_close(served(batch(5, True)), stored("514ff65", "served-changed"))


@pytest.mark.parametrize("commit", ["514ff65"])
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
