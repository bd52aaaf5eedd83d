"""The engine for whole tables in a world of one: kernels read the batch where it lies."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges
from distembed.engine.bags import Bags
from distembed.engine.batch import Batch, read_batch
from distembed.engine.inputs import Inputs
from distembed.engine.merge import Blocks
from distembed.engine.owner import Owner
from distembed.engine.settings import INT32_LIMIT, Settings
from distembed.engine.spec import Spec
from distembed.errors import InputError
from distembed_kernels.memory import copy_of, floats, upload
from distembed_kernels.segments import BAGS, FIRST_BAG, START, STRIDE


class Local:
    def __init__(self, spec: Spec, owner: Owner, settings: Settings, device: torch.device) -> None:
        self.spec, self.owner, self.settings, self.device = spec, owner, settings, device
        # Reading a GPU's verdict on a batch would stall the host, so in training it is left for `step()`.
        self.cached = owner.cached
        self.defers = device.type == "cuda" and not (owner.cached or settings.skip_bad_ids)
        self.unread: list[_Verdict] = []

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "unread": []}

    def start(self, features: Any, parameters: Sequence[Tensor]) -> "_Call":
        batch = read_batch(self.spec, Inputs.of(features, self.spec.weighted), self.device)
        if self.cached:  # a cache slices the ids by their offsets
            batch.check()
        return _Call(self, batch, self._indexed(batch.bags))

    def _indexed(self, bags: Bags) -> Bags:
        """In the index dtype. Clamping first keeps a bad id or offset bad: nothing wraps."""
        narrows = self.settings.narrows
        if not (narrows(max(self.spec.rows), "rows") and narrows(len(bags.ids) + 1, "ids")):
            return bags if bags.ids.dtype == torch.int64 else bags._replace(ids=bags.ids.long())
        ids, offsets = (v if v.dtype == torch.int32 else v.clamp(-1, INT32_LIMIT - 1).int() for v in bags[:2])
        return bags._replace(ids=ids, offsets=offsets)

    def settle(self, wait: bool) -> None:
        """Reads the verdicts that no step has read, so that a forward with no backward is still checked."""
        while self.unread and (wait or self.unread[0].ready()):
            if not (verdict := self.unread.pop(0)).recorded:
                verdict.read()


class _Verdict:
    """Whether a batch was sound, on its way to the host."""

    def __init__(self, batch: Batch, faults: Tensor) -> None:
        self.batch, self.recorded = batch, False
        words = (
            [faults] if batch.malformed is None else [faults, torch.as_tensor(batch.malformed).view(1).long()]
        )
        self.words = torch.cat(words).to("cpu", non_blocking=True)
        self.event = torch.cuda.current_stream(faults.device).record_event() if faults.is_cuda else None

    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> None:
        if self.event is not None:
            self.event.synchronize()
        if self.words.any():
            try:
                self.batch.check(self.words.sum())
            except InputError as error:
                raise InputError(f"in an earlier forward: {error}") from None


class _Call:
    def __init__(self, engine: Local, batch: Batch, bags: Bags) -> None:
        self.engine, self.batch, self.bags = engine, batch, bags
        self.verdict: _Verdict | None = None

    def arrive(self) -> object:
        return vars(self.batch), self.bags

    def warm(self) -> None:
        self.engine.owner.warm(self.bags)

    def forward(self, parameters: Sequence[Tensor], training: bool) -> Tensor:
        engine, stats = self.engine, self.engine.owner.stats
        engine.settle(wait=not training)
        flat, faults = engine.owner.lookup(self.bags)
        if training and engine.defers:
            self.verdict = _Verdict(self.batch, faults)
            engine.unread.append(self.verdict)
        else:
            stats["skipped_ids"] += self.batch.check(faults, engine.settings.skip_bad_ids)
        stats["ids_looked_up"] = stats["ids_looked_up"] + self._count()  # type: ignore[assignment]
        return flat

    def _count(self) -> int | Tensor:
        """The ids of the features in use. On a GPU the count stays there until `stats()` asks."""
        if _bag_count(self.bags.segments) == self.bags.offsets.numel() - 1:
            return self.bags.ids.numel()
        segments, offsets = self.bags.segments.numpy(), self.bags.offsets
        first, device = segments[:, FIRST_BAG], offsets.device
        return (offsets[upload(first + segments[:, BAGS], device)] - offsets[upload(first, device)]).sum()

    def backward(
        self, grad: Tensor, parameters: Sequence[Tensor], trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        owner, bags, inputs = self.engine.owner, self.bags, self.batch.inputs
        if tables := owner.learners(trainable):
            # The user may refill their buffers before `step()`.
            if bags.ids.data_ptr() == inputs.values.data_ptr():
                bags = bags._replace(ids=copy_of(bags.ids))
            if self.batch.expansion is None:
                bags, grad = _kept(bags, grad, self.engine.spec)
            if bags.weights is not None:
                bags = bags._replace(weights=copy_of(bags.weights))
            if self.verdict is not None:
                self.verdict.recorded = True
            owner.record(tables, bags, grad, self.verdict.read if self.verdict else None)
        return owner.weight_grad(bags, grad) if weights_learn else None, []


def _kept(bags: Bags, grad: Tensor, spec: Spec) -> tuple[Bags, Tensor]:
    """A copy of `grad`. One whose rows the update will read many times is laid out feature by feature:
    strided rows would crowd into a few sets of the CPU's cache."""
    if not (spec.pooled and grad.is_cpu and len(grad) > 2**16 and len(bags.ids) > 2 * len(bags.offsets)):
        return bags, copy_of(grad)
    segments, blocks = _by_feature(bags.segments, spec)
    blocks.apply(grad, copy := floats(len(grad), grad.device))
    return bags._replace(segments=segments), copy


@lru_cache(maxsize=64)
def _bag_count(segments: Tensor) -> int:
    return int(segments.numpy()[:, BAGS].sum())


@lru_cache(maxsize=64)  # a batch's segments come from a cache too, so they are the same tensor again
def _by_feature(segments: Tensor, spec: Spec) -> tuple[Tensor, Blocks]:
    old, widths = segments.numpy(), np.array(spec.feature_widths)
    new = old.copy()
    new[:, START], new[:, STRIDE] = edges(old[:, BAGS] * widths)[:-1], widths
    blocks = Blocks.of(old[:, START], old[:, STRIDE], new[:, START], widths, old[:, BAGS], widths, -1)
    return torch.from_numpy(new), blocks
