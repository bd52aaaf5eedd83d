"""Rewrites bags so that the ids of cached shards name cache slots. Their offsets must have been checked."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from distembed.engine.bags import Bags
from distembed.engine.phases import phase
from distembed.engine.table import Shard
from distembed_kernels.memory import upload
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE

if TYPE_CHECKING:
    from distembed.storage.cache import CachedRows


def admit(
    shards: Sequence[Shard], bags: Bags, writing: bool = False, stats: Counter[str] | None = None
) -> Bags:
    """Brings the rows into their caches; they stay there until the shard's next `admit` or `warm`."""
    translated = bags.ids.clone()
    with phase("cache"):
        for cache, spans in _cached(shards, bags):
            ids, inverse = _on_host(bags.ids, spans)
            slots = upload(cache.admit(ids, writing), translated.device)
            slots = slots if inverse is None else slots[inverse]
            parts = [translated[span] for span in spans]
            for part, values in zip(parts, slots.split([len(part) for part in parts]), strict=True):
                part.copy_(values)
            if stats is not None:
                stats["cache_misses"] += cache.fetched
                stats["cache_lookups"] += len(slots)
                cache.fetched = 0
    return bags._replace(ids=translated)


def warm(shards: Sequence[Shard], bags: Bags) -> None:
    """Starts fetching the rows in the background."""
    with phase("cache"):
        for cache, spans in _cached(shards, bags):
            with contextlib.suppress(OSError):  # `admit` meets it again, where all ranks can raise together
                cache.prefetch(_on_host(bags.ids, spans)[0])


def row_ids(shards: Sequence[Shard]) -> list[Tensor]:
    """The update kernel's argument of that name."""
    if not any(shard.storage.cached for shard in shards):
        return []
    nothing = shards[0].storage.parts["weight"].new_empty(0, dtype=torch.int64)
    return [_cache(shard).row_ids if shard.storage.cached else nothing for shard in shards]


def _cache(shard: Shard) -> "CachedRows":
    return cast("CachedRows", shard.storage)


def _cached(shards: Sequence[Shard], bags: Bags) -> Iterator[tuple["CachedRows", list[slice]]]:
    """Each cache that is asked for something, with where its ids lie."""
    segments = bags.segments.numpy()
    ends = np.column_stack([segments[:, FIRST_BAG], segments[:, FIRST_BAG] + segments[:, BAGS]])
    spans = bags.offsets[upload(ends, bags.ids.device)].tolist()
    asked: dict[int, list[slice]] = {}
    for number, (start, stop) in zip(segments[:, TABLE].tolist(), spans, strict=True):
        if shards[number].storage.cached:
            asked.setdefault(number, []).append(slice(start, stop))
    return ((_cache(shards[number]), parts) for number, parts in asked.items())


def _on_host(ids: Tensor, spans: list[slice]) -> tuple[np.ndarray, Tensor | None]:
    """The ids for the host's bookkeeping. A GPU sends only the distinct ones, and keeps the way back."""
    parts = [ids[span] for span in spans]
    ids, inverse = (parts[0] if len(parts) == 1 else torch.cat(parts)).long(), None
    if not ids.is_cpu:
        ids, inverse = ids.unique(return_inverse=True)
    return ids.cpu().numpy(), inverse
