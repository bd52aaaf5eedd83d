"""Saves and restores state that differs between the ranks, such as a data loader's position. The manifest
holds rank 0's *dense entries* (the `state_dict` without tables) and optimizers. Its `by_rank` holds the other
ranks' versions of those that differed, under the keys that `dense_key` and `optimizer_keys` make.
"""

import hashlib
import json
import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer
from zlib_ng.zlib_ng import crc32

from distembed.checkpoint.manifest import Json, encode_value
from distembed.checkpoint.model_state import ModelState
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks, as_bytes
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor
from distembed.table.transfer import chunks

EXTRA_DIFFERS_WARNING = (
    "`extra` differs between the ranks, and only rank 0's is saved; for state of each rank, pass save and "
    "load an object with state_dict and load_state_dict"
)


def dense_key(name: str) -> str:
    """Returns the `by_rank` key of a dense entry."""
    return f"dense/{name}"


def optimizer_keys(entries: Sequence[Mapping[str, Json]]) -> list[str]:
    """Returns the `by_rank` key of each saved optimizer or other object, such as `Adam-0` and `Adam-1`."""
    seen: Counter[str] = Counter()
    keys = []
    for entry in entries:
        keys.append(f"{entry['class']}-{seen[entry['class']]}")
        seen[entry["class"]] += 1
    return keys


def digest(value: object) -> str:
    """Returns a short hash by which ranks compare a nested value. A DTensor's contents do not count."""

    def describe_tensor(where: str, tensor: Tensor) -> str:
        """Returns the tensor's dtype, shape and CRC-32 as a string, to be hashed in its place."""
        crc = 0
        if not is_dtensor(tensor):
            rows = tensor.detach().to_dense()
            rows = rows if rows.dim() else rows[None]
            for run in chunks(range(len(rows)), math.prod(rows.shape[1:])):
                crc = crc32(as_bytes(rows[run.start : run.stop].cpu().resolve_conj()).numpy().data, crc)
        return f"{tensor.dtype} {tuple(tensor.shape)} {crc}"

    return _hash(encode_value(value, "", describe_tensor))


def _hash(value: Json) -> str:
    """Returns a short hash of a JSON value."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def extra_differs(extra: Json, ranks: Ranks) -> bool:
    """Returns True on rank 0 if another rank gave `save` a different `extra` than None or rank 0's. Other
    ranks always get False. A collective.
    """
    first, *others = ranks.all_gather_json(None if extra is None else _hash(extra))
    return ranks.rank == 0 and any(each not in (None, first) for each in others)


def differing_keys(digests: dict[str, str], ranks: Ranks, doing: str) -> list[str]:
    """Returns the keys whose digest differs between some rank and rank 0. A collective.

    Raises `CheckpointError`, with the action `doing` in its message, if rank 0 lacks another rank's key.
    """
    if len(set(ranks.all_gather_json(_hash(digests)))) == 1:
        return []
    first, *others = ranks.all_gather_json(digests)
    for rank, other in enumerate(others, 1):
        if unknown := other.keys() - first.keys():
            raise CheckpointError(
                f"cannot {doing}: rank {rank} saves {min(unknown)}, but rank 0 does not; pass the same "
                "model and the same kinds of objects on every rank"
            )
    return [key for key, value in first.items() if any(other.get(key, value) != value for other in others)]


class RankStatePicker:
    """Decides, during a load, whether this rank gets its own saved version of an entry or rank 0's."""

    def __init__(self, reader: CheckpointReader, model_state: ModelState, ranks: Ranks, strict: bool) -> None:
        self._reader, self._model_state, self._ranks, self._strict = reader, model_state, ranks, strict
        by_rank = reader.manifest.by_rank
        self._differing = {key for each in by_rank for key in each}
        self._own_entries = by_rank[ranks.rank] if len(by_rank) == ranks.size else None
        self._optimizer_keys = optimizer_keys(reader.manifest.optimizers)
        # DDP relies on its parameters being equal, and would never bring different ones together again.
        self._replicated = {
            model_state.parameters.get(parameter)
            for module in model_state.model.modules()
            if isinstance(module, nn.parallel.DistributedDataParallel)
            for name, parameter in module.module.named_parameters()
            if name not in module.parameters_to_ignore
        }
        self._from_rank_0: list[str] = []

    def pick_dense(self, name: str) -> Json:
        """Returns the manifest's JSON for this rank's saved version of a dense entry, or else rank 0's.

        A strict load raises `CheckpointError` for per-rank extra state that was saved at another world size.
        """
        node, key = self._reader.manifest.dense[name], dense_key(name)
        if key not in self._differing:
            return node
        if self._own_entries is not None and name not in self._replicated:
            return self._own_entries.get(key, node)
        if name.endswith("_extra_state") and self._strict:
            raise self._world_size_error(name, "pass strict=False to give every rank that of rank 0")
        # Buffers, such as a batch norm's statistics, are rank 0's under DDP too.
        if name.endswith("_extra_state") or name in self._model_state.parameters.values():
            self._from_rank_0.append(name)
        return node

    def pick_optimizer(self, stateful: object, index: int) -> Json:
        """Returns the JSON for this rank's version of the manifest's `index`-th object, or else rank 0's.

        Per-rank state from another world size raises `CheckpointError`, unless the object is an optimizer.
        """
        saved, key = self._reader.manifest.optimizers[index], self._optimizer_keys[index]
        if key not in self._differing:
            return saved["state"]
        follows_model = isinstance(stateful, Optimizer)
        if self._own_entries is not None and not (follows_model and set(saved["trains"]) <= self._replicated):
            return self._own_entries.get(key, saved["state"])
        if not follows_model:
            raise self._world_size_error(f"the state of {saved['class']}", "leave it out of this call")
        self._from_rank_0.append(f"the state of {saved['class']}")
        return saved["state"]

    def warn_of_replaced_entries(self) -> None:
        """Warns of the entries that differed between the ranks and were replaced by rank 0's."""
        if self._from_rank_0:
            warnings.warn(
                f"the ranks that saved {self._reader.path} had not kept these in step, and every rank now "
                f"gets those of rank 0: {', '.join(dict.fromkeys(self._from_rank_0))}",
                stacklevel=3,
            )

    def _world_size_error(self, what: str, advice: str) -> CheckpointError:
        """Returns the error for per-rank state that cannot be loaded at another world size."""
        saved = len(self._reader.manifest.by_rank)
        return CheckpointError(
            f"{what} differs between the {saved} ranks that saved {self._reader.path}, so it cannot be "
            f"loaded on {self._ranks.size}; load on {saved} ranks, or {advice}"
        )
