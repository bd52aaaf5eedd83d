"""Rows by id, and checkpoints of dynamic tables, on an accelerator."""

import warnings
from unittest import mock

import pytest
import torch

import distembed as de
from distembed.table import dynamic
from distembed_kernels.buckets import buckets_of
from tests.support.batches import one_hot
from tests.support.by_id import CUT, Job, Setup, check_write_and_read, rows_of, write_and_read
from tests.support.searching import check_search, train_and_search

SETUP = Setup(CUT, dynamic=de.Dynamic(admit_after=2, ttl=3))
SEARCHED = Setup(CUT, dynamic=None)


def there_and_back(group, device, path):
    job, other = Job(group, SETUP), Job(group, Setup("row_wise", de.Host(130), SETUP.dynamic), device)
    job.train(range(4))
    de.save(path, job.model)
    de.load(path, other.model)
    expected = job.rows()
    assert other.rows() == expected
    state = de.full_state_dict(job.model)
    de.write_rows(other.model, "t", [-7, 1], [[1.0] * 6] * 2)
    assert de.read_rows(other.model, "t", [-7, -8]).cpu().tolist() == [[1.0] * 6, [0.0] * 6]
    de.load_full_state_dict(other.model, state)
    other.model.load_state_dict({key: value.clone() for key, value in other.model.state_dict().items()})
    de.save(path, other.model, asynchronous=True).result()
    de.load(path, job.model)
    assert job.rows() == expected


def test_a_dynamic_table_moves_between_the_host_and_the_device(on_device, tmp_path):
    on_device(2, there_and_back, tmp_path)


def daily_loop(group, device, folder):
    setup = Setup(dynamic=de.Dynamic(ttl=2), rows=2000)
    job = Job(group, setup, device)
    de.write_rows(job.model, "t", range(1000, 1400), torch.ones(400, 6))
    de.save(folder / "a", job.model)
    job.train([0])
    de.save(folder / "b", job.model, since=folder / "a", asynchronous=True).result()
    assert '"layer"' in (folder / "b" / "manifest.json").read_text() and rows_of(folder / "b") == job.rows()
    de.save_changes(folder / "changes", folder / "b", since=folder / "a")
    served = de.quantize(job.model, de.DataType.FP32, checkpoint=folder / "a")
    de.apply_changes(served, folder / "changes")
    assert served.device == job.model.device and rows_of(served) == job.rows()


def test_increments_and_changes_reach_the_device(on_device, tmp_path):
    on_device(1, daily_loop, tmp_path)


def trained(group, device):
    return write_and_read(group, SETUP, device)


@pytest.mark.slow
def test_writes_and_reads_between_steps_match_a_dictionary(on_device):
    check_write_and_read(on_device(2, trained), SETUP)


def searched(group, device):
    return train_and_search(group, SEARCHED, device)


def test_top_k_is_exact(on_device):
    check_search(on_device(2, searched), SEARCHED)


def crowd_one_bucket(group, device):
    job = Job(group, Setup(rows=256), device)
    ids = torch.arange(600)
    crowd = ids[buckets_of(ids, 256) == 0].tolist()
    de.write_rows(job.model, "t", crowd[:128], torch.zeros(128, 6))
    with (
        mock.patch.object(dynamic, "_EVICTION_CHECK_STEPS", 1),
        warnings.catch_warnings(record=True) as caught,
    ):
        for id_ in crowd[128:132]:
            job.model(one_hot(t=[id_]).to(device)).values().sum().backward()
            job.optimizer.step()
            torch.accelerator.synchronize()
    return [str(each.message) for each in caught if "evict" in str(each.message)]


def test_training_on_a_device_says_once_that_it_evicts_early(on_device):
    ((message,),) = on_device(1, crowd_one_bucket)
    assert "only 128 of its 256 rows" in message
