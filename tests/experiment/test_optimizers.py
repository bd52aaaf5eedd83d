"""The optimizers that a config names."""

import pytest
import torch

from distembed import PlanError
from distembed.experiment.errors import ConfigError
from tests.experiment.runs import SMALL, train, weights
from tests.support.datafiles import write

RMSPROP = """
def rmsprop(weight, grad, moments, step, settings):
    moments[0].lerp_(grad.square(), 1 - settings["alpha"])
    weight -= settings["lr"] * grad / (moments[0].sqrt() + settings["eps"])
"""


def trained(folder, name, options, *more):
    tables = f"optimizer.tables={{name: {name}, lr: 0.01, options: {{{options}}}}}"
    train(None, *SMALL, tables, "optimizer.warmup_steps=2", "train.max_steps=4", f"output={folder}", *more)
    return weights(folder)


def test_a_rule_from_a_file_trains_and_resumes_as_the_fused_optimizer_does(tmp_path, monkeypatch):
    write(tmp_path / "rules.py", RMSPROP)
    monkeypatch.chdir(tmp_path)
    settings, custom = "alpha: 0.5, eps: 0.001", tmp_path / "custom"
    trained(custom, "Custom", f"rule: 'rules.py:rmsprop', moments: 1, {settings}")
    monkeypatch.chdir(custom)  # the run's config finds the rule from any folder
    train(None, f"resume={custom}", "train.max_steps=8", "--trust-code")
    fused = trained(tmp_path / "fused", "rmsprop", settings, "train.max_steps=8")
    torch.testing.assert_close(weights(custom), fused, atol=1e-5, rtol=1e-4)


def test_ftrl_zeroes_the_weights_under_a_large_penalty(tmp_path):
    found = trained(tmp_path / "run", "FTRL", "l1: 1000")
    smallest = min((each for key, each in found.items() if "embedding_bags" in key), key=len)
    assert not smallest.any()  # every one of its rows has been looked up


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "options.rule is None, but Custom needs module:function"),
        ("rule: 'math:nothing'", "math has no class or function 'nothing'"),
        ("rule: 'math:sqrt'", "the rule is called as"),
        ("rule: 'math:sqrt', moments: 3", "moments is 3"),
    ],
)
def test_a_bad_rule_is_named(tmp_path, options, message):
    with pytest.raises((ConfigError, PlanError), match=message):
        trained(tmp_path / "run", "Custom", options)
