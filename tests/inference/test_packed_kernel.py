"""The packed formats and the lookup that reads them."""

import contextlib

import pytest
import torch

from distembed import flags
from distembed_kernels.packed import PADDING, formats, packed_lookup, table_byte_offsets, table_views
from tests.support import offline, sanitizer

SHAPES = [  # every format, and every CPU tile, with widths that end inside a byte and inside a tile
    (formats.FP32, 5),
    (formats.FP16, 16),
    (formats.BF16, 16),
    (formats.FP8, 16),
    (formats.INT8, 16),
    (formats.INT8, 300),
    (formats.INT4, 15),
    (formats.INT4, 32),
    (formats.INT2, 13),
]


def build(shapes, rows=20, first_row=0, limit=20):
    """A buffer whose spare bytes are NaN in every format, its lines, and each table as float64."""
    lines, end = [], 0
    for form, width in shapes:
        codes, scales, end = table_byte_offsets(form, rows, width, end)
        lines.append([form, width, first_row, rows, limit, codes, scales])
    data, values = torch.full((end + PADDING,), 255, dtype=torch.uint8), []
    for line, (form, width) in zip(lines, shapes, strict=True):
        codes, scales = formats.encode(torch.randn(rows, width), form)
        stored, stored_scales = table_views(data, line)
        stored.view(torch.uint8).copy_(formats.pack(codes, form))
        if scales is None:
            values.append(codes.double())
        else:
            stored_scales.copy_(scales)
            values.append(codes * scales[:, :1].double() + scales[:, 1:].double())
    return data, torch.tensor(lines), values


def look_up(device, data, tables, ids, offsets, weights=None, mean=0):
    """Every table reads all the bags."""
    widths, bags = tables[:, 1].tolist(), len(offsets) - 1
    segments = torch.tensor([[t, 0, bags, sum(widths[:t]), sum(widths), mean] for t in range(len(widths))])
    weights = None if weights is None else weights.to(device)
    out, faults = packed_lookup(
        data.to(device), tables, ids.to(device), offsets.to(device), weights, segments, bags * sum(widths)
    )
    return out.cpu().view(bags, sum(widths)), int(faults)


@pytest.mark.parametrize(("dtype", "weighted", "mean"), [(torch.int64, False, 0), (torch.int32, True, 1)])
def test_every_format_pools_its_rows_and_skips_those_held_elsewhere(backend, dtype, weighted, mean):
    torch.manual_seed(0)
    data, tables, values = build(SHAPES, first_row=5, limit=30)
    lengths = torch.tensor([3, 0, 6, 1, 2])
    offsets = torch.cat([torch.zeros(1), lengths.cumsum(0)]).to(dtype)
    ids = torch.tensor([5, 24, 4, 25, 7, 7, 0, 29, 13, 24, 1, 2], dtype=dtype)
    weights = torch.randn(len(ids)) if weighted else None

    out, faults = look_up(backend, data, tables, ids, offsets, weights, mean)

    whole = torch.nn.functional.pad(torch.cat(values, 1), (0, 0, 5, 5))
    rows = whole[ids] * (weights[:, None] if weighted else 1)
    expected = torch.stack([bag.sum(0) / max(len(bag) * mean, 1) for bag in rows.split(lengths.tolist())])
    torch.testing.assert_close(out, expected.float())
    assert faults == 0


def test_every_fp8_value_is_read_exactly(backend):
    data, tables, _ = build([(formats.FP8, 16)], rows=16, limit=16)
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN is never stored
    data[:256] = codes
    out, _ = look_up(backend, data, tables, torch.arange(16), torch.arange(17))
    assert torch.equal(out.flatten(), codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(("limit", "expected"), [(20, 6), (0, 2)])
def test_bad_ids_and_bags_add_nothing_and_are_counted_once(backend, limit, expected):
    data, tables, values = build([(formats.INT8, 300)], limit=limit)
    ids, offsets = torch.tensor([3, -1, 20, 2**32 + 2, -(2**63)]), torch.tensor([0, 5, 9, 5])
    out, faults = look_up(backend, data, tables, ids, offsets)
    torch.testing.assert_close(out, torch.cat([values[0][3:4].float(), torch.zeros(2, 300)]))
    assert faults == expected


def test_long_bags_among_short_ones_on_the_gpu_path():
    data, tables, values = build([(formats.INT4, 128), (formats.FP16, 15)])
    lengths = torch.tensor([2, 300, 0, 257, 3])
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    ids, weights = torch.randint(20, (562,)), torch.rand(562)
    ids[100], gpu = 20, torch.cuda.is_available()
    with flags.override(backend="triton"), contextlib.nullcontext() if gpu else sanitizer.watch([]):
        out, faults = look_up("cuda" if gpu else "cpu", data, tables, ids, offsets, weights, mean=1)
    rows = torch.nn.functional.pad(torch.cat(values, 1), (0, 0, 0, 1))[ids] * weights[:, None]
    expected = torch.stack([bag.sum(0) / max(len(bag), 1) for bag in rows.split(lengths.tolist())])
    torch.testing.assert_close(out, expected.float())
    assert faults == 2


def test_many_bags_on_two_threads_and_a_bag_of_a_million_ids():
    data, tables, values = build([(formats.INT4, 15)])
    lengths = torch.cat([torch.randint(4, (1000,)), torch.tensor([10**6])])
    ids, offsets = torch.randint(20, (int(lengths.sum()),)), torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        out, _ = look_up("cpu", data, tables, ids, offsets, mean=1)
    finally:
        torch.set_num_threads(threads)
    expected = torch.nn.functional.embedding_bag(ids, values[0], offsets[:-1], mode="mean")
    torch.testing.assert_close(out, expected.float(), atol=2e-6, rtol=1e-5)


def test_lines_that_leave_their_buffers_are_refused():
    data, tables, _ = build([(formats.INT8, 16)])
    ids, offsets, segments = torch.tensor([0]), torch.tensor([0, 1]), torch.tensor([[0, 0, 1, 0, 16, 0]])
    with pytest.raises(ValueError, match="outside its buffer"):
        packed_lookup(data[:-1], tables, ids, offsets, None, segments, 16)
    with pytest.raises(ValueError, match="outside its tables, its bags or its buffer"):
        packed_lookup(data, tables, ids, offsets, None, segments, 15)


@pytest.mark.parametrize("form", [formats.INT8, formats.INT4, formats.INT2])
def test_codes_and_scales_equal_fbgemms_byte_for_byte(form):
    import fbgemm_gpu  # noqa: F401

    torch.manual_seed(1)
    rows = torch.randn(3000, 24) * 10 ** torch.linspace(-9, 3, 3000)[:, None]
    rows[::7] += 100
    rows[:2] = torch.tensor([[0.0], [0.3]])
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, formats.BITS[form])
    codes, scales = formats.encode(rows, form)
    assert torch.equal(torch.cat([formats.pack(codes, form), scales.view(torch.uint8)], 1), theirs)


@pytest.mark.parametrize(
    ("forms", "targets"),
    [
        ([formats.INT4], ["sm_80", "sm_90", "sm_100"]),
        ([formats.INT8], ["gfx942"]),
        pytest.param(range(7), ["sm_80", "sm_90", "sm_100"], marks=pytest.mark.slow),
        pytest.param(range(7), ["gfx942"], marks=pytest.mark.slow),
    ],
)
def test_gpu_builds_have_wide_row_loads_and_no_spills(forms, targets):
    data, tables, _ = build([(form, 128) for form in forms])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with flags.override(backend="triton"), offline.record() as launches:
        look_up(device, data, tables, torch.tensor([1]), torch.tensor([0, 1]), torch.ones(1))
    for launch in launches:  # 128 threads, as the launcher counts them on that target
        launch.options["num_warps"] = 128 // offline.TARGETS[targets[0]].warp_size
    for built in offline.build(launches, targets):
        assert built.spilled == 0, built
        assert built.load_bits("tl.load(rows") == {128}, built
