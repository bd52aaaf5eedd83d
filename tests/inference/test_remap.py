"""Array and hash remapping, beside FBGEMM's."""

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from torch import tensor

import distembed as de
from distembed import ops
from distembed_kernels.remap import remap_array, remap_hash
from tests.support import offline

SIZES = [300, 0, 7, 1000]  # an empty map is the identity


def edges(sizes):
    return tensor([0, *sizes]).cumsum(0)


def random_case(dtype, bags=40):
    torch.manual_seed(0)
    maps = [torch.where(torch.rand(size) < 0.4, torch.randperm(size), -1).to(dtype) for size in SIZES]
    lengths = torch.randint(40, (len(SIZES), bags))
    ids = torch.cat(
        [torch.randint(size or 99, (int(n),)) for size, n in zip(SIZES, lengths.sum(1), strict=True)]
    )
    return ids.to(dtype), edges(lengths.flatten().tolist()).to(dtype), maps


def on(device, *tensors):
    return [each.to(device) for each in tensors]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_array_equals_fbgemm(backend, dtype):
    ids, offsets, maps = random_case(dtype)
    arguments = ids, offsets, torch.cat(maps), edges(SIZES)
    ours = ops.pruned_array_lookup(*on(backend, *arguments))
    assert ours.dtype == dtype
    assert torch.equal(ours.cpu(), torch.ops.fbgemm.pruned_array_lookup(*arguments))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_hash_equals_fbgemm(backend, dtype):
    ids, offsets, maps = random_case(dtype)
    entries = (
        torch.cat([torch.arange(size) for size in SIZES]).to(dtype),
        torch.cat(maps),
        edges(SIZES).to(dtype),
    )
    results = []
    for library, device in (ops, backend), (torch.ops.fbgemm, "cpu"):
        table, starts = torch.full((sum(SIZES), 2), -1, dtype=dtype), edges(SIZES)
        library.pruned_hashmap_insert(*entries, table, starts)
        results.append(library.pruned_hashmap_lookup(*on(device, ids, offsets, table, starts)).cpu())
    assert torch.equal(*results)


def filled(ids, rows, slots, dtype=torch.int64):
    table = torch.full((slots, 2), -1, dtype=dtype)
    ops.pruned_hashmap_insert(ids, rows, tensor([0, len(ids)]), table, tensor([0, slots]))
    return table


def find(table, ids, device="cpu"):
    arguments = ids, tensor([0, len(ids)]), table, tensor([0, len(table)])
    return ops.pruned_hashmap_lookup(*on(device, *arguments)).tolist()


def test_a_miss_in_a_full_hash_table_is_minus_one(backend):
    table = filled(torch.arange(32) * 3, torch.arange(32), slots=32)
    assert find(table, torch.arange(12), backend) == [0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1]
    assert find(table, torch.arange(32) * 3, backend) == list(range(32))


def test_any_int64_is_a_key_and_its_dtype_does_not_matter(backend):
    keys = tensor([-1, 2, 2**32 + 2, 2**63 - 1, -(2**63)])
    table = filled(keys, torch.arange(5), slots=8)
    assert find(table, keys, backend) == [0, 1, 2, 3, 4]
    assert find(table, tensor([2, -1, 3], dtype=torch.int32), backend) == [1, 0, -1]
    assert find(filled(tensor([2]), tensor([0]), 8, torch.int32), keys, backend) == [-1, 0, -1, -1, -1]


def test_a_later_insert_wins_and_one_that_does_not_fit_changes_nothing():
    table = filled(tensor([5, 6, 5, 7]), tensor([0, 1, 2, -1]), slots=3)
    ops.pruned_hashmap_insert(tensor([6, 8]), tensor([9, 3]), tensor([0, 2]), table, tensor([0, 3]))
    assert find(table, tensor([5, 6, 7, 8])) == [2, 9, -1, 3]
    with pytest.raises(de.InputError, match="hash table 0 is full"):
        ops.pruned_hashmap_insert(tensor([5, 9]), tensor([0, 4]), tensor([0, 2]), table, tensor([0, 3]))
    assert find(table, tensor([5, 6, 9])) == [2, 9, -1]
    with pytest.raises(de.InputError, match="needs an int64 hash_table"):
        filled(tensor([2**32 + 2]), tensor([0]), 4, torch.int32)


@pytest.mark.parametrize("bad", [4, -1, 2**32 + 2])
def test_an_id_outside_its_array_never_reads_the_next(backend, bad):
    arguments = tensor([bad, 0]), tensor([0, 1, 2]), torch.arange(8), tensor([0, 4, 8])
    with pytest.raises(de.InputError, match=f"index {bad} is outside the map of table 0"):
        ops.pruned_array_lookup(*on(backend, *arguments))


@pytest.mark.parametrize(
    ("ids", "offsets", "starts"),
    [
        ([0.0, 1.0], [0, 1, 2], [0, 4, 8]),
        ([0, 1], [0, 1, 1], [0, 4, 8]),
        ([0, 1], [0, 3, 2], [0, 4, 8]),
        ([0, 1], [0, 1, 2, 2], [0, 4, 8]),
        ([0, 1], [0, 1, 2], [0, 4, 9]),
    ],
)
def test_malformed_arguments_are_refused(ids, offsets, starts):
    with pytest.raises(de.InputError):
        ops.pruned_array_lookup(tensor(ids), tensor(offsets), torch.arange(8), tensor(starts))


def test_no_bags(backend):
    arguments = torch.arange(0), tensor([0]), torch.arange(8), tensor([0, 4, 8])
    assert ops.pruned_array_lookup(*on(backend, *arguments)).shape == (0,)


def test_a_run_with_bad_ends_is_one_fault(backend):
    arguments = on(backend, torch.arange(3), tensor([0, 4, 3]), torch.arange(4))
    assert remap_array(*arguments, tensor([[0, 1, 0, 4, 4], [1, 1, 0, 4, 4]]))[1].item() == 2


def test_gpu_builds_do_not_spill():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids, offsets, runs = *on(device, tensor([1]), tensor([0, 1])), tensor([[0, 1, 0, 4, 4]])
    with de.flags.override(backend="triton"), offline.record() as launches:
        remap_array(ids, offsets, torch.zeros(4, dtype=torch.int32, device=device), runs)
        remap_hash(ids, offsets, torch.full((4, 2), -1, dtype=torch.int32, device=device), runs)
    assert [built.spilled for built in offline.build(launches)] == [0] * 8
