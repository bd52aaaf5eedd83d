"""Files are parsed once per machine, in memory that does not depend on their size."""

import errno
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from distembed.experiment.data import DataError, batches, parallel
from distembed.experiment.data.encoded_rows import StoredSplit
from distembed.experiment.data.preparation import Preparation
from distembed.experiment.data.reading import lines as line_reading
from tests.support.datafiles import everything, opened, write

LOG = "a,y\n" + "x,0\nz,1\n" * 20


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def parses():
    with mock.patch.object(Preparation, "write", autospec=True, side_effect=Preparation.write) as spy:
        yield spy


def leftovers(scratch):
    return [path for path in scratch.rglob("*") if path.is_file() and path.name != "guard"]


def test_ranks_share_one_parse_and_the_last_cleans_up(tmp_path, scratch, parses):
    path = write(tmp_path / "log.csv", LOG)
    with ThreadPoolExecutor(4) as pool:
        opens = list(pool.map(lambda _: opened(path, label="y"), range(4)))
    assert parses.call_count == 1
    expected = everything(opens[0])
    while opens:
        assert everything(opens.pop()) == expected
    assert leftovers(scratch) == []


def read_on_rank(group, path):
    return everything(opened(path, label="y"))


def test_processes_agree(tmp_path, ranks):
    path = write(tmp_path / "log.csv", LOG)
    assert ranks(3, read_on_rank, path) == [everything(opened(path, label="y"))] * 3


def test_a_killed_jobs_rows_go_with_the_next_run(tmp_path, scratch):
    path = write(tmp_path / "log.csv", LOG)
    opened(path, label="y")
    (root,) = scratch.iterdir()
    stale = [write(root / "key/rows/train/ids", "old"), write(root / "key.job.lease", "")]
    data = opened(path, label="y")
    assert data.rows["test"] == 8
    assert not any(path.exists() for path in stale)


def test_a_cache_folder_serves_until_something_changes(tmp_path, parses):
    path, settings = write(tmp_path / "log.csv", LOG), {"label": "y", "cache_dir": str(tmp_path / "cache")}
    first = everything(opened(path, **settings))
    assert (everything(opened(path, **settings)), parses.call_count) == (first, 1)
    opened(path, seed=1, **settings)
    opened(path, min_count=99, **settings)
    assert everything(opened(write(path, LOG.replace("z", "x")), **settings)) != first
    assert parses.call_count == 4


def test_a_full_disk_is_reported_and_leaves_nothing_half_done(tmp_path):
    path, settings = write(tmp_path / "log.csv", LOG), {"label": "y", "cache_dir": str(tmp_path / "cache")}
    with (
        mock.patch.object(StoredSplit, "append", side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(DataError, match=r"set data\.cache_dir .*No space left"),
    ):
        opened(path, **settings)
    assert sum(opened(path, **settings).rows.values()) == 40


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(line_reading, "SAMPLE_BYTES", 1 << 17)
    monkeypatch.setattr(batches, "WINDOW_BYTES", 1 << 17)
    monkeypatch.setattr(batches, "RUNS_PER_WINDOW", 8)
    monkeypatch.setattr(parallel, "MAX_THREADS", 1)

    def peak(rows):
        path = write(tmp_path / "log.csv", "a,x,y\n" + "".join(f"u{i},{i}.5,{i % 2}\n" for i in range(rows)))
        tracemalloc.start()
        try:
            data = opened(path, label="y", sparse=["a"], dense=["x"], max_vocabulary=1000)
            assert sum(len(batch.labels) for batch in data.batches("train", 4096)) == rows * 0.72
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(200_000)  # the first read loads libraries, which would count as growth
    assert peak(600_000) - peak(200_000) < 400_000  # under a byte a row
