"""`shared_linear` in Triton: one kernel streams the matrix past a single token, and one multiplies many.

Indices past the matrix are clamped and their results dropped, which keeps the loads wide and unmasked.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.panels import Layout
from distembed_kernels.shared_lookup.gpu import LANES, STEP, load_codes, load_group

_FEW = 4  # up to here, a tile of tokens would be mostly padding
_PANELS, _STEPS = 4, 16


def linear(packed: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_linear` in Triton: writes `x` times the matrix's transpose to `out`."""
    tokens, blocks = len(x), cdiv(layout.panels, _PANELS)
    shared = (
        x,
        out,
        tokens,
        layout.rows,
        *layout.sections(packed),
        layout.width,
        layout.bits,
        layout.group_size,
    )
    if tokens <= _FEW:
        launch(multiply_few, (blocks * tokens,), x.device, *shared, _PANELS, _STEPS)
        return
    if x.element_size() == 2 and torch.version.hip is None:
        # TF32 holds 16-bit inputs and centred codes exactly, so tensor cores cost no accuracy.
        tile, columns, precision = 16 if tokens <= 32 else 64, math.gcd(layout.group_size, 32), "tf32"
    else:
        tile, columns, precision = 32, STEP.value, "ieee"  # larger tiles spill registers
    grid = (blocks * cdiv(tokens, tile),)
    launch(multiply_many, grid, x.device, *shared, _PANELS, tile, columns, precision)


@kernel
def multiply_few(
    x: tl.tensor,  # [tokens, WIDTH]
    out: tl.tensor,  # [tokens, rows]
    tokens: tl.int32,
    rows: tl.int32,
    scales: tl.tensor,  # this and the next two are from `Layout.sections`
    words: tl.tensor,
    zeros: tl.tensor | None,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PANELS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """The kernel of `shared_linear` for a few tokens: a program multiplies one token by a block of rows."""
    # Neighbouring programs take the same rows for different tokens, and so find them in L2.
    token = (tl.program_id(0) % tokens).to(tl.int64)
    row = tl.program_id(0) // tokens * (PANELS * LANES) + tl.arange(0, PANELS * LANES)
    panel, lane = tl.minimum(row // LANES, (rows - 1) // LANES)[None, :], (row % LANES)[None, :]
    total = tl.zeros((STEPS, PANELS * LANES), tl.float32)
    for first in range(0, WIDTH // STEP, STEPS):
        wanted = first + tl.arange(0, STEPS)
        step = tl.minimum(wanted, WIDTH // STEP - 1)[:, None]
        scale, zero = load_group(scales, zeros, panel, lane, step // (GROUP // STEP), WIDTH // GROUP, BITS)
        part = tl.zeros_like(total)
        for column in tl.static_range(STEP):  # the compiler loads each word once
            inputs = tl.load(x + token * WIDTH + wanted * STEP + column, wanted < WIDTH // STEP, 0.0)
            codes = load_codes(words, panel, lane, step, column, WIDTH, BITS)
            part += inputs.to(tl.float32)[:, None] * _as_float(codes, zero)
        total += scale * part
    tl.store(out + token * rows + row, tl.sum(total, 0), row < rows)


@kernel
def multiply_many(
    x: tl.tensor,  # [tokens, WIDTH]
    out: tl.tensor,  # [tokens, rows]
    tokens: tl.int32,
    rows: tl.int32,
    scales: tl.tensor,  # this and the next two are from `Layout.sections`
    words: tl.tensor,
    zeros: tl.tensor | None,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PANELS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,  # divides GROUP, so a tile has one scale per row
    PRECISION: tl.constexpr,
) -> None:
    """The kernel of `shared_linear` for many tokens: a program computes an output tile with `tl.dot`."""
    tiles = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    row = tl.program_id(0) // tiles * (PANELS * LANES) + tl.arange(0, PANELS * LANES)[None, :]
    panel, lane = tl.minimum(row // LANES, (rows - 1) // LANES), row % LANES
    total = tl.zeros((TOKENS, PANELS * LANES), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inputs = tl.load(x + token * WIDTH + column[None, :], token < tokens, 0.0).to(tl.float32)
        codes = load_codes(words, panel, lane, column[:, None] // STEP, column[:, None] % STEP, WIDTH, BITS)
        scale, zero = load_group(scales, zeros, panel, lane, first // GROUP, WIDTH // GROUP, BITS)
        total += scale * tl.dot(inputs, _as_float(codes, zero), input_precision=PRECISION)
    tl.store(out + token * rows + row, total, (token < tokens) & (row < rows))


@triton.jit
def _as_float(codes: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Returns `codes − zero` as float32, via the mantissa of 2^23: GPUs add much faster than they convert."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zero.to(tl.float32) + 8388608.0)
