"""Sharded embedding tables for PyTorch."""

from importlib import import_module
from typing import Any

_HOMES = {
    "errors": "CheckpointError InputError PlanError",
    "tables": "DataType EmbeddingBagConfig EmbeddingConfig PoolingType",
    "jagged": "JaggedTensor KeyedJaggedTensor KeyedTensor",
    "planning": "SSD Grid Host Plan Topology plan",
    "modules": "EmbeddingBagCollection EmbeddingCollection full_state_dict load_full_state_dict "
    "shard share_tables",
    "checkpoint": "load save",
    "inference": "export keep_masks quantize shard_for_inference",
    "inference.shared": "quantize_shared_embeddings",
    "interop": "from_torchrec",
}


def __getattr__(name: str) -> Any:
    if name in ("flags", "ops", "optim"):
        return import_module(f"distembed.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"distembed.{home}"), name)
    raise AttributeError(f"module 'distembed' has no attribute {name!r}")
