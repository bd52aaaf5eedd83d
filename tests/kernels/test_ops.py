"""What holds for every op: 64-bit addresses, and results that no thread count changes."""

import mmap

import numpy as np
import pytest
import torch

from distembed import flags
from distembed.diagnostics import kernel_cases
from distembed.diagnostics.kernel_checks import run_call
from distembed_kernels import registry
from distembed_kernels.initial import initialise
from distembed_kernels.lookup import lookup
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.tables import Table, Tables
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad
from tests.kernels.cases import BF16, state_with

THREADED = [
    *"lookup weight_grad update sum_by_row gradient_norm".split(),
    *"unique route sum_blocks find admit initialise".split(),
]


def test_opcheck():
    torch.library.opcheck(initialise, (torch.empty(9, 8), 3, 0, None, 0, -1.0, 1.0))


@pytest.fixture(scope="module")
def large_calls():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return list(kernel_cases.calls(2048))


@pytest.mark.parametrize("op", THREADED)
def test_the_thread_count_changes_no_bit(op, large_calls, monkeypatch):
    calls, results = [call for name, *call in large_calls if name == op], []
    for threads in (1, 2):
        monkeypatch.setattr("distembed_kernels.cpu.launch.thread_count", lambda _, threads=threads: threads)
        with flags.override(backend="numba"):
            results.append([run_call(*call, torch.device("cpu")) for call in calls])
    assert calls
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("row", "width", "dtype"), [(20_000_000, 128, torch.int32), (2**31 + 5, 1, torch.int64)]
)
def test_a_row_past_two_to_the_31_elements(backend, row, width, dtype):
    if backend.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 6e9:
            pytest.skip("needs 6 GB of free device memory")
        table = torch.empty(row + 1, width, dtype=BF16, device=backend)
    else:  # only the pages that are touched take memory
        table = torch.frombuffer(mmap.mmap(-1, (row + 1) * width * 2), dtype=BF16).view(-1, width)
    values = torch.arange(2, width + 2, device=backend).float()
    table[row] = values
    ids, offsets = (torch.tensor(part, dtype=dtype, device=backend) for part in ([row], [0, 1]))
    bags = Bags(
        ids, offsets, None, Segments(np.array([[0, 0, 1, 0, width, 0]]), width), registry.backend(backend)
    )
    tables, ones = Tables([Table(table)], backend), torch.ones(width, device=backend)
    assert torch.equal(lookup(tables, bags, torch.empty_like(ones)), values)
    assert weight_grad(tables, bags, ones).item() == values.sum()
    update(tables, bags, ones, rules.SGD, state_with([rules.Hyper(lr=1.0)], backend))
    assert torch.equal(table[row].float(), values - 1)
