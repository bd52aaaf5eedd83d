"""The ops of an exchange: `check_batch`, `unique`, `route`, `write_header` and `sum_blocks`."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from distembed_kernels import registry
from distembed_kernels.blocks import Blocks, sum_blocks
from distembed_kernels.check_batch import check_batch
from distembed_kernels.header import write_header
from distembed_kernels.route import Routing, route
from distembed_kernels.segments import BAD_IDS, MALFORMED, Bags, Segments
from distembed_kernels.unique import RowBlocks, unique
from tests.kernels import oracle
from tests.kernels.cases import CASES, F32, ints, is_defined, make, no_faults


def run_unique(device, ids, offsets, segments, rows, blocks, dtype=torch.int64):
    faults = no_faults(device) + 100
    segments = Segments(segments.numpy(), 2**40)
    bags = Bags(ids.to(device), offsets.to(device), None, segments, registry.backend(device))
    distinct, inverse, bounds, _ = unique(bags, RowBlocks(rows, np.array(blocks)), dtype, faults)
    assert (distinct.dtype, inverse.dtype, bounds.dtype) == (dtype, torch.int64, torch.int64)
    by_block = [distinct[start:stop].tolist() for start, stop in pairwise(bounds.tolist())]
    return by_block, inverse.tolist(), faults[BAD_IDS].item() - 100


@pytest.mark.parametrize("name", CASES)
def test_unique_matches_the_oracle(backend, name):
    case = CASES[name]()
    (found, faults), rows = oracle.visit(case), list(map(len, case.tables))
    distinct = [sorted({row for table, row, *_ in found if table == t}) for t in range(len(rows))]
    cuts = [[0, count // 3, count] for count in rows]
    blocks = [sum(rows[:t]) + cut for t, edges in enumerate(cuts) for cut in edges[:-1]] + [sum(rows)]
    by_block, inverse, counted = run_unique(backend, case.ids, case.offsets, case.segments, rows, blocks)
    if not is_defined(name, backend):
        return
    assert by_block == [
        [row - start for row in mine if start <= row < stop]
        for mine, edges in zip(distinct, cuts, strict=True)
        for start, stop in pairwise(edges)
    ]
    places, offsets = (
        {position: distinct[table].index(row) for table, row, position, *_ in found},
        case.offsets,
    )
    for _, first, count, *_ in case.segments.tolist():
        for start, stop in pairwise(offsets[first : first + count + 1].tolist()):
            inside = range(start, stop) if 0 <= start <= stop <= len(case.ids) else ()
            assert [inverse[position] for position in inside] == [
                places.get(position, -1) for position in inside
            ]
    assert counted == faults


def test_unique_with_rows_past_32_bits(backend):
    ids, offsets = torch.tensor([2**40 - 1, 5, 2**32 + 5, 5, 2**40, 5]), torch.tensor([0, 5, 6])
    segments, rows = ints([(1, 0, 1, 0, 0, 0), (0, 1, 1, 0, 0, 0)], 6), [2**33, 2**40]
    results = run_unique(backend, ids, offsets, segments, rows, [0, 2**33, sum(rows)])
    assert results == ([[5], [5, 2**32 + 5, 2**40 - 1]], [2, 0, 1, 0, -1, 0], 1)
    blocks = [0, 2**33, 2**33 + 2**32, 2**33 + 2**40 - 9, sum(rows)]
    assert run_unique(backend, ids, offsets, segments, rows, blocks, torch.int32)[0] == [[5], [5], [5], [8]]


@pytest.mark.parametrize(
    ("lengths", "offsets", "sound"),
    [
        ([2, 0, 3], None, True),
        (None, [0, 2, 2, 5], True),
        ([2, 0, 3], [0, 2, 2, 5], True),
        ([0] * 3000 + [1] + [0] * 2500 + [4], None, True),
        ([2, 0, 2], None, False),
        ([0] * 1500 + [6, -1], None, False),
        ([2**63 - 1, 2**63 - 1, 7], None, False),
        ([], None, False),
        (None, [1, 2, 5], False),
        (None, [0, 3, 2, 5], False),
        ([2, 0, 3], [0, 2, 3, 5], False),
    ],
)
@pytest.mark.parametrize("most_summed", [2**16, 2])
def test_check_batch(backend, monkeypatch, most_summed, lengths, offsets, sound):
    monkeypatch.setattr("distembed_kernels.check_batch.gpu._MAX_SUMMED_IN_PLACE", most_summed)
    ids = torch.tensor([3, -2, 2**32 + 1, 2**31 - 1, 2**31], device=backend)
    cuts = [
        None if each is None else torch.tensor(each, device=backend).long() for each in (lengths, offsets)
    ]
    copy, found, faults = check_batch(ids, *cuts, torch.int32, False, registry.backend(backend))
    assert copy.dtype == torch.int32 and copy.tolist() == [3, -2, -1, 2**31 - 1, -1]
    assert not faults[:MALFORMED].any() and faults[MALFORMED:].any() != sound
    assert not sound or found.tolist() == (offsets or np.cumsum([0, *lengths]).tolist())


@pytest.mark.parametrize(("total", "sound"), [(3, True), (5, True), (6, False)])
def test_check_batch_lets_padded_ids_go_on_past_the_bags(backend, total, sound):
    ids, lengths = torch.arange(5, device=backend), torch.tensor([1, total - 1], device=backend)
    assert check_batch(ids, lengths, None, None, True, registry.backend(backend))[2].any() != sound


@pytest.mark.parametrize("malformed", [0, 1])
def test_write_header(backend, malformed):
    faults = torch.tensor([9, 7, *[0] * 600, 3 * malformed], device=backend)
    vectors = [torch.arange(9, device=backend) ** power for power in (1, 2, 3)]
    words = ints([(source, 2, 5) for source in range(6)] * 100, 3).to(backend)
    assert (
        write_header(words, faults, *vectors, registry.backend(backend)).tolist()
        == [2, 7, malformed, 3, 21, 117] * 100
    )


def check_route(device, case, cuts, dtype=torch.int64, trace=True, rows=None, drops=True, defined=True):
    """Feature `f` is the case's segment `f`, cut at the rows `cuts[f]`. Row blocks land in shuffled order."""
    ids, offsets, lines = case.ids.tolist(), case.offsets.tolist(), case.segments.tolist()
    features, pieces = [], []
    for (table, first, count, *_), inner in zip(lines, cuts, strict=True):
        edges = [0, *inner, rows or len(case.tables[table])]
        features.append((first, count, len(pieces), len(edges) - 1))
        pieces += [[start, stop, None, first, count] for start, stop in pairwise(edges)]
    bags = [[]]  # no row block fills the first
    for number in np.random.default_rng(0).permutation(len(pieces)):
        start, stop, _, first, count = pieces[number]
        pieces[number] = (start, stop, len(bags))
        for low, high in zip(offsets[first:][:count], offsets[first + 1 :], strict=False):
            inside = range(low, high) if 0 <= low <= high <= len(ids) else ()
            bags.append([(ids[p] - start, p) for p in inside if start <= ids[p] < stop])

    routing, faults = (
        Routing(ints(features, 4).numpy(), ints(pieces, 3).numpy(), len(bags)),
        no_faults(device),
    )
    local, lengths, out_offsets, positions = route(case.bags(device), routing, dtype, trace, faults, drops)
    if not defined:
        return faults[BAD_IDS].item()
    local, positions = local[: out_offsets[-1]], positions[: out_offsets[-1]]
    assert lengths.dtype == dtype and lengths.tolist() == list(map(len, bags))
    assert (local.dtype, out_offsets.dtype, positions.dtype) == (dtype, torch.int64, torch.int64)
    assert local.tolist() == [row for bag in bags for row, _ in bag]
    assert out_offsets.tolist() == np.cumsum([0, *map(len, bags)]).tolist()
    assert positions.tolist() == [position for bag in bags for _, position in bag if trace]
    assert faults[BAD_IDS] == (0 if rows else oracle.visit(case)[1])


@pytest.mark.parametrize("name", CASES)
def test_route_matches_the_oracle(backend, name):
    case = CASES[name]()
    rows = [len(case.tables[table]) for table in case.segments[:, 0]]
    # Some ranges are empty, and the last kind has enough pieces for Numba to search among them.
    kinds = [[[n // 3, n // 3, n // 2], [], [0, n], [0, n // 4, n // 2, n // 2]] for n in rows]
    cuts = [each[(f + len(name)) % 4] for f, each in enumerate(kinds)]
    dtype = torch.int32 if "int32" in name else torch.int64
    check_route(backend, case, cuts, dtype, "weighted" not in name, defined=is_defined(name, backend))


@pytest.mark.parametrize("name", CASES)
def test_whole_features_are_copied_if_bad_ids_need_only_be_counted(backend, name):
    case = CASES[name]()
    bad, dtype = oracle.visit(case)[1], torch.int32 if "int32" in name else torch.int64
    counted = check_route(backend, case, [[]] * len(case.segments), dtype, drops=False, defined=not bad)
    assert counted == (bad or None) or "offsets" in name


@pytest.mark.parametrize("pieces", [255, 256, 300])
def test_route_to_many_pieces(backend, pieces):
    case = make([(pieces, 1, F32)], lengths=[[200, 201]])
    case.ids[5] = -1
    check_route(backend, case, [range(1, pieces)])


def test_route_narrows_only_the_local_ids(backend):
    case = make([(1, 1, F32)], lengths=[[2, 2]]).but(ids=torch.tensor([2**32 + 2, 2, 2**31 - 1, 2**31]))
    check_route(backend, case, [[2**31 - 1, 2**32 - 2]], torch.int32, rows=2**32 + 3)


BLOCKS = {
    "aligned sums": [(0, 8, 4, 24, 5, 8, -1), (40, 12, 4, 24, 5, 8, -1), (100, 4, 12, 24, 5, 4, 0)],
    "odd and aligned": [(1, 3, 0, 7, 4, 3, 2), (20, 5, 0, 7, 4, 3, 2), (8, 4, 32, 4, 2, 4, -1)],
    "one odd part": [(0, 4, 0, 4, 3, 4, 1), (13, 4, 0, 4, 3, 4, 1)],
    "several programs": [(0, 1028, 8, 1028, 3, 1028, 0), (7, 1, 3200, 1, 700, 1, -1)],
    "a repeated row": [(4, 0, 0, 4, 6, 4, -1)],
    "nothing": [],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_sum_blocks_matches_the_oracle(backend, name):
    source = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    lengths = [2, 0, 1, 7, 3, 5]
    expected, written = np.full(4000, 9.0), set()
    for start, stride, target, target_stride, rows, width, mean_bag in BLOCKS[name]:
        for i in range(rows):
            part = source[start + i * stride :][:width].double().numpy()
            row = expected[target + i * target_stride :][:width]
            row[:] = row * (target in written) + part / (
                max(lengths[mean_bag + i], 1) if mean_bag >= 0 else 1
            )
        written.add(target)
    out = torch.full((4000,), 9.0, device=backend)
    offsets = None if name == "a repeated row" else torch.tensor([0, *lengths], device=backend).cumsum(0)
    sum_blocks(
        source.to(backend), out, Blocks(ints(BLOCKS[name], 7).numpy()), offsets, registry.backend(backend)
    )
    np.testing.assert_allclose(out.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("block", [(1, 4, 0, 4, 2, 4, -1), (0, 4, 0, 5, 2, 4, -1), (0, 4, 0, 4, 2, 4, 0)])
def test_a_block_outside_its_buffers_is_refused(block):
    with pytest.raises(ValueError, match="outside"):
        sum_blocks(torch.zeros(8), torch.zeros(8), Blocks(np.array([block])), None, "numba")
