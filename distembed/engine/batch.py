"""Turns a user's batch into bags for the kernels, and their flat output into the user's result."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges, lines, offsets_of
from distembed.engine.bags import Bags, matrices, one_id_bags
from distembed.engine.inputs import Inputs, check_contents, check_form, positions
from distembed.engine.spec import Spec
from distembed.engine.vbe import generate_vbe_metadata
from distembed.errors import InputError
from distembed_kernels.memory import floats, upload
from distembed_kernels.segments import BAGS, FIRST_BAG


class Sequences(NamedTuple):
    """What a sequence lookup returns beside its rows, feature after feature."""

    lengths: Tensor
    ids: Tensor
    counts: Tensor  # [2, features] bags and ids, on the CPU


@dataclass
class Batch:
    spec: Spec
    inputs: Inputs
    bags: Bags  # a segment per feature; a sequence lookup has a bag per id
    malformed: Any  # a boolean on the device: are lengths or inverse indices wrong? None once known not
    expansion: Bags | None = None  # reads the output of `bags` as a table per feature, to repeat its rows
    sequences: Sequences | None = None

    def check(self, faults: Tensor | None = None, skip_bad_ids: bool = False) -> int:
        """Raises `InputError` for a fault found here or by a kernel; returns the ids skipped."""
        if not any(word.item() for word in (faults, self.malformed) if word is not None):
            self.malformed = None
            return 0
        skipped = check_contents(self.spec, self.inputs, skip_bad_ids)
        if not skipped:
            raise InputError("the batch held a bad id or length, but has been overwritten since its lookup")
        return skipped

    def expand(self, flat: Tensor) -> Tensor:
        return flat if self.expansion is None else self.expansion.lookup(self._by_feature(flat))[0]

    def contract(self, grad: Tensor) -> Tensor:
        """The adjoint of `expand`."""
        if self.expansion is None:
            return grad.contiguous()
        flat = floats(self.bags.size, grad.device).zero_()
        self.expansion.add_gradient(self._by_feature(flat), grad.contiguous())
        return flat

    def fold(self, weight_grad: Tensor) -> Tensor:
        """The gradient of the user's weights, from that of their copies in `bags`."""
        count = len(self.inputs.values)
        return weight_grad if len(weight_grad) == count else weight_grad.view(-1, count).sum(0)

    def _by_feature(self, flat: Tensor) -> list[Tensor]:
        return matrices(flat, self.bags.segments.numpy()[:, BAGS], self.spec.feature_widths)


def read_batch(spec: Spec, inputs: Inputs, device: torch.device) -> Batch:
    """Raises `InputError` for a wrong form. A pooled batch's contents are checked on the device without
    waiting for it: call `Batch.check` before trusting the result."""
    strides = check_form(spec, inputs, device)
    segments, size, copies = _place(spec, inputs.keys, strides, inputs.inverse is None and spec.pooled)
    ids = inputs.values if inputs.values.dtype == torch.int32 else inputs.values.long()
    weights = None if inputs.weights is None else inputs.weights.detach().float().contiguous()
    offsets, malformed = _read_offsets(inputs)
    if copies > 1:  # segments share no bags, so each table that reads a key gets a copy of the batch
        ids, lengths = ids.repeat(copies), offsets.diff().repeat(copies)
        offsets, weights = offsets_of(lengths), None if weights is None else weights.repeat(copies)
    batch = Batch(spec, inputs, Bags(ids.contiguous(), offsets, weights, segments, size), malformed)

    inverse = None
    if inputs.inverse is not None:
        order = positions(spec, inputs.inverse_keys, "inverse_indices")
        inverse = inputs.inverse[upload(order, device)].long()  # [features, samples]
        limits = upload(segments.numpy()[:, BAGS], device)[:, None]
        batch.malformed = ((inverse < 0) | (inverse >= limits)).any() | torch.as_tensor(malformed)
    if not spec.pooled:
        _unpool(batch, inverse)
    elif inverse is not None:
        features, samples = inverse.shape
        columns = edges(spec.feature_widths)
        spread = lines(
            np.arange(features), np.arange(features) * samples, samples, columns[:-1], columns[-1], 0
        )
        steps = torch.arange(inverse.numel() + 1, device=device)
        batch.expansion = Bags(inverse.reshape(-1), steps, None, spread, samples * int(columns[-1]))
    return batch


def _read_offsets(inputs: Inputs) -> tuple[Tensor, Any]:
    """Int64 offsets of our own, and whether they fail to cut the ids into bags."""
    cuts = inputs.cuts
    found: Any
    if cuts.is_cpu and not cuts.is_floating_point():  # NumPy costs less, but an empty tensor may be bfloat16
        found = np.array(cuts.numpy(), np.int64) if inputs.lengths is None else edges(cuts.numpy())
        offsets = torch.from_numpy(found)
    elif inputs.lengths is None:
        found = offsets = cuts.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    else:
        found = offsets = offsets_of(cuts)
    # Huge lengths may wrap around to the right sum, but their offsets then fall somewhere.
    malformed = (found[0] != 0) | (found[-1] != len(inputs.values)) | (found[1:] < found[:-1]).any()
    return offsets, malformed


@lru_cache(maxsize=256)
def _place(
    spec: Spec, keys: tuple[str, ...], strides: tuple[int, ...], side_by_side: bool
) -> tuple[Tensor, int, int]:
    """The features' segments, the size of their output, and the most tables that read one key."""
    uses: Counter[int] = Counter()
    first_bags, key_edges = [], edges(strides)
    order = positions(spec, keys)
    for position in order:
        first_bags.append(uses[position] * key_edges[-1] + key_edges[position])
        uses[position] += 1
    counts, widths = np.array(strides, np.int64)[order], np.array(spec.feature_widths, np.int64)
    if not side_by_side:
        starts, stride = generate_vbe_metadata(counts[:, None], widths).output_edges[:-1], widths
    elif (counts == counts[:1]).all():
        starts, stride = edges(widths)[:-1], widths.sum()
    else:
        raise InputError(
            f"the features have batch sizes {counts.tolist()}, so the batch needs inverse_indices"
        )
    tables = [feature.table for feature in spec.features]
    segments = lines(tables, first_bags, counts, starts, stride, [spec.means[table] for table in tables])
    return segments, int(counts @ widths), max(uses.values(), default=1)


def _unpool(batch: Batch, inverse: Tensor | None) -> None:
    """Gives every id a bag of its own. The output's shape depends on the lengths, so this waits for them."""
    spec, (ids, offsets, _, segments, _) = batch.spec, batch.bags
    batch.check()
    lengths = offsets.diff().to(batch.inputs.cuts.dtype)
    first, count = segments.numpy()[:, FIRST_BAG], segments.numpy()[:, BAGS]
    start, stop = offsets[upload(np.stack([first, first + count]), ids.device)].cpu().numpy()
    counts = stop - start
    layout = generate_vbe_metadata(counts[:, None], spec.feature_widths)
    tables = [feature.table for feature in spec.features]
    by_id = lines(tables, start, counts, layout.output_edges[:-1], spec.feature_widths, 0)
    batch.bags = Bags(ids, torch.arange(len(ids) + 1, device=ids.device), None, by_id, layout.output_size)
    if inverse is None:
        lengths = torch.cat([lengths[a : a + n] for a, n in zip(first, count, strict=True)])
        ids = torch.cat([ids[a:b] for a, b in zip(start, stop, strict=True)])
    else:
        bags, count = inverse + upload(first, ids.device)[:, None], np.full_like(count, inverse.shape[1])
        counts = lengths[bags].sum(1).cpu().numpy()
        lengths, total = lengths[bags].view(-1), int(counts.sum())
        shifts = offsets[bags].view(-1) - offsets_of(lengths)[:-1]
        places = torch.arange(total, device=ids.device) + shifts.repeat_interleave(
            lengths.long(), output_size=total
        )
        ids = ids[places]
        bases = upload(start, ids.device).repeat_interleave(upload(counts, ids.device), output_size=total)
        batch.expansion = one_id_bags(places - bases, counts, spec.feature_widths)
    batch.sequences = Sequences(lengths, ids, torch.from_numpy(np.stack([count, counts])))
