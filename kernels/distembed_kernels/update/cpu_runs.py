"""Sorts a table's ids by row and sums each row's gradients, for Numba. A *run* is the sorted ids that refer
to one row. A *term* is the address of a bag's gradient with its scale (per-sample weight, mean and gradient
scale). A *sort key* has an id's row in its high bits, and its term's index in the low `shift` bits.

There is one term per bag, or one per id where ids are weighted.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from distembed_kernels.cpu import simd
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.launch import BagAddresses, bag_bounds, in_range, read_int
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE

TERM_BYTES, GRAD, FACTOR = 16, 0, 2  # int64 item 0, float32 item 2
MAX_AHEAD = 64  # keys and runs that may be read past the last, which they repeat
_TERMS_AHEAD = 24  # keys between a gradient row's prefetch and its use
_KEY_LANES = 8
_BLOCK = 1024  # longer runs are summed block by block, or float32 would lose their last terms


class Runs(NamedTuple):
    """One table's sorted ids. `keys`, `starts` and `terms` are addresses."""

    keys: int
    starts: int  # [size + 1] of each run among the keys
    size: int
    shift: int  # bits below a key's row
    terms: int


@simd.helper
def sort_into_runs(
    bags: BagAddresses,
    segments: np.ndarray,
    grad: int,
    scale: float,
    num_rows: int,
    width: int,
    share: tuple[int, int],
    workspace: np.ndarray,
) -> tuple[np.ndarray, int, Runs]:
    """Sorts one table's ids into runs. `share` is `(i, n - 1)` to keep only the `i`th of `n` shares of rows.

    Returns `workspace`, or a larger array in its place; the address of scratch space in it for two float32
    rows; and the runs, which also lie in it.
    """
    room = cpu_sort.count_ids(bags[0], bags[1], segments) + MAX_AHEAD + 1
    max_terms = room if bags[2] else 1
    for s in range(len(segments)):
        max_terms = min(max_terms + segments[s, BAGS], room)
    shift = cpu_sort.bits_below(max_terms)
    if shift + cpu_sort.bits_below(num_rows) > 63:
        raise OverflowError("a table's rows times its ids in one step must stay below 2**63")
    items = width + 2 * room + 2 * max_terms + 8
    if len(workspace) < items:
        workspace = np.empty(items, np.int64)
    scratch: int = (np.int64(workspace.ctypes.data) + 63) & -64  # type: ignore[assignment]
    keys = scratch + 8 * width
    spare, terms = keys + 8 * room, keys + 16 * room
    count, any_bad = _write_keys_and_terms(bags, segments, grad, scale, num_rows, keys, shift, terms)
    if any_bad or share[1]:
        count = _filter_keys(keys, count, shift, share)
    keys, spare = cpu_sort.radix_sort(keys, spare, count, shift)
    return workspace, scratch, _find_runs(keys, count, shift, spare, terms)


@simd.helper
def _write_keys_and_terms(
    bags: BagAddresses,
    segments: np.ndarray,
    grad: int,
    scale: float,
    num_rows: int,
    keys: int,
    shift: int,
    terms: int,
) -> tuple[int, bool]:
    """Writes a sort key for each id to the address `keys`, and the terms to the address `terms`.

    Returns the number of keys, and whether any id is out of range; the key of such an id is -1.
    """
    (ids, offsets, weights), any_bad = bags, False
    count = term = 0
    for s in range(len(segments)):
        first_bag, mean, stride = segments[s, FIRST_BAG], segments[s, MEAN], 4 * segments[s, STRIDE]
        first_grad = grad + 4 * segments[s, START]
        for i in range(segments[s, BAGS]):
            start, stop, _ = bag_bounds(ids, offsets, first_bag + i)
            factor = np.float32(scale / (stop - start) if mean else scale)
            if weights or stop - start == 1:
                while start < stop:
                    weight = simd.read(weights, start, np.float32) if weights else np.float32(1)
                    _write_term(terms, term, first_grad + i * stride, factor * weight)
                    row = read_int(ids, start)
                    simd.write(keys, count, (row << shift) | term if in_range(row, num_rows) else -1)
                    any_bad |= not in_range(row, num_rows)
                    start, count, term = start + 1, count + 1, term + 1
                continue
            _write_term(terms, term, first_grad + i * stride, factor)
            place, count, is_empty = count, count + stop - start, start == stop
            while True:  # short bags of any length take the same branches
                source, target = ids[0] + ids[2] * start, keys + 8 * place
                simd.prefetch(source + 1024)  # masked loads do not wake the hardware's prefetcher
                any_bad |= _write_keys(source, ids[2], stop - start, num_rows, shift, term, target)
                start, place = start + _KEY_LANES, place + _KEY_LANES
                if start >= stop:
                    break
            term += not is_empty
    return count, any_bad


@simd.inline
def _write_term(terms: int, number: int, grad: int, scale: np.float32) -> None:
    """Stores a gradient's address and its scale as term `number` of the array at the address `terms`."""
    simd.write(terms + TERM_BYTES * number, GRAD, grad)
    simd.write(terms + TERM_BYTES * number, FACTOR, scale)


@intrinsic
def _write_keys(
    _: Context, ids: Type, id_bytes: Type, count: Type, rows: Type, shift: Type, term: Type, keys: Type
) -> tuple[Signature, Callable]:
    """Writes to the address `keys` the sort keys of up to 8 of the `count` ids at the address `ids`.

    It always writes 8 keys. An id outside `[0, rows)` gets the key -1; returns whether there was any.
    """

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the LLVM IR that loads up to 8 ids, checks their range and stores their sort keys."""
        source, item, target, word = values[0], values[1], values[6], ir.IntType(64)
        count, rows, shift, term = (simd.splat(builder, each, _KEY_LANES) for each in values[2:6])
        wanted = builder.icmp_signed("<", ir.Constant(count.type, list(range(_KEY_LANES))), count)
        loaded = cgutils.alloca_once(builder, count.type)
        with builder.if_else(builder.icmp_signed("==", item, word(8))) as branches:
            for bits, branch in zip((64, 32), branches, strict=True):
                with branch:
                    kind = ir.VectorType(ir.IntType(bits), _KEY_LANES)
                    rest = builder.inttoptr(source, kind.as_pointer()), ir.IntType(32)(1), wanted, kind(None)
                    found = simd.call(builder, f"llvm.masked.load.v{_KEY_LANES}i{bits}.p0", kind, *rest)
                    builder.store(builder.sext(found, count.type), loaded)
        row = builder.load(loaded)
        bad = builder.icmp_unsigned(">=", row, rows)
        key = builder.or_(builder.or_(builder.shl(row, shift), term), builder.sext(bad, count.type))
        builder.store(key, builder.inttoptr(target, count.type.as_pointer()), align=8)
        flags = builder.bitcast(bad, ir.IntType(_KEY_LANES))
        return builder.icmp_unsigned("!=", flags, flags.type(0))

    return types.boolean(*[types.int64] * 7), emit


@simd.helper
def _filter_keys(keys: int, count: int, shift: int, share: tuple[int, int]) -> int:
    """Drops, in place, the keys of bad ids and of rows outside this thread's `share`. Counts the rest."""
    (part, part_mask), kept = share, 0
    for number in range(count):
        key = simd.read(keys, number, np.int64)
        simd.write(keys, kept, key)
        # Shares are dealt in runs of 16 rows, so that threads never write the same cache line.
        kept += (key >= 0) & ((key >> shift >> 4) & part_mask == part)
    return kept


@simd.helper
def _find_runs(keys: int, count: int, shift: int, starts: int, terms: int) -> Runs:
    """Writes to the address `starts` where each run begins among `count` sorted keys. Returns the runs."""
    runs, previous = 0, -1
    for position in range(count):
        row = simd.read(keys, position, np.int64) >> shift
        simd.write(starts, runs, position)
        runs += row != previous
        previous = row
    last = simd.read(keys, count - 1, np.int64) if count else 0
    for past in range(MAX_AHEAD + 1):
        simd.write(keys, count + past, last)
        simd.write(starts, runs + past, count)
    return Runs(keys, starts, runs, shift, terms)


@simd.inline
def _term_address(runs: Runs, position: int) -> int:
    """Returns the address of the term of the sorted id at `position`."""
    return runs.terms + TERM_BYTES * (simd.read(runs.keys, position, np.int64) & ((1 << runs.shift) - 1))


@simd.inline
def row_of(runs: Runs, run: int) -> int:
    """Returns the table row that run number `run` refers to."""
    return simd.read(runs.keys, simd.read(runs.starts, run, np.int64), np.int64) >> runs.shift


@simd.helper
def mark_changed(runs: Runs, changed: int) -> int:
    """Sets the bit of each run's row in the bitmap at the address `changed`.

    It writes single bytes, so no two threads write the same one.
    """
    for run in range(runs.size):
        row = row_of(runs, run)
        simd.write(changed, row >> 3, np.uint8(simd.read(changed, row >> 3, np.uint8) | 1 << (row & 7)))
    return 0


def make_run_adder(lanes: int) -> Any:
    """Returns a helper that sums one row's gradients over `lanes` to `2 * lanes` columns, in registers."""

    @simd.inline
    def add_block(
        runs: Runs, start: int, stop: int, column: int, columns: int, prefetch: bool
    ) -> tuple[simd.Vector, simd.Vector]:
        """Sums the scaled gradients of the sorted ids from `start` to `stop`, over one tile of columns."""
        low, high = simd.zeros(lanes), simd.zeros(lanes)
        while start < stop:
            if prefetch:
                later = simd.read(_term_address(runs, start + _TERMS_AHEAD), GRAD, np.int64)
                simd.prefetch_tile(later + 4 * column, columns, lanes)
            term = _term_address(runs, start)
            factor, grad = simd.read(term, FACTOR, np.float32), simd.read(term, GRAD, np.int64)
            low = simd.add_scaled(low, factor, grad, column, simd.FLOAT32)
            high = simd.add_scaled(high, factor, grad, column + columns - lanes, simd.FLOAT32)
            start += 1
        return low, high

    @simd.inline
    def add_run(runs: Runs, run: int, column: int, columns: int) -> tuple[simd.Vector, simd.Vector]:
        """Returns one run's summed gradient over `columns` columns from `column`, as two vectors: the first
        and the last `lanes` of those columns.
        """
        start, stop = simd.read(runs.starts, run, np.int64), simd.read(runs.starts, run + 1, np.int64)
        low, high = add_block(runs, start, min(start + _BLOCK, stop), column, columns, True)
        while start + _BLOCK < stop:  # so long a run reads the gradient in order, which needs no prefetch
            start += _BLOCK
            more = add_block(runs, start, min(start + _BLOCK, stop), column, columns, False)
            low, high = low + more[0], high + more[1]
        return low, high

    return add_run


def _make_column_writer(lanes: int) -> Any:
    """Returns a helper that sums a run's gradients and writes them out, `lanes` to `2 * lanes` at a time."""
    add_run = make_run_adder(lanes)

    @simd.inline
    def add_columns(runs: Runs, run: int, out: int, column: int, width: int) -> int:
        """Writes a run's summed gradient to `out`, from `column` on while `lanes` or more columns remain.

        Returns the first column that it did not write.
        """
        while column + lanes <= width:
            columns = min(width - column, 2 * lanes)
            low, high = add_run(runs, run, column, columns)
            simd.store_tile(out + 4 * column, columns, lanes, low, high)
            column += columns
        return column

    return add_columns


_add32, _add8, _add4, _add1 = map(_make_column_writer, (32, 8, 4, 1))


@simd.inline
def sum_run(runs: Runs, run: int, out: int, width: int) -> None:
    """Sums the gradients of one run of equal ids, and writes the `width` floats to the address `out`."""
    column = _add32(runs, run, out, 0, width)
    column = _add8(runs, run, out, column, width)
    column = _add4(runs, run, out, column, width)
    _add1(runs, run, out, column, width)
