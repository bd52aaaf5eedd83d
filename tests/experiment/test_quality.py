"""The defaults and presets on public data."""

import pytest

from benchmarks.daily_loop import periods
from benchmarks.tasks import bias_model, random_splits, read_ratings
from tests.experiment.runs import train


@pytest.mark.parametrize("worlds", [(1,), pytest.param((1, 2, 3), marks=pytest.mark.slow)])
def test_movietweetings_reaches_its_auc_at_any_world_size(ranks, data_dir, tmp_path, worlds):
    preset = "movietweetings", f"data.path={data_dir / 'movietweetings-100k'}"
    results = [ranks(world, train, *preset, f"output={tmp_path / str(world)}")[0] for world in worlds]
    aucs = [result["auc"] for result in results]
    assert {(result["rows_total"], result["rows_eval"]) for result in results} == {(100_000, 20_000)}
    assert min(aucs) >= 0.80
    assert max(aucs) - min(aucs) <= 0.001


@pytest.mark.slow
def test_dynamic_tables_match_vocabularies_on_movietweetings(ranks, data_dir, tmp_path):
    preset = "movietweetings", f"data.path={data_dir / 'movietweetings-100k'}"
    expected = train(None, *preset, f"output={tmp_path / 'vocabulary'}")["auc"]
    aucs = [
        ranks(world, train, *preset, "data.dynamic=[user,movie]", f"output={tmp_path / str(world)}")[0]["auc"]
        for world in (1, 2, 3)
    ]
    assert aucs == pytest.approx([expected] * 3, abs=0.003)
    # As with vocabularies: the order of sums differs, which can put a ReLU's input on the other side of zero.
    assert max(aucs) - min(aucs) <= 0.001


def test_regression_is_no_worse_than_a_bias_model_on_movietweetings(data_dir, tmp_path):
    folder = data_dir / "movietweetings-100k"
    result = train(
        None, "movietweetings", "task=regression", f"data.path={folder}", f"output={tmp_path / 'run'}"
    )
    assert result["rmse"] <= bias_model(random_splits(read_ratings(folder), 0, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["retrieval", "next_item"])
def test_ranking_beats_popularity_on_movietweetings(data_dir, tmp_path, task):
    path = f"data.path={data_dir / 'movietweetings-100k'}"
    result = train(None, "movietweetings", f"task={task}", path, f"output={tmp_path}")
    assert result["recall@10"] > result["popularity_recall@10"]


@pytest.mark.slow
def test_a_served_copy_follows_ten_periods_of_movietweetings(ranks, data_dir, tmp_path):
    found = list(
        periods(data_dir / "movietweetings-100k", tmp_path, lambda world, *rest: ranks(world, train, *rest))
    )
    assert [period.served_equals_fresh for period in found] == [True] * 10
    assert found[-1].evicted > 0
    assert all(period.auc > period.auc_from_nothing for period in found[1:])


def test_the_defaults_give_a_sound_model_on_the_coupon_file(data_dir, tmp_path):
    path = data_dir / "uci-coupon/in-vehicle-coupon-recommendation.csv"
    result = train(None, f"data.path={path}", "data.label=Y", f"output={tmp_path}")
    assert result["rows_total"] == 12_684
    assert result["auc"] >= 0.78
