"""What holds for every op: its registration, 64-bit addresses, and results that no thread count changes."""

import mmap

import pytest
import torch

from distembed import flags
from distembed.experiment.diagnostics.kernel_cases import defined
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.lookup import lookup
from distembed_kernels.unique import unique
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad
from tests.kernels.cases import BF16, F32, OPS, calls, ints, make


@pytest.mark.parametrize("op", OPS, ids=str)
def test_opcheck(op):
    case = make([(9, 8, F32), (5, 4, BF16)], weighted=True)
    if op is unique:  # opcheck compares whole results, so every id is distinct and none is left undefined
        case = make([(9, 8, F32), (5, 4, BF16)], lengths=[[2, 1], [1, 1]]).but(
            ids=torch.tensor([7, 2, 5, 4, 0])
        )
    torch.library.opcheck(op, calls(case)[op])


@pytest.mark.parametrize("op", OPS, ids=str)
def test_the_thread_count_changes_no_bit(op):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            case = make([(3000, 48, F32), (50, 8, BF16)], batch=8000, longest=10, weighted=True)
            arguments = calls(case)[op]
            torch.set_num_threads(threads)
            with flags.override(backend="numba"):
                out = defined(op, op(*arguments))
            results.append(
                arguments[: 3 if op is update else 2 if op is sum_blocks else 1] if out is None else out
            )
    finally:
        torch.set_num_threads(before)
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
    bags = [torch.tensor(part, dtype=dtype, device=backend) for part in ([row], [0, 1])]
    segments, ones = ints([0, 0, 1, 0, width, 0], 6), torch.ones(width, device=backend)
    assert torch.equal(lookup([table], *bags, None, segments, width)[0], values)
    assert weight_grad([table], *bags, segments, ones).item() == values.sum()
    steering = (
        rules.SGD,
        torch.tensor([rules.Hyper(lr=1.0)]),
        ints([0, 0, 0, width, -1], 5),
        [],
        None,
        0,
        [],
    )
    update([table], [], [], *bags, None, segments, ones, *steering)
    assert torch.equal(table[row].float(), values - 1)
