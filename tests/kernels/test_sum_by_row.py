import numpy as np
import pytest
import torch

from distembed import flags
from distembed_kernels import registry
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.sum_by_row import sum_by_row
from distembed_kernels.tables import TableShapes
from distembed_kernels.unique import RowBlocks, unique
from tests.kernels.cases import BF16, F16, F32, no_faults
from tests.support import offline

ROWS = 12
# The tables' widths, each feature's table and number of ids, and the gradients' dtype.
CASES = {
    "one feature": ([32], [(0, 30)], F32),
    "features share tables": ([8, 24, 16], [(0, 9), (0, 0), (0, 14), (2, 20), (0, 5)], BF16),
    "odd widths": ([1, 23, 150], [(0, 7), (1, 11), (2, 6)], F16),
    "hot ids": ([4, 20], [(0, 140), (1, 2500)], BF16),
    "no ids": ([4], [(0, 0)], F32),
}


def run(device, widths, features, dtype, apart=True, sorted_ahead=True):
    """The sums, and the oracle's. Half of the ids are 3, and some are bad."""
    random = np.random.default_rng(0)
    ids = [np.where(random.random(n) < 0.5, 3, random.integers(-1, ROWS + 1, n)) for _, n in features]
    grads = [torch.tensor(random.normal(size=(n, widths[table]))).to(dtype) for table, n in features]
    firsts, starts = np.cumsum([0, *map(len, ids)]), np.cumsum([0, *(each.numel() for each in grads)])
    segments = np.array([(t, firsts[f], n, starts[f], widths[t], 0) for f, (t, n) in enumerate(features)])
    expected = [{} for _ in widths]
    for (table, _), some, grad in zip(features, ids, grads, strict=True):
        for row, term in zip(some.tolist(), grad.double(), strict=True):
            if 0 <= row < ROWS:
                expected[table][row] = expected[table].get(row, 0) + term

    values, offsets = (
        torch.from_numpy(np.concatenate(ids)).to(device),
        torch.arange(firsts[-1] + 1).to(device),
    )
    bags = Bags(values, offsets, None, Segments(segments, int(starts[-1]), True), registry.backend(device))
    blocks = RowBlocks([ROWS] * len(widths), ROWS * np.arange(len(widths) + 1))
    found = unique(bags, blocks, torch.int64, no_faults(device))
    shapes = TableShapes(found.bounds.diff().tolist(), widths)
    out = torch.full((int(shapes.rows @ shapes.widths),), torch.nan, device=device)
    parts = [each.to(device) for each in (grads if apart else [torch.cat([g.view(-1) for g in grads])])]
    sum_by_row(shapes, bags._replace(ids=found.inverse), parts, out, found.runs if sorted_ahead else None)
    sums = [table[row] for table in expected for row in sorted(table)]
    return out.cpu(), torch.cat([torch.empty(0), *sums]).float()


@pytest.mark.parametrize("name", CASES)
def test_the_sums_match_the_oracle(backend, name):
    torch.testing.assert_close(*run(backend, *CASES[name]), atol=1e-4, rtol=1e-5)


def test_one_flat_gradient_and_a_sort_of_its_own_change_no_bit(backend):
    case = CASES["features share tables"]
    assert torch.equal(run(backend, *case)[0], run(backend, *case, apart=False, sorted_ahead=False)[0])


def test_a_gradient_of_the_wrong_size_or_type_is_refused():
    bags = Bags(
        torch.arange(2), torch.arange(3), None, Segments(np.array([(0, 0, 2, 0, 4, 0)]), 8, True), "numba"
    )
    for grads, message in (
        ([torch.ones(4), torch.ones(4)], "within one tensor"),
        ([torch.ones(7)], "within one tensor"),
        ([torch.ones(8).double()], "of one dtype"),
        ([torch.ones(16)[::2]], "contiguous"),
    ):
        with pytest.raises(ValueError, match=message):
            sum_by_row(TableShapes([2], [4]), bags, grads, torch.empty(8))


@pytest.mark.parametrize(
    ("targets", "shapes"),
    [
        (["sm_90"], [(384, BF16)]),
        pytest.param(
            list(offline.TARGETS),
            [(384, F32), (384, BF16), (16, F32), (8, F16), (1, F32)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_kernels_build_with_wide_loads_and_no_spill(targets, shapes):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with flags.override(backend="triton"), offline.record() as launches:
        for width, dtype in shapes:
            run(device, [width], [(0, 70)], dtype)
    wanted = {"_locate", "_sum_pieces", "_sum_rows"}
    binaries = offline.build([each for each in launches if each.name in wanted], targets)
    assert {built.name for built in binaries} == wanted
    for built in binaries:
        assert built.spilled == 0, built
        if built.launch.options.get("ALIGN", 1) > 1:
            assert built.load_bits("tl.load(rows") == {128}, built
