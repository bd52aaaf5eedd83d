"""The sanitizer that watches the other tests does catch faults."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support import sanitizer

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter only")


@triton.jit
def shift(values, READ: tl.constexpr, ALIGN: tl.constexpr):
    mine = tl.multiple_of(values + tl.program_id(0), ALIGN)
    tl.store(mine, tl.load(mine + READ) + 1)


@pytest.mark.parametrize(
    ("read", "align", "fault"), [(1, 4, "race"), (3, 4, "outside"), (-1, 4, "outside"), (0, 8, "alignment")]
)
def test_a_fault_is_caught(read, align, fault):
    values = torch.zeros(8)
    with sanitizer.watch([]):
        shift[(2,)](values[2:6], 2, 4)
        assert values.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
        with pytest.raises((AssertionError, triton.TritonError), match=fault):
            shift[(2,)](values[2:6], read, align)
