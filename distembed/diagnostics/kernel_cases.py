"""A few test calls of every kernel op, chosen to reach each of its code paths. A *call* is a function and its
arguments. The function is named after its op, prepares what the op needs, and returns the results that every
backend must agree on. *Faults* are counters of bad ids and malformed lengths.

Tensor arguments are to be copied to the device. NumPy arrays stay on the host; the ops of exported programs
take them as CPU tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.inference.shared_modules import pack
from distembed_kernels import packed, panels
from distembed_kernels.blocks import Blocks, sum_blocks
from distembed_kernels.buckets import BUCKET_ROWS, buckets_of, tags_of
from distembed_kernels.check_batch import check_batch, count_bad_ids
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.header import write_header
from distembed_kernels.id_address import BucketCuts, addresses, first_positions
from distembed_kernels.id_index import LFU, LRU, Index, Indexes, admit, find
from distembed_kernels.initial import initialise
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import Constants
from distembed_kernels.new_rows import (
    NO_INITIAL,
    InitialValues,
    add_initial,
    describe_initial,
    dot_initial,
    reset_rows,
)
from distembed_kernels.packed import formats
from distembed_kernels.registry import backend
from distembed_kernels.remap import hashing, remap_array, remap_hash
from distembed_kernels.route import Routing, route
from distembed_kernels.segments import BAD_IDS, DTYPES, MALFORMED, Bags, Segments
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup
from distembed_kernels.sum_by_row import sum_by_row
from distembed_kernels.tables import Table, Tables, TableShapes
from distembed_kernels.unique import RowBlocks, unique
from distembed_kernels.update import NewStep, RowSums, StepState, rules, update
from distembed_kernels.weight_grad import weight_grad

Call = tuple[str, Callable[..., Any], tuple[Any, ...]]  # an op's name, a function that runs it, and arguments

_HYPER = rules.Hyper(
    lr=0.1,
    weight_decay=0.01,
    decoupled_decay=0.01,
    eps=1e-3,
    beta1=0.9,
    grad_weight1=0.1,
    beta2=0.9,
    eta=0.1,
    l1=0.1,
    l2=0.1,
)
_ROWS = 500


class _Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    segments: np.ndarray
    size: int

    def bags(self) -> Bags:
        """Returns this batch as the `Bags` that the ops take."""
        return Bags(*self[:3], Segments(self.segments, self.size), backend(self.ids.device))

    def new_fault_counters(self) -> Tensor:
        """Returns zeroed int64 counters, in which an op records faults such as out-of-range ids."""
        return self.ids.new_zeros(MALFORMED + 1, dtype=torch.int64)


def calls(batch_size: int) -> Iterator[Call]:
    """Yields each test call as an op's name, a function and random arguments from torch's generator."""
    for function, arguments in (
        *_training_calls(batch_size),
        *_sequence_calls(batch_size),
        *_routing_calls(batch_size),
        *_dynamic_table_calls(batch_size),
    ):
        yield function.__name__.lstrip("_"), function, arguments
    for op, arguments in *_inference_calls(batch_size), *_initialise_calls(batch_size):
        yield op.name().split("::")[1], _with_host_tensors(op), arguments


def _with_host_tensors(op: Any) -> Callable[..., Any]:
    """Wraps `op` so that NumPy arguments are passed to it as CPU tensors."""
    return lambda *given: op(
        *(torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in given)
    )


def _random_batch(
    widths: Sequence[int], batch_size: int, dtype: torch.dtype = torch.int64, weighted: bool = True
) -> _Batch:
    """Returns a random batch with one feature per table, a long bag, a hot id and some ids out of range."""
    lengths = torch.randint(0, 6, (len(widths) * batch_size,))
    lengths[0] = 300 + batch_size
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    ids = torch.randint(-1, _ROWS + 1, (int(offsets[-1]),)) % (min(batch_size * 4, _ROWS) + 1)
    ids[::3], ids[1::50], ids[2::50] = 7, -1, _ROWS
    edges = np.cumsum([0, *widths])
    segments = np.array(
        [(t, t * batch_size, batch_size, edges[t], edges[-1], t % 2) for t in range(len(widths))]
    )
    weights = torch.randn(len(ids)) if weighted else None
    return _Batch(ids.to(dtype), offsets.to(dtype), weights, segments, batch_size * int(edges[-1]))


def _tables_with_state(weights: list[Tensor], rule: int) -> list[Table]:
    """Wraps each weight in a `Table`, with the random optimizer state that the update `rule` needs."""
    needs = rules.NEEDS[rule]
    return [
        Table(
            weight,
            torch.randn(weight.shape) if needs.first else None,
            torch.rand(weight.shape[: 1 + needs.second]) + 0.5 if needs.second or needs.row_second else None,
            noise_key=number,
        )
        for number, weight in enumerate(weights)
    ]


def _lookup(tables: list[Table], batch: _Batch, dtype: torch.dtype = torch.float32) -> Any:
    """Runs the `lookup` op, and returns its output and the number of out-of-range ids."""
    out, faults = batch.ids.new_empty(batch.size, dtype=dtype), batch.new_fault_counters()
    return lookup(Tables(tables, out.device), batch.bags(), out, faults), faults[BAD_IDS]


def _weight_grad(tables: list[Table], batch: _Batch, grad: Tensor) -> Any:
    """Runs the `weight_grad` op, and returns the gradient of the per-sample weights."""
    return weight_grad(Tables(tables, grad.device), batch.bags(), grad)


def _update(
    tables: list[Table], batch: _Batch, grad: Tensor, rule: int, sums: Tensor | None = None, measure: int = 0
) -> Any:
    """Runs the `update` op on `tables` in place, and returns the step counts and hyper-parameters.

    `sums` and `measure` are the op's per-row sums of squares and its pass, for tables cut by columns.
    """
    state, nothing = StepState(1, len(tables), grad.device), Constants(np.zeros(len(tables), np.int64))
    state.settings.copy_(torch.tensor([_HYPER], dtype=torch.float64))
    state.counts[:, rules.STEPS].fill_(2)
    steps = rule != rules.ACCUMULATE
    step = state if steps else None, NewStep(nothing, batch.new_fault_counters()) if steps else None
    row_sums = None if sums is None else RowSums(sums, nothing)
    update(Tables(tables, grad.device), batch.bags(), grad, rule, *step, None, row_sums, measure)
    return state.counts, state.hyper


def _gradient_norm(batch: _Batch, grad: Tensor, width: int) -> Any:
    """Returns the L2 norm of one table's gradient, computed by the `gradient_norm` op."""
    return torch.linalg.vector_norm(gradient_norm(TableShapes([_ROWS], [width]), batch.bags(), grad, 2.0))


def _sum_by_row(batch: _Batch, grads: list[Tensor]) -> Any:
    """Deduplicates the ids and runs the `sum_by_row` op. Returns [distinct ids, width] gradient sums."""
    bags = batch.bags()._replace(segments=Segments(batch.segments, batch.size, single_ids=True))
    found = unique(bags, RowBlocks([_ROWS], np.array([0, _ROWS])), torch.int64, batch.new_fault_counters())
    out = batch.ids.new_empty(int(found.bounds[-1]), grads[0].shape[1], dtype=torch.float32)
    sum_by_row(
        TableShapes([len(out)], [out.shape[1]]), bags._replace(ids=found.inverse), grads, out, found.runs
    )
    return out


def _sequence_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields test calls of the unpooled lookup and its backward, for two features in every dtype."""
    ids, width = _random_batch([1], batch_size).ids, 40
    first, rest = len(ids) // 4, len(ids) - len(ids) // 4
    segments = np.array([(0, 0, first, 0, width, 0), (0, first, rest, first * width, width, 0)])
    bags = _Batch(ids, torch.arange(len(ids) + 1), None, segments, len(ids) * width)
    for dtype in DTYPES:
        yield _lookup, ([Table(torch.randn(_ROWS, width).bfloat16())], bags, dtype)
        yield _sum_by_row, (bags, [torch.randn(count, width).to(dtype) for count in (first, rest)])


def _training_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields test calls of `lookup`, `weight_grad`, `gradient_norm`, and `update` under each rule."""
    float32, float16, bfloat16 = DTYPES
    for shapes, dtype, count in (
        ([(128, float32), (16, float32), (64, bfloat16), (128, float16)], torch.int64, batch_size),
        ([(1, float32), (10, float32), (2100, float32)], torch.int32, max(batch_size // 16, 1)),
    ):
        weights = [torch.randn(_ROWS, width).to(kind) for width, kind in shapes]
        tables = _tables_with_state(weights, rules.ROWWISE_ADAGRAD)
        bags = _random_batch([width for width, _ in shapes], count, dtype, weighted=dtype == torch.int64)
        steps = torch.arange(len(bags.offsets), dtype=dtype)
        yield _lookup, (tables, bags)
        yield _lookup, (tables, bags._replace(ids=bags.ids[: len(steps) - 1], offsets=steps, weights=None))
        yield _weight_grad, (tables, bags, torch.randn(bags.size))
        yield _update, (tables, bags, torch.randn(bags.size), rules.ROWWISE_ADAGRAD)
    weights, bags = [torch.randn(_ROWS, 32)], _random_batch([32], batch_size)
    grad, lamb = torch.randn(bags.size), rules.ROWWISE_LAMB
    for rule in rules.KERNEL_RULES:
        yield _update, (_tables_with_state(weights, rule), bags, grad, rule)
    for measure in (1, 2, 0):  # of rows cut by columns
        yield (
            _update,
            (_tables_with_state(weights, lamb), bags, grad, lamb, torch.rand(_ROWS, 3) + 2000, measure),
        )
    yield _gradient_norm, (bags, grad, 32)


def _initialise_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields a test call of the `initialise` op for each dtype."""
    for dtype in DTYPES:
        yield initialise, (torch.empty(batch_size, 36, dtype=dtype), -(2**40), 2**33, None, 3, -0.1, 0.2)


def _check_batch(ids: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> Any:
    """Runs the `check_batch` op, and returns its ids, its offsets and the faults that it found."""
    ids, offsets, faults = check_batch(ids, lengths, offsets, torch.int32, False, backend(ids.device))
    return ids, offsets, faults[:MALFORMED], faults[MALFORMED:].any()


def _count_bad_ids(batch: _Batch) -> Any:
    """Runs the `count_bad_ids` op on two tables, and returns the fault counters."""
    count_bad_ids(TableShapes([_ROWS] * 2, [1, 1]), batch.bags(), faults := batch.new_fault_counters())
    return faults


def _unique(batch: _Batch) -> Any:
    """Runs the `unique` op, and returns the distinct ids, their inverse, block bounds and the faults."""
    blocks = RowBlocks([_ROWS] * 2, np.array([0, 9, _ROWS, 2 * _ROWS]))
    found = unique(batch.bags(), blocks, torch.int32, faults := batch.new_fault_counters())
    return found.ids[: found.bounds[-1]], found.inverse, found.bounds, faults


def _route(batch: _Batch, features: np.ndarray, blocks: np.ndarray, drop_bad_ids: bool) -> Any:
    """Runs the `route` op, and returns the routed ids, lengths, offsets, source positions and faults."""
    routing = Routing(features, blocks, 3 * int(features[0, 1]) + 1)
    ids, lengths, offsets, positions = route(
        batch.bags(), routing, torch.int32, True, faults := batch.new_fault_counters(), drop_bad_ids
    )
    return ids[: offsets[-1]], lengths, offsets, positions[: offsets[-1]], faults


def _write_header(words: Tensor, faults: Tensor, offsets: Tensor) -> Any:
    """Runs the `write_header` op, which builds the message that tells other ranks a batch's sizes and faults.
    It passes 1, 2 and 3 times `offsets` as the op's three offset tensors, and returns the header.
    """
    return write_header(words, faults, offsets, 2 * offsets, 3 * offsets, backend(words.device))


def _sum_blocks(source: Tensor, target: Tensor, blocks: np.ndarray, offsets: Tensor) -> None:
    """Runs the `sum_blocks` op, which writes the sums of rectangles of `source` into `target`."""
    sum_blocks(source, target, Blocks(blocks), offsets, backend(source.device))


def _routing_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields test calls of the ops that validate a batch, send its ids to owners and merge the results."""
    bags = _random_batch([1, 1], batch_size, weighted=False)
    ids, offsets, lengths = bags.ids, bags.offsets, bags.offsets.diff()
    many = torch.cat(
        [lengths, lengths.new_zeros(batch_size * 32)]
    )  # a GPU sums so many in a launch of their own
    for cuts in (lengths, None), (many, None), (None, offsets), (lengths.flip(0).int(), offsets):
        yield _check_batch, (ids << 40 * (ids == 7), *cuts)
    yield _count_bad_ids, (bags,)
    yield _unique, (bags,)
    blocks = np.array([(0, 9, 2 * batch_size + 1), (9, _ROWS, 0), (0, _ROWS, batch_size)])
    yield _route, (bags, np.array([(0, batch_size, 0, 2), (batch_size, batch_size, 2, 1)]), blocks, True)
    whole = (
        np.array([(0, batch_size, 0, 1), (batch_size, batch_size, 1, 1)]),
        np.array([(0, _ROWS, 2 * batch_size), (0, _ROWS, 0)]),
    )
    yield _route, (bags._replace(ids=ids % _ROWS), *whole, False)
    yield (
        _write_header,
        (
            torch.tensor([(source, 1, batch_size) for source in range(6)]),
            bags.new_fault_counters() + 3,
            offsets,
        ),
    )
    blocks = np.array(
        [
            (0, 8, 0, 12, batch_size, 8, 0),
            (8 * batch_size, 8, 0, 12, batch_size, 8, 0),
            (1, 3, 8, 12, batch_size, 3, -1),
        ]
    )
    yield _sum_blocks, (torch.randn(16 * batch_size), torch.zeros(12 * batch_size), blocks, offsets)


def _first_positions(ids: Tensor) -> Any:
    """Runs the `first_positions` op, which gives each id the position of its first occurrence."""
    return first_positions(ids, backend(ids.device))


def _addresses(batch: _Batch) -> Any:
    """Runs the `addresses` op, which replaces a dynamic table's raw ids by numbers that name their row shard.
    The batch reads one fixed table and one dynamic table.
    """
    return addresses(batch.bags(), BucketCuts(np.array([(0, 0, 1), (2, 1, 2)]), np.array([0, 0, 1])), True)


def _find(index: Index, batch: _Batch) -> Any:
    """Runs the `find` op, which looks up the row of each id of a dynamic table in `index`."""
    return find(Indexes([None, index], batch.ids.device), batch.bags())


def _admit(index: Index, batch: _Batch) -> Any:
    """Runs `find` and then `admit`, which gives rows of a dynamic table to ids that have none. Returns each
    id's row, the newly assigned rows in ascending order, and the op's counters.
    """
    indexes = Indexes([None, index], batch.ids.device)
    rows, fresh, counts = admit(indexes, batch.bags(), find(indexes, batch.bags())[0], True)
    return rows, rows[fresh != 0].sort().values, counts  # any one occurrence of a new id may be marked


def _test_initial_values(device: torch.device) -> InitialValues:
    """Returns the initialisers of the two test tables: none for the first, uniform for the second."""
    return InitialValues([NO_INITIAL, describe_initial(-5, range(3, 43), torch.bfloat16, -0.1, 0.2)], device)


def _add_initial(batch: _Batch, rows: Tensor, out: Tensor) -> None:
    """Runs the `add_initial` op, which adds to `out` the initial vectors of ids that have no row."""
    add_initial(_test_initial_values(out.device), batch.bags(), rows, out)


def _dot_initial(batch: _Batch, rows: Tensor, grad: Tensor, products: Tensor) -> None:
    """Runs the `dot_initial` op, which gives the per-sample weight gradients of ids that have no row."""
    dot_initial(_test_initial_values(grad.device), batch.bags(), rows, grad, products)


def _reset_rows(tables: list[Table], batch: _Batch, rows: Tensor, fresh: Tensor) -> None:
    """Runs the `reset_rows` op, which initialises the weights and state of newly assigned rows."""
    reset_rows(Tables(tables, rows.device), _test_initial_values(rows.device), batch.bags(), rows, fresh)


def _dynamic_table_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields test calls of the ops of dynamic tables, on an index with held, expired and empty rows."""
    bags, capacity, step = _random_batch([8, 40], batch_size), 200, 9
    bags, count = bags._replace(ids=bags.ids * (2**54 + 1)), len(bags.ids)
    yield _first_positions, (bags.ids,)
    yield _addresses, (bags,)

    known = torch.arange(1, _ROWS) * (2**54 + 1)
    held = torch.cat([known[buckets_of(known, capacity) == bucket][: capacity // 2] for bucket in range(2)])
    scores = (torch.randint(1, step, (capacity,)) << 32) + torch.randint(1, 4, (capacity,))
    entries = torch.stack([held, scores], 1) * (torch.arange(capacity) % 67 > 0)[:, None]
    tags = torch.cat([tags_of(held) * (entries[:, 1] > 0), torch.zeros(BUCKET_ROWS, dtype=torch.int16)])
    waiting = torch.stack([held.flip(0) + 1, scores], 1)
    for rule in (0, 1, LRU), (7, 2, LFU):  # the ttl, admit_after and evict
        for function in _find, _admit:
            yield function, (Index(entries, tags, waiting, capacity, 0, step - 1, *rule), bags)

    rows = torch.randperm(count)
    fresh, absent = (rows % 3 == 0).to(torch.int8), rows.where(rows % 4 > 0, -1)
    yield _add_initial, (bags, absent, torch.randn(bags.size))
    yield _dot_initial, (bags, absent, torch.randn(bags.size), torch.zeros(count))
    weights = [torch.ones(count, 8), torch.ones(count, 40, dtype=torch.bfloat16)]
    yield _reset_rows, (_tables_with_state(weights, rules.ROWWISE_ADAM), bags, rows, fresh)


def _inference_calls(batch_size: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields test calls of the inference ops: quantized lookups, id remapping and shared embeddings."""
    for form in range(len(formats.BITS)):
        *starts, end = packed.table_byte_offsets(form, _ROWS, 64, 0)
        line, data = (
            [form, 64, 0, _ROWS, _ROWS, *starts],
            torch.zeros(end + packed.PADDING, dtype=torch.uint8),
        )
        codes, scales = formats.encode(torch.randn(_ROWS, 64), form)
        stored, stored_scales = packed.table_views(data, line)
        stored.view(torch.uint8).copy_(formats.pack(codes, form))
        if stored_scales is not None and scales is not None:
            stored_scales.copy_(scales)
        yield packed.packed_lookup, (data, np.array([line]), *_random_batch([64], batch_size))

    ids, offsets, *_ = _random_batch([1], batch_size)
    rows = torch.randperm(_ROWS, dtype=torch.int32)
    yield (
        remap_array,
        (ids, offsets, rows.where(rows % 2 == 0, -1), np.array([(0, batch_size, 0, _ROWS, _ROWS)])),
    )
    table = torch.full((_ROWS, 2), -1)
    hashing.insert(table, torch.arange(0, _ROWS, 2), rows[::2])
    yield remap_hash, (ids, offsets, table, np.array([(0, batch_size, 0, _ROWS, _ROWS)]))

    for bits, symmetric in (4, False), (3, True):
        layout = panels.Layout(40 + batch_size, 64, bits, 32, symmetric)
        matrix = pack(torch.randn(layout.rows, layout.width), layout)
        yield shared_lookup, (matrix, torch.randint(layout.rows, (batch_size,)), *layout)
        for tokens in (1, 40):
            yield shared_linear, (matrix, torch.randn(tokens, layout.width), *layout)
