"""Turns a user's batch into `Bags` for the kernels, and their output into the user's result. A *segment* is
the run of bags of one feature. *Faults* are a small device tensor in which kernels count bad ids and flag
malformed lengths. A *variable batch* holds each distinct bag once, and inverse indices give each sample's
bag.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from distembed._torch import assert_without_waiting
from distembed.errors import InputError
from distembed.lookup.inputs import (
    Inputs,
    bags_per_key,
    check_shapes,
    feature_key_positions,
    raise_input_error,
)
from distembed.lookup.spec import Spec
from distembed.table.bags import offsets_of, one_id_bags, one_id_offsets
from distembed_kernels import registry
from distembed_kernels.check_batch import check_batch
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import Constants, Download, allocate, is_capturing, scratch, upload
from distembed_kernels.segments import (
    BAD_IDS,
    BAGS,
    INDEX_DTYPES,
    MALFORMED,
    Bags,
    Segments,
    int_array,
    prefix_sum,
)
from distembed_kernels.tables import Matrices, Table, Tables
from distembed_kernels.update import rules, update

_MAX_WHOLE_COPIES = 4  # an accelerator copies a whole batch, since copying a part would make the host wait
_MAX_SHAPES = 256


class Sequences(NamedTuple):
    """The lengths and ids that a sequence lookup returns beside its rows, feature after feature."""

    lengths: Tensor
    ids: Tensor
    counts: Tensor  # [2, features] bags and ids, on the CPU


@dataclass(frozen=True, eq=False)
class BatchShape:
    """The layout of all batches with the same keys and batch sizes. Its segments cache launch plans."""

    segments: Segments  # a segment per feature
    output_shape: tuple[int, ...]  # [samples, columns] if the features lie side by side, and else flat
    key_positions: np.ndarray  # [features] the position of each feature's key in the batch
    edges: np.ndarray  # [2, features] each feature's first bag, and the bag after its last
    covers_batch: bool  # every bag is read
    # Segments share no bags, so the bags of a key that several tables read are appended to the batch again.
    whole_copies: int  # either the whole batch this many times, each after a bag for any padding
    copied_keys: np.ndarray  # or these [copies, 2] ranges of bags

    @cached_property
    def edges_on_device(self) -> Constants:
        return Constants(self.edges)


@dataclass(slots=True)
class Batch:
    """A user's batch in the form that the kernels read. Its shapes are checked, but not yet its contents."""

    spec: Spec
    inputs: Inputs
    shape: BatchShape
    bags: Bags  # a segment per feature; after `unpool`, a bag per id
    faults: Tensor  # see `check_batch`; on the device, and not yet read
    faults_taken: bool = False
    spans: np.ndarray | None = None  # see `id_spans`; given where the host knows them
    copied: Sequence[slice] = ()  # the slices of the user's ids that are repeated at the end of `bags.ids`
    inverse: Tensor | None = None  # [features, samples] each sample's bag, in a variable batch
    expansion: Bags | None = None  # for a variable batch: the lookup that `expand_to_samples` runs
    sequences: Sequences | None = None

    def tensors(self) -> object:
        """Returns a pytree of the batch's device tensors."""
        return self.inputs, self.bags, self.faults, self.inverse, self.expansion, self.sequences

    def new_output(self, force_float32: bool = False) -> Tensor:
        """Allocates an uninitialised buffer for the pooled rows of `bags`.

        It has the collection's `output_dtype`, but is float32 with `force_float32` or for a variable batch.
        """
        dtype = torch.float32 if force_float32 or self.expansion is not None else self.spec.output_dtype
        shape = self.shape.output_shape if self.spec.pooled else self.bags.segments.size
        return allocate(shape, dtype, self.faults.device)

    def take_faults(self) -> Tensor:
        """Returns the `faults` tensor for a lookup kernel to count bad ids in.

        A prefetched batch may be looked up more than once, so every later call resets that count.
        """
        if self.faults_taken:
            self.faults = torch.cat([self.faults.new_zeros(MALFORMED), self.faults[MALFORMED:]])
        self.faults_taken = True
        return self.faults

    def store_bad_id_count(self, count: Tensor) -> Tensor:
        """Stores in `faults` a `count` `[1]` of bad ids that was made elsewhere. Returns `faults`."""
        if not count.is_cpu or count.item():
            self.faults[BAD_IDS:MALFORMED].copy_(count)
        return self.faults

    def raise_input_error(self, skip_bad_ids: bool = False) -> NoReturn:
        """Finds what is wrong with the batch, and raises `InputError` for it."""
        raise_input_error(self.spec, self.inputs, skip_bad_ids)

    def check_faults(self, faults: Tensor | Download, skip_bad_ids: bool = False) -> int:
        """Reads `faults` on the host, and returns how many ids were skipped.

        It raises `InputError` for a bad batch. Under CUDA graph capture it asserts on the device instead, and
        returns 0.
        """
        if isinstance(faults, Tensor) and faults.is_cpu:
            counts = faults.tolist()
        elif isinstance(faults, Download) or not is_capturing(faults.device):
            counts = (faults if isinstance(faults, Download) else Download(faults)).wait().tolist()
        else:
            assert_no_faults_on_device(faults[MALFORMED if skip_bad_ids else BAD_IDS :])
            return 0
        if any(counts[MALFORMED if skip_bad_ids else BAD_IDS :]):
            self.raise_input_error(skip_bad_ids)
        return counts[BAD_IDS]

    def read_offsets(self, bag_indices: np.ndarray, skip_bad_ids: bool = False) -> np.ndarray:
        """Returns `offsets[bag_indices]` on the host. It waits for the device.

        It raises `InputError` if the lengths are malformed, and `RuntimeError` under CUDA graph capture.
        """
        offsets = self.bags.offsets
        if offsets.is_cpu:
            found, malformed = offsets.numpy()[bag_indices], self.faults.numpy()[MALFORMED:]
        elif is_capturing(offsets.device):
            raise RuntimeError(
                f"the collection of table {self.spec.tables[0]!r} needs the batch's lengths on the host, as "
                f"sequences, cached tables and a key that more than {_MAX_WHOLE_COPIES} tables read do; a "
                "CUDA graph cannot replay that"
            )
        else:
            words = torch.cat([offsets[upload(bag_indices.ravel(), offsets.device)], self.faults[MALFORMED:]])
            found, malformed = np.split(words.cpu().numpy(), [bag_indices.size])
        if malformed.any():
            self.raise_input_error(skip_bad_ids)
        return found.reshape(bag_indices.shape)

    def unpool(self, id_edges: np.ndarray) -> None:
        """Gives every id a bag of its own, so that the pooling kernel returns a row per id.

        It replaces `bags` and sets `sequences`. `id_edges` `[2, features]` has where each feature's ids start
        and stop.
        """
        ids, offsets, widths = self.bags.ids, self.bags.offsets, self.spec.feature_widths
        (start, stop), (first, last) = id_edges, self.shape.edges
        counts, lengths = stop - start, offsets.diff().to(self.inputs.lengths_or_offsets.dtype)
        starts, tables = prefix_sum(counts * widths), self.shape.segments.array[:, 0]
        by_id = Segments(int_array(tables, start, counts, starts[:-1], widths, 0), int(starts[-1]), True)
        self.bags = Bags(ids, one_id_offsets(len(ids), ids.device), None, by_id, self.bags.backend)
        self.spans = id_edges.T
        if self.inverse is None:
            bag_counts = last - first
            lengths = torch.cat([lengths[a:b] for a, b in zip(first, last, strict=True)])
            ids = torch.cat([ids[a:b] for a, b in zip(start, stop, strict=True)])
        else:
            bags = self.inverse + upload(first, ids.device)[:, None]
            bag_counts, counts = np.full_like(first, bags.shape[1]), lengths[bags].sum(1).cpu().numpy()
            lengths, total = lengths[bags].view(-1), int(counts.sum())
            shifts = offsets[bags].view(-1) - offsets_of(lengths)[:-1]
            id_positions = shifts.repeat_interleave(lengths.long(), output_size=total)
            id_positions += torch.arange(total, device=ids.device)
            ids = ids[id_positions]
            bases = upload(start, ids.device).repeat_interleave(upload(counts, ids.device), output_size=total)
            self.expansion = one_id_bags(id_positions - bases, counts, widths, self.bags.backend)
        self.sequences = Sequences(lengths, ids, torch.from_numpy(np.stack([bag_counts, counts])))

    def unpool_one_sequence(self) -> None:
        """Does `unpool` for a batch of one bag, which holds all the ids, without waiting for the device."""
        ids, offsets, _, segments, backend = self.bags
        by_id, self.spans = segments.plan(_one_sequence_segments, len(ids), self.spec.feature_widths[0])
        self.bags = Bags(ids, one_id_offsets(len(ids), ids.device), None, by_id, backend)
        counts = torch.from_numpy(np.array([[1], [len(ids)]]))
        self.sequences = Sequences(
            offsets.diff().to(self.inputs.lengths_or_offsets.dtype), ids.clone(), counts
        )

    def expand_to_samples(self, distinct: Tensor | Sequence[Tensor]) -> Tensor:
        """Turns a variable batch's rows for its distinct bags into flat rows for each of its samples.

        `distinct` is the lookup's flat output, or a `[bags, width]` matrix for each feature.
        """
        assert self.expansion is not None
        is_flat, device = isinstance(distinct, Tensor), self.faults.device
        by_feature = self._by_feature(distinct) if is_flat else Tables([*map(Table, distinct)], device)  # type: ignore[arg-type]
        out = allocate(self.expansion.segments.size, self.spec.output_dtype, by_feature.device)
        return lookup(by_feature, self.expansion, out)

    def sum_grad_by_distinct_bag(self, grad: Tensor) -> Tensor:
        """The backward of `expand_to_samples`. `grad` is contiguous float32, and the result is flat."""
        assert self.expansion is not None
        flat = scratch(self.bags.segments.size, torch.float32, grad.device).zero_()
        update(self._by_feature(flat), self.expansion, grad, rules.ACCUMULATE)
        return flat

    def sum_copied_weight_grads(self, weight_grad: Tensor) -> Tensor:
        """Turns the gradient of `bags.weights` into that of the user's per-sample weights, in place.

        A key that several tables read is repeated in `bags`, so the gradients of its copies are added up.
        """
        sizes = [span.stop - span.start for span in self.copied]
        total, *copies = weight_grad.split([len(weight_grad) - sum(sizes), *sizes])
        for span, part in zip(self.copied, copies, strict=True):
            total[span] += part
        return total

    def _by_feature(self, flat: Tensor) -> Matrices:
        """Views the flat output of `bags` as a `[bags, width]` matrix for each feature."""
        return Matrices(flat, self.bags.segments.array[:, BAGS], self.spec.feature_widths)


def assert_no_faults_on_device(faults: Tensor) -> None:
    """Triggers a device-side assertion unless all `faults` are zero, since a CUDA graph cannot raise."""
    assert_without_waiting(
        ~faults.any(), "distembed: a replayed batch has an id out of range, or bad lengths"
    )


class BatchReader:
    """Turns one collection's `Inputs` into a `Batch`, and caches the `BatchShape` of each shape."""

    def __init__(self, spec: Spec, table_numbers: Sequence[int] | None = None) -> None:
        """`table_numbers` has the index by which the kernels know each table. The default is 0, 1, 2, ..."""
        self.spec = spec
        self._tables = [
            each.table if table_numbers is None else table_numbers[each.table] for each in spec.features
        ]
        self._shapes: dict[tuple[object, ...], BatchShape] = {}

    def read(
        self,
        inputs: Inputs,
        device: torch.device,
        copy: bool = False,
        as_int32: bool = False,
        backend: str = "",
    ) -> Batch:
        """Converts `inputs` to a `Batch`. Raises `InputError` for a wrong dtype, shape or device.

        The lengths are checked on the device, into `Batch.faults`, and the caller may then overwrite them and
        the offsets. With `copy` the ids and weights are copied too, and with `as_int32` that copy of the ids
        is int32.
        """
        bag_count = check_shapes(self.spec, inputs, device)
        key = inputs.keys, bag_count, inputs.strides, inputs.inverse is None, device.type == "cpu"
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            shape = self._shapes[key] = self._build_shape(inputs, bag_count, on_host=device.type == "cpu")
        ids, lengths, offsets, weights = (
            _as_indices(inputs.values),
            inputs.lengths,
            inputs.offsets,
            inputs.weights,
        )
        ids, offsets, faults = check_batch(
            ids,
            None if lengths is None else _as_indices(lengths),
            None if offsets is None else _as_indices(offsets),
            (torch.int32 if as_int32 else ids.dtype) if copy else None,
            inputs.padded,
            backend := backend or registry.backend(device),
        )
        if weights is not None:
            weights = weights.detach().to(torch.float32, copy=copy).contiguous()
        batch = Batch(self.spec, inputs, shape, Bags(ids, offsets, weights, shape.segments, backend), faults)
        if inputs.inverse is not None:
            _read_inverse_indices(batch, inputs.inverse)
        if shape.whole_copies or len(shape.copied_keys):
            _append_shared_keys(batch)
        return batch

    def read_local(
        self, inputs: Inputs, device: torch.device, copy: bool = False, as_int32: bool = False
    ) -> Batch:
        """Does `read` for tables that are all on this rank, and then `Batch.unpool` for a sequence lookup.

        Unpooling waits for the lengths, unless there is just one bag, as in a call of `de.Embedding`.
        """
        batch = self.read(inputs, device, copy, as_int32)
        if self.spec.pooled:
            return batch
        is_one = batch.bags.offsets.numel() == 2 and len(self._tables) == 1 == batch.shape.segments.bag_count
        if is_one and batch.shape.covers_batch and inputs.inverse is None and not inputs.padded:
            batch.unpool_one_sequence()
        else:
            batch.unpool(batch.read_offsets(batch.shape.edges))
        return batch

    def _build_shape(self, inputs: Inputs, num_bags: int, on_host: bool) -> BatchShape:
        """Builds the `BatchShape` of `inputs`. Raises `InputError` if its keys or batch sizes do not fit."""
        spec, strides = self.spec, bags_per_key(inputs, num_bags)
        order, key_edges = feature_key_positions(spec, inputs.keys), prefix_sum(strides).tolist()
        max_reads = int(np.bincount(order).max())
        copies_whole_batch = not on_host and max_reads <= _MAX_WHOLE_COPIES
        first_bags, copied, times_read, appended = [], [], [0] * len(strides), num_bags
        for key in order:
            if copies_whole_batch or not times_read[key]:
                first_bags.append(times_read[key] * (num_bags + 1) + key_edges[key])
            else:
                first_bags.append(appended)
                copied.append((key_edges[key], key_edges[key + 1]))
                appended += strides[key]
            times_read[key] += 1

        counts, widths = np.array(strides, np.int64)[order], np.array(spec.feature_widths, np.int64)
        output_shape: tuple[int, ...] = (size := int(counts @ widths),)
        if inputs.inverse is not None or not spec.pooled:
            starts, stride = prefix_sum(counts * widths)[:-1], widths
        elif (counts == counts[:1]).all():
            starts, stride = prefix_sum(widths)[:-1], widths.sum()
            output_shape = int(counts[0]), int(stride)
        else:
            raise InputError(
                f"the features have batch sizes {counts.tolist()}, so the batch needs inverse_indices"
            )
        means = [spec.means[feature.table] for feature in spec.features]
        return BatchShape(
            segments=Segments(int_array(self._tables, first_bags, counts, starts, stride, means), size),
            output_shape=output_shape,
            key_positions=np.array(order),
            edges=np.stack([first_bags, first_bags + counts]),
            covers_batch=bool(counts.sum() == (max_reads * num_bags if copies_whole_batch else appended)),
            whole_copies=max_reads - 1 if copies_whole_batch else 0,
            copied_keys=np.array(copied, np.int64).reshape(-1, 2),
        )


def _one_sequence_segments(segments: Segments, num_ids: int, width: int) -> tuple[Segments, np.ndarray]:
    """Returns a segment of `num_ids` one-id bags, and the start and stop of its ids as `[[0, num_ids]]`."""
    array = int_array(segments.array[:, 0], 0, num_ids, 0, width, 0)
    return Segments(array, num_ids * width, single_ids=True), np.array([[0, num_ids]])


def _as_indices(tensor: Tensor) -> Tensor:
    """Returns the tensor as contiguous indices, cast to int64 unless it has an index dtype."""
    return (tensor if tensor.dtype in INDEX_DTYPES else tensor.long()).contiguous()


def _append_shared_keys(batch: Batch) -> None:
    """Appends to `batch.bags` a copy of each key that several tables read, so that no two share a bag."""
    (ids, offsets, weights, *_), shape = batch.bags, batch.shape

    def extended(values: Tensor, parts: Sequence[slice]) -> Tensor:
        """Returns `values` with copies of its slices `parts` appended."""
        return torch.cat([values, *(values[part] for part in parts)])

    if shape.whole_copies:
        batch.copied = [slice(0, len(ids))] * shape.whole_copies
        offsets = torch.cat([offsets, *(offsets + (n + 1) * len(ids) for n in range(shape.whole_copies))])
    else:
        batch.copied = [slice(*span) for span in batch.read_offsets(shape.copied_keys).tolist()]
        offsets = offsets_of(extended(offsets.diff(), [slice(*each) for each in shape.copied_keys.tolist()]))
    weights = None if weights is None else extended(weights, batch.copied)
    batch.bags = batch.bags._replace(ids=extended(ids, batch.copied), offsets=offsets, weights=weights)


def _read_inverse_indices(batch: Batch, inverse_indices: Tensor) -> None:
    """Sets `batch.inverse`, and if pooled `batch.expansion`, from `inverse_indices` `[keys, samples]`.

    An index that is out of range is flagged in `batch.faults`.
    """
    spec, device, segments = batch.spec, inverse_indices.device, batch.shape.segments
    order = feature_key_positions(spec, batch.inputs.inverse_keys, "inverse_indices")
    batch.inverse = inverse = inverse_indices[upload(order, device)].long()
    limits = upload(segments.array[:, BAGS], device)[:, None]
    batch.faults[MALFORMED : MALFORMED + 1].add_(((inverse < 0) | (inverse >= limits)).any())
    if spec.pooled:
        expansion = segments.plan(_expansion_segments, spec, inverse.shape[1])
        offsets = one_id_offsets(inverse.numel(), device)
        batch.expansion = Bags(inverse.reshape(-1), offsets, None, expansion, batch.bags.backend)


def _expansion_segments(_: Segments, spec: Spec, num_samples: int) -> Segments:
    """Returns the segments with which `Batch.expand_to_samples` writes its `[samples, columns]` output."""
    features, columns = np.arange(len(spec.features)), prefix_sum(spec.feature_widths)
    array = int_array(features, features * num_samples, num_samples, columns[:-1], columns[-1], 0)
    return Segments(array, num_samples * int(columns[-1]), single_ids=True)
