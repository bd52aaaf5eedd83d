"""Turns a user's batch into bags for the kernels, and their flat output into the user's result."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.lookup.inputs import Inputs, check_form, positions, raise_fault
from distembed.lookup.spec import Spec
from distembed.table.bags import Bags, matrices, offsets_of, one_id_bags, one_id_offsets
from distembed_kernels.check_batch import MALFORMED, check_batch
from distembed_kernels.memory import Download, scratch, upload
from distembed_kernels.registry import undispatched
from distembed_kernels.segments import BAGS, INDEX_DTYPES, int_table, prefix_sum

_MOST_WHOLE_COPIES = 4  # of a batch on an accelerator, where copying less would cost a wait
_check_batch = undispatched(check_batch)


class Sequences(NamedTuple):
    """What a sequence lookup returns beside its rows, feature after feature."""

    lengths: Tensor
    ids: Tensor
    counts: Tensor  # [2, features] bags and ids, on the CPU


@dataclass(frozen=True, eq=False)
class BatchShape:
    """What follows from a batch's keys and sizes. It is built once for each, and is a cache key itself."""

    segments: Tensor  # a segment per feature
    size: int  # floats in the pooled output
    key_positions: np.ndarray  # [features]
    edges: np.ndarray  # [2, features] each one's first bag, and the bag after its last
    covers_batch: bool  # every bag is read
    # Segments share no bags, so the bags of a key that several tables read are appended to the batch again.
    copies: np.ndarray  # [copies, 2] the first bag, and the bag after the last
    copies_whole: bool


@dataclass
class Batch:
    spec: Spec
    inputs: Inputs
    shape: BatchShape
    bags: Bags  # a segment per feature; after `unpool`, a bag per id
    faults: Tensor  # see `check_batch`; on the device, and not yet read
    copied: list[slice]  # the ids that `bags` has appended
    inverse: Tensor | None = None  # [features, samples]
    expansion: Bags | None = None  # reads the output of `bags` as a table per feature, to repeat its rows
    sequences: Sequences | None = None

    def raise_fault(self, skip_bad_ids: bool = False) -> NoReturn:
        raise_fault(self.spec, self.inputs, skip_bad_ids)

    def start_check(self, bad_ids: Tensor) -> Download:
        """The batch's faults and a kernel's count of bad ids, copied to the host without blocking."""
        return Download(torch.cat([bad_ids, self.faults[MALFORMED:]]))

    def finish_check(self, faults: Download, skip_bad_ids: bool = False) -> int:
        """Raises `InputError` for a bad batch; returns the ids skipped."""
        bad_ids, *malformed = faults.wait().tolist()
        if any(malformed) or (bad_ids and not skip_bad_ids):
            self.raise_fault(skip_bad_ids)
        return bad_ids

    def check(self, bad_ids: Tensor, skip_bad_ids: bool = False) -> int:
        if bad_ids.is_cpu and not any(bad_ids.tolist() + self.faults.tolist()):
            return 0
        return self.finish_check(self.start_check(bad_ids), skip_bad_ids)

    def read_offsets(self, bags: np.ndarray, skip_bad_ids: bool = False) -> np.ndarray:
        """These bags' offsets, on the host. It waits for them, and raises if the batch is malformed."""
        offsets = self.bags.offsets
        if offsets.is_cpu:
            found, malformed = offsets.numpy()[bags], self.faults.numpy()[MALFORMED:]
        else:
            words = torch.cat([offsets[upload(bags.ravel(), offsets.device)], self.faults[MALFORMED:]])
            found, malformed = np.split(words.cpu().numpy(), [bags.size])
        if malformed.any():
            self.raise_fault(skip_bad_ids)
        return found.reshape(bags.shape)

    def unpool(self, id_edges: np.ndarray) -> None:
        """Gives every id of a sequence a bag of its own. `id_edges` are the offsets of `shape.edges`."""
        ids, offsets, widths = self.bags.ids, self.bags.offsets, self.spec.feature_widths
        (start, stop), (first, last) = id_edges, self.shape.edges
        counts, lengths = stop - start, offsets.diff().to(self.inputs.cuts.dtype)
        starts = prefix_sum(counts * widths)
        tables = [feature.table for feature in self.spec.features]
        by_id = int_table(tables, start, counts, starts[:-1], widths, 0)
        self.bags = Bags(ids, one_id_offsets(len(ids), ids.device), None, by_id, int(starts[-1]), id_edges.T)
        if self.inverse is None:
            bag_counts = last - first
            lengths = torch.cat([lengths[a:b] for a, b in zip(first, last, strict=True)])
            ids = torch.cat([ids[a:b] for a, b in zip(start, stop, strict=True)])
        else:
            bags = self.inverse + upload(first, ids.device)[:, None]
            bag_counts, counts = np.full_like(first, bags.shape[1]), lengths[bags].sum(1).cpu().numpy()
            lengths, total = lengths[bags].view(-1), int(counts.sum())
            shifts = offsets[bags].view(-1) - offsets_of(lengths)[:-1]
            places = shifts.repeat_interleave(lengths.long(), output_size=total)
            places += torch.arange(total, device=ids.device)
            ids = ids[places]
            bases = upload(start, ids.device).repeat_interleave(upload(counts, ids.device), output_size=total)
            self.expansion = one_id_bags(places - bases, counts, widths)
        self.sequences = Sequences(lengths, ids, torch.from_numpy(np.stack([bag_counts, counts])))

    def expand(self, flat: Tensor) -> Tensor:
        """From a row per distinct bag of a variable batch to a row per sample."""
        return flat if self.expansion is None else self.expansion.lookup(self._by_feature(flat))[0]

    def contract(self, grad: Tensor) -> Tensor:
        """The adjoint of `expand`."""
        if self.expansion is None:
            return grad.contiguous()
        flat = scratch(self.bags.size, torch.float32, grad.device).zero_()
        self.expansion.add_gradient(self._by_feature(flat), grad.contiguous())
        return flat

    def fold(self, weight_grad: Tensor) -> Tensor:
        """The gradient of the user's weights, from that of `bags.weights`."""
        sizes = [span.stop - span.start for span in self.copied]
        total, *copies = weight_grad.split([len(weight_grad) - sum(sizes), *sizes])
        for span, part in zip(self.copied, copies, strict=True):
            total[span] += part
        return total

    def _by_feature(self, flat: Tensor) -> list[Tensor]:
        return matrices(flat, self.bags.segments.numpy()[:, BAGS], self.spec.feature_widths)


def read_batch(
    spec: Spec, inputs: Inputs, device: torch.device, copy_ids: bool = False, narrow: bool = False
) -> Batch:
    """Raises `InputError` for a wrong form. The contents are checked on the device without waiting for it.

    The caller may refill their lengths and offsets afterwards, and with `copy_ids` everything.
    """
    strides = check_form(spec, inputs, device)
    side_by_side = inputs.inverse is None and spec.pooled
    shape = _shape(spec, inputs.keys, strides, side_by_side, device.type == "cpu")
    ids, lengths, offsets = _indices(inputs.values), inputs.lengths, inputs.offsets
    copy, offsets, faults = _check_batch(
        ids,
        None if lengths is None else _indices(lengths),
        None if offsets is None else _indices(offsets),
        (torch.int32 if narrow else ids.dtype) if copy_ids else None,
    )
    weights = inputs.weights
    if weights is not None:
        weights = weights.detach().to(torch.float32, copy=copy_ids).contiguous()
    bags = Bags(copy if copy_ids else ids, offsets, weights, shape.segments, shape.size)
    batch = Batch(spec, inputs, shape, bags, faults, [])
    if inputs.inverse is not None:
        _read_inverse(batch, inputs.inverse)
    if shape.copies.size:
        _append_copies(batch)
    return batch


def read_local_batch(
    spec: Spec, inputs: Inputs, device: torch.device, copy_ids: bool = False, narrow: bool = False
) -> Batch:
    """`read_batch` with no exchange to follow. A sequence waits for its lengths, which shape its output."""
    batch = read_batch(spec, inputs, device, copy_ids, narrow)
    if not spec.pooled:
        batch.unpool(batch.read_offsets(batch.shape.edges))
    return batch


def _indices(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in INDEX_DTYPES else tensor.long()).contiguous()


@lru_cache(maxsize=256)
def _shape(
    spec: Spec, keys: tuple[str, ...], strides: tuple[int, ...], side_by_side: bool, on_host: bool
) -> BatchShape:
    order, key_edges = positions(spec, keys), prefix_sum(strides).tolist()
    most_readers, total = int(np.bincount(order).max()), key_edges[-1]
    whole = not on_host and most_readers <= _MOST_WHOLE_COPIES
    copies = [(0, total)] * (most_readers - 1) if whole else []
    first_bags, readers, appended = [], [0] * len(keys), total
    for key in order:
        if whole or not readers[key]:
            first_bags.append(readers[key] * total + key_edges[key])
        else:
            first_bags.append(appended)
            copies.append((key_edges[key], key_edges[key + 1]))
            appended += strides[key]
        readers[key] += 1

    counts, widths = np.array(strides, np.int64)[order], np.array(spec.feature_widths, np.int64)
    if not side_by_side:
        starts, stride = prefix_sum(counts * widths)[:-1], widths
    elif (counts == counts[:1]).all():
        starts, stride = prefix_sum(widths)[:-1], widths.sum()
    else:
        raise InputError(
            f"the features have batch sizes {counts.tolist()}, so the batch needs inverse_indices"
        )
    tables = [feature.table for feature in spec.features]
    return BatchShape(
        segments=int_table(tables, first_bags, counts, starts, stride, [spec.means[t] for t in tables]),
        size=int(counts @ widths),
        key_positions=np.array(order),
        edges=np.stack([first_bags, first_bags + counts]),
        covers_batch=counts.sum() == total + sum(stop - start for start, stop in copies),
        copies=np.array(copies, np.int64).reshape(-1, 2),
        copies_whole=whole,
    )


def _append_copies(batch: Batch) -> None:
    bags, copies = batch.bags, batch.shape.copies
    spans = (
        [[0, len(bags.ids)]] * len(copies)
        if batch.shape.copies_whole
        else batch.read_offsets(copies).tolist()
    )
    batch.copied = [slice(start, stop) for start, stop in spans]

    def extended(values: Tensor, parts: list[slice]) -> Tensor:
        return torch.cat([values, *(values[part] for part in parts)])

    batch.bags = bags._replace(
        ids=extended(bags.ids, batch.copied),
        offsets=offsets_of(extended(bags.offsets.diff(), [slice(*each) for each in copies.tolist()])),
        weights=None if bags.weights is None else extended(bags.weights, batch.copied),
    )


def _read_inverse(batch: Batch, given: Tensor) -> None:
    """A variable batch names each sample's bag, and its output is looked up in the distinct bags'."""
    spec, device = batch.spec, given.device
    order = positions(spec, batch.inputs.inverse_keys, "inverse_indices")
    batch.inverse = inverse = given[upload(order, device)].long()
    limits = upload(batch.shape.segments.numpy()[:, BAGS], device)[:, None]
    batch.faults[MALFORMED : MALFORMED + 1].add_(((inverse < 0) | (inverse >= limits)).any())
    if spec.pooled:
        features, samples = np.arange(len(inverse)), inverse.shape[1]
        columns = prefix_sum(spec.feature_widths)
        segments = int_table(features, features * samples, samples, columns[:-1], columns[-1], 0)
        offsets = one_id_offsets(inverse.numel(), device)
        batch.expansion = Bags(inverse.reshape(-1), offsets, None, segments, samples * int(columns[-1]))
