"""Lets `torch.load` open the whole models that version 0.1 pickled, whose classes have since moved."""

import sys
from types import ModuleType
from typing import Any

from distembed.inference import packed_tables, shared_modules
from distembed.lookup.local import UnshardedLookup
from distembed.lookup.spec import Spec
from distembed.table.initial import Initial


class Discarded:
    """Takes the place of what a collection now derives again when it is unpickled."""

    def __new__(cls, *fields: object) -> "Discarded":
        return super().__new__(cls)


class _OldShard(packed_tables.PackedShard):
    def __setstate__(self, state: dict[str, Any]) -> None:
        state["block_table"] = state.pop("lines")
        super().__setstate__(state)
        self.__class__ = packed_tables.PackedShard  # type: ignore[assignment]


_CLASSES: dict[str, dict[str, type]] = {
    "distembed.engine.spec": {"Spec": Spec},
    "distembed.engine.unsharded": {"Unsharded": UnshardedLookup},
    "distembed.storage.initial": {"Initial": Initial},
    "distembed.inference.lookups": dict.fromkeys(("Lookups", "Lane", "Launch"), Discarded),
    "distembed.inference.remapping": {"Remap": packed_tables.IndexRemap},
    "distembed.inference.bank": {
        "Bank": packed_tables.PackedTables,
        "Block": packed_tables.ColumnBlock,
        "Group": packed_tables.ShardGroup,
        "Shard": _OldShard,
    },
    "distembed.inference.shared.modules": {
        "SharedEmbedding": shared_modules.SharedEmbedding,
        "SharedLinear": shared_modules.SharedLinear,
    },
}


def register() -> None:
    """pickle looks a module up in `sys.modules` before it looks for a file. Names in use are left alone."""
    for path, classes in _CLASSES.items():
        module = sys.modules.setdefault(path, ModuleType(path))
        for name, kind in classes.items():
            vars(module).setdefault(name, kind)
