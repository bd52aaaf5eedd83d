"""Checks, concatenates, reduces, measures and scales the gradients that wait in a `TableSet` for `step()`. A
`mask` has a bit for each table to work on, and must be the same on all ranks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distembed._torch import pytree
from distembed.errors import InputError
from distembed.table.replicas import sum_replicas, summing_groups
from distembed.table.table_set import Gradient, TableSet
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.memory import current_stream, scratch
from distembed_kernels.segments import BAGS, FIRST_BAG, START, STRIDE, TABLE, Bags, Segments, block
from distembed_kernels.tables import TableShapes
from distembed_kernels.update import sort_runs


def move_to_current_stream(tables: TableSet) -> None:
    """Makes the current stream wait for the pending gradients, which autograd does not synchronise."""
    current = current_stream(tables.device)
    for gradient in tables.pending:
        if gradient.stream is None or gradient.stream.stream_id == current.stream_id:
            continue
        with torch.get_device_module(tables.device).stream(gradient.stream):
            values = gradient.values()  # the stream that allocated a collective's buffers must await it
        current.wait_stream(gradient.stream)
        faults = [check.faults for check in gradient.checks]
        for tensor in pytree.tree_leaves((values, gradient.bags, gradient.slots, gradient.runs, faults)):
            if isinstance(tensor, Tensor):
                tensor.record_stream(current)
        gradient.stream = current


def check_batches(masks: Mapping[TableSet, int]) -> None:
    """Waits for these tables' gradients, and raises `InputError` if one comes from an invalid batch.

    Before raising it drops all their gradients, since other collections may have seen that batch too.
    """
    try:
        for tables, mask in masks.items():
            move_to_current_stream(tables)
            if tables.ranks.size > 1 and tables.pending:
                tables.ranks.order_mismatch_flag()
            for gradient in tables.pending:
                for check in gradient.checks if gradient.tables & mask else ():
                    check.read()
    except InputError:
        drop_after_error(masks)
        raise


def drop_after_error(masks: Mapping[TableSet, int]) -> None:
    """Drops these tables' gradients, and other tables' from the same lookups."""
    for tables, mask in masks.items():
        tables.pending = [each for each in tables.pending if not each.tables & mask]


def merge_for_update(tables: TableSet, mask: int, sort: bool = False) -> list[Gradient]:
    """Merges these tables' pending gradients, and returns one for the sharded tables and one for the
    replicated ones, where there are any. Each takes one launch of the update.

    It is a collective, since it first sums over the tables' replicas. With `sort`, a GPU also sorts the ids
    by row now, if the update will be able to reuse that.
    """
    for members in summing_groups(tables, mask) if mask & tables.with_copies else ():
        # A sum that all the copies already hold must enter the next sum once.
        parts = [
            each
            for each in _pending_for(tables, members)
            if not each.reduced or tables.in_first_copy(members)
        ]
        try:
            _replace_pending(tables, members, sum_replicas(tables, _concatenate(tables, parts)))
        except InputError:  # the ranks have diverged
            drop_after_error({tables: tables.all})
            raise
    gradients = [
        _merge_pending(tables, each) for each in (mask & ~tables.replicated, mask & tables.replicated) if each
    ]
    if sort and tables.dynamic is None and not tables.cached:
        for gradient in tables.pending:
            if gradient.tables & mask and gradient.runs is None:
                gradient.runs = sort_runs(gradient.bags, tables.descriptors)
        return merge_for_update(tables, mask)
    return gradients


def _merge_pending(tables: TableSet, mask: int) -> Gradient:
    """Replaces these tables' pending gradients with their concatenation, and returns it."""
    if len(parts := _pending_for(tables, mask)) > 1:
        _replace_pending(tables, mask, joined := _concatenate(tables, parts))
        return joined
    return parts[0]


def _pending_for(tables: TableSet, mask: int) -> list[Gradient]:
    """Returns the pending gradients, each restricted to the tables of `mask`."""
    return [tables.part_of(each, mask) for each in tables.pending if each.tables & mask]


def _replace_pending(tables: TableSet, mask: int, gradient: Gradient) -> None:
    """Puts `gradient` in place of these tables' pending gradients."""
    gradient.dense_has_stepped = [each for each in tables.pending if each.tables & mask][-1].dense_has_stepped
    others = [tables.part_of(each, ~mask) for each in tables.pending if each.tables & ~mask]
    tables.pending = [*others, gradient]


def _concatenate(tables: TableSet, parts: Sequence[Gradient]) -> Gradient:
    """Concatenates several gradients' bags and values into one `Gradient`."""
    if len(parts) == 1:
        return parts[0]
    every, values = [part.bags for part in parts], [part.values().view(-1) for part in parts]
    offsets, spans, layout = [], [], []
    first_id = first_bag = start = mask = 0
    # Each part keeps its closing offset, which leaves an unused bag between two parts.
    for part, bags, grad in zip(parts, every, values, strict=True):
        offsets.append(bags.offsets + first_id)
        layout.append((bags.segments, first_bag, start))
        if part.spans is not None:
            spans.append(part.spans + first_id)
        first_id, first_bag, start = (
            first_id + len(bags.ids),
            first_bag + len(bags.offsets),
            start + len(grad),
        )
        mask |= part.tables
    weights = None
    if any(bags.weights is not None for bags in every):
        weights = torch.cat(
            [values[0].new_ones(len(b.ids)) if b.weights is None else b.weights for b in every]
        )
    segments = every[0].segments.plan(_joined_segments, tuple(layout[1:]), start)
    replica_ids = [part.replica_ids for part in parts if part.replica_ids is not None]
    return Gradient(
        mask,
        Bags(
            torch.cat([bags.ids for bags in every]), torch.cat(offsets), weights, segments, every[0].backend
        ),
        torch.cat(values, out=scratch(start, torch.float32, tables.device)),
        parts[0].stream,
        spans=np.concatenate(spans) if len(spans) == len(parts) else None,
        checks=tuple(dict.fromkeys(check for part in parts for check in part.checks)),
        replica_ids=np.sum(replica_ids, 0) if replica_ids else None,
        reduced=all(part.reduced for part in parts),
    )


def _joined_segments(first: Segments, others: tuple[tuple[Segments, int, int], ...], size: int) -> Segments:
    """Concatenates `first` and `others`, each `(segments, first bag, first value)`, over `size` values."""
    arrays = [first.array]
    for segments, first_bag, start in others:
        arrays.append(segments.array.copy())
        arrays[-1][:, [FIRST_BAG, START]] += first_bag, start
    room = np.concatenate([first.room, *(segments.room for segments, _, _ in others)])
    return Segments(np.concatenate(arrays), size, room=room)


def norms(tables: TableSet, mask: int, order: float) -> list[Tensor]:
    """Returns this rank's partial norms of these tables' gradients. The norm of all ranks' partial norms is
    that of the gradient summed, not averaged, over ranks.

    It is a collective. An id of a dynamic table counts whether or not the step will admit it.
    """
    found = []
    for gradient in merge_for_update(tables, mask & tables.pending_mask(), sort=True):
        is_copy = gradient.reduced and not tables.in_first_copy(gradient.tables)  # all hold the same sum
        if is_copy or not tables.shards:
            continue
        bags = gradient.bags
        shapes: TableShapes = tables.descriptors
        if tables.dynamic is not None:
            bags, shapes = tables.dynamic.renumber_ids(bags, tables.descriptors)
        elif tables.cached:  # the descriptors have the caches' sizes
            shapes = TableShapes([len(shard.rows) for shard in tables.shards], shapes.widths)
        found.append(gradient_norm(shapes, bags, gradient.values(), order, gradient.runs))
    return found


def total_norm(vectors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """Returns the norm of all the vectors' items together, as a scalar."""
    if len(vectors) == 1 and vectors[0].dim() == 0:
        return vectors[0]
    if not (filled := [each.reshape(-1) for each in vectors if each.numel()]):
        return torch.zeros((), device=device)
    return torch.linalg.vector_norm(filled[0] if len(filled) == 1 else torch.cat(filled), order)


def scale(tables: TableSet, mask: int, factor: float | Tensor) -> None:
    """Multiplies these tables' gradients in place."""
    for gradient in tables.pending:
        if not gradient.tables & ~mask:
            gradient.values().mul_(factor)
        elif gradient.tables & mask:
            segments, values = tables.part_of(gradient, mask).bags.segments.array, gradient.values()
            widths = tables.descriptors.widths[segments[:, TABLE]].tolist()
            for (start, stride, bags), width in zip(
                segments[:, [START, STRIDE, BAGS]].tolist(), widths, strict=True
            ):
                block(values, start, stride, bags, width).mul_(factor)
