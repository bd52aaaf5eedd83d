import numpy as np
import pytest
import torch

from distembed.experiment.config.schema import GeneratedConfig
from distembed.experiment.data import DataConfig, DataError, batches, open_data
from tests.support.datafiles import opened, samples, write


def generated(seed=0, **settings):
    return open_data(DataConfig(generated=GeneratedConfig(**settings)), seed)


def numbered(folder, rows):
    """Row i has the i-th smallest dense value."""
    lines = [[i % 2, i, i % 7, "|".join(map(str, range(i % 4)))] for i in range(rows)]
    path = write(folder / "log.csv", [["y", "i", "a", "b"], *lines])
    return opened(path, label="y", dense=["i"], sparse=["a"], multi_hot={"b": "|"})


@pytest.fixture(params=["file", "generated"])
def data(request, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "RUNS_PER_WINDOW", 4)
    monkeypatch.setattr(batches, "WINDOW_BYTES", 1000)  # so that batches cross windows
    return numbered(tmp_path, 203) if request.param == "file" else generated(samples=203)


@pytest.mark.parametrize(("world", "size"), [(2, 50), (3, 73), (7, 5)])
@pytest.mark.parametrize("split", ["train", "test"])
def test_ranks_share_the_global_batches_of_one_rank(data, split, world, size):
    whole = list(data.batches(split, size))
    shares = [list(data.batches(split, size, rank=rank, world_size=world)) for rank in range(world)]
    for batch, *parts in zip(whole, *shares, strict=True):
        assert samples(parts) == samples([batch])
        assert {part.global_rows for part in parts} == {len(batch.labels)}
        assert np.ptp([len(part.labels) for part in parts]) <= 1


def test_every_row_appears_once_in_a_new_order_each_epoch(data):
    assert data.rows == {"train": 146, "validation": 16, "test": 41}
    rows = [row for split in data.rows for row in samples(data.batches(split, 32))]
    assert len(rows) == len(set(rows)) == 203
    first, second = (samples(data.batches("train", 32, epoch=epoch)) for epoch in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second)
    assert samples(data.batches("train", 7, epoch=1)) == second
    assert samples(data.batches("test", 32, epoch=1)) == samples(data.batches("test", 32))


@pytest.mark.parametrize("start", [1, 4, 5, 9])
def test_start_resumes_an_epoch(data, start):
    whole = list(data.batches("train", 32, rank=1, world_size=2, epoch=3))
    assert samples(data.batches("train", 32, rank=1, world_size=2, epoch=3, start=start)) == samples(
        whole[start:]
    )


def test_an_empty_share_has_the_usual_types(data):
    batch = next(data.batches("test", 1, rank=0, world_size=2)).to("cpu")
    assert batch.dense.shape == (0, len(data.encoder.dense))
    assert (batch.dense.dtype, batch.labels.dtype) == (torch.float32, torch.float32)
    assert batch.sparse.values().dtype == torch.int64
    assert batch.sparse.keys() == [feature.name for feature in data.encoder.features]


def test_a_sorted_file_is_mixed_from_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_BYTES", 32 << 10)
    first = next(numbered(tmp_path, 20_000).batches("train", 256))
    assert torch.histc(first.dense, 4, -1.8, 1.8).min() > 30


def test_generated_log_is_long_tailed_and_says_what_it_is():
    data = generated(samples=20_000)
    assert "generated" in data.description
    batch = next(data.batches("train", 10_000))
    for feature in data.encoder.features:
        bags = batch.sparse[feature.name]
        assert 0 <= bags.values().min() <= bags.values().max() < feature.rows
        assert bags.lengths().float().mean() == pytest.approx(feature.ids_per_sample, rel=0.03)
    counts = batch.sparse["C1"].values().bincount().sort(descending=True).values
    assert counts[:200].sum() > 5000
    assert (counts == 1).sum() > 1000
    assert not torch.equal(batch.labels, next(generated(1, samples=20_000).batches("train", 10_000)).labels)


def test_generated_signal_carries_over_to_test_rows():
    data = generated(samples=20_000)
    train, test = (next(data.batches(split, 20_000)) for split in ("train", "test"))
    seen, asked = train.sparse["C4"].values(), test.sparse["C4"].values()
    rates = seen.bincount(train.labels) / seen.bincount()
    assert np.corrcoef(rates[asked], test.labels)[0, 1] > 0.1


def test_generated_log_takes_a_shape_of_any_size():
    data = generated(
        samples=10**10, dense=13, rows=[40_000_000, 3], ids_per_sample=[100, 1], ragged=False, max_rows=1000
    )
    assert [(feature.rows, feature.ids_per_sample) for feature in data.encoder.features] == [
        (1000, 100),
        (3, 1),
    ]
    batch = next(data.batches("validation", 8, start=10**7))
    assert batch.dense.shape == (8, 13)
    assert batch.sparse.lengths().tolist() == [100] * 8 + [1] * 8


def test_a_generated_runs_encoder_reads_files_of_ids(tmp_path):
    encoder = generated(dense=1, rows=[10, 5], ids_per_sample=[1, 2]).encoder
    rows = samples(encoder.read(write(tmp_path / "a.csv", "I1,C1,C2\n0.5,9,4|0\n,0,\n")))
    assert [row[:2] for row in rows] == [((0.5,), ((9,), (4, 0))), ((0.0,), ((0,), ()))]
    with pytest.raises(DataError, match="line 3, column 'C2': found '5', expected an id from 0 to 4"):
        next(encoder.read(write(tmp_path / "b.csv", "I1,C1,C2\n0,0,1|2\n0,0,3|5\n")))
    with pytest.raises(DataError, match="other data"):
        open_data(DataConfig(), 0, encoder)
