"""`shared_lookup` in Triton, and the device functions with which `shared_linear` reads the quantised matrix.
Row `r` is *lane* `r % 16` of *panel* `r // 16`. A *step* is 16 columns, packed into 16-bit *words*.
"""

import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import panels
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.panels import Layout

LANES, STEP = tl.constexpr(panels.LANES), tl.constexpr(panels.STEP)
_IDS, _COLUMNS = 4, 128


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_lookup` in Triton: dequantises the rows `ids` into `out` [ids, width]."""
    grid = cdiv(len(ids), _IDS), cdiv(layout.width, _COLUMNS)
    matrix = (*layout.sections(packed), layout.width, layout.bits, layout.group_size)
    launch(read_rows, grid, ids.device, ids, out, len(ids), *matrix, _IDS, _COLUMNS)


@triton.jit
def load_codes(
    words: tl.tensor,
    panel: tl.tensor,
    lane: tl.tensor,
    step: tl.tensor,
    column: tl.tensor,  # within the step
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Returns, as int32, the unsigned code of a row (`panel`, `lane`) and a column (`step`, `column`).

    The indices broadcast, and must be in range.
    """
    first = words + panel.to(tl.int64) * (WIDTH // STEP * BITS * LANES) + (step * (BITS * LANES) + lane)
    start = column * BITS
    pair = tl.load(first + start // 16 * LANES).to(tl.int32)
    if 16 % BITS != 0:  # a code may straddle two words; where it does not, this reads its word again
        pair = (pair & 0xFFFF) | (tl.load(first + (start + BITS - 1) // 16 * LANES).to(tl.int32) << 16)
    return (pair >> (start % 16)) & ((1 << BITS) - 1)


@triton.jit
def load_group(
    scales: tl.tensor,
    zeros: tl.tensor | None,
    panel: tl.tensor,
    lane: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scale and int32 zero point of a row (`panel`, `lane`) for one `group` of its columns."""
    slot = panel.to(tl.int64) * (GROUPS * LANES) + (group * LANES + lane)
    zero = 1 << (BITS - 1) if zeros is None else tl.load(zeros + slot).to(tl.int32)
    return tl.load(scales + slot), zero


@kernel
def read_rows(
    ids: tl.tensor,  # [count]
    out: tl.tensor,  # [count, WIDTH]
    count: tl.int64,
    scales: tl.tensor,  # this and the next two are from `Layout.sections`
    words: tl.tensor,
    zeros: tl.tensor | None,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `shared_lookup`: each program dequantises `COLUMNS` columns of `IDS` rows."""
    position = tl.program_id(0).to(tl.int64) * IDS + tl.arange(0, IDS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.load(ids + position, position < count, 0)
    panel, lane, safe = row // LANES, row % LANES, tl.minimum(column, WIDTH - 1)
    codes = load_codes(words, panel, lane, safe // STEP, safe % STEP, WIDTH, BITS)
    scale, zero = load_group(scales, zeros, panel, lane, safe // GROUP, WIDTH // GROUP, BITS)
    values = scale * (codes - zero).to(tl.float32)
    tl.store(out + position * WIDTH + column, values, (position < count) & (column < WIDTH))
