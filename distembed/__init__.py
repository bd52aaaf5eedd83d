"""Sharded embedding tables for PyTorch."""

from distembed import flags, ops, optim
from distembed.checkpoint import load, save, save_changes
from distembed.cuda_graph import capture
from distembed.errors import CheckpointError, InputError, PlanError
from distembed.inference import (
    apply_changes,
    export,
    keep_masks,
    quantize,
    quantize_shared_embeddings,
    shard_for_inference,
    version_of,
)
from distembed.interop import from_torchrec
from distembed.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from distembed.modules import (
    Embedding,
    EmbeddingBagCollection,
    EmbeddingCollection,
    from_torch,
    full_state_dict,
    load_full_state_dict,
    old_pickles,
    pipeline,
    shard,
    share_tables,
)
from distembed.planning import SSD, Grid, Host, Plan, Topology, plan
from distembed.rows import iter_rows, read_rows, top_k, write_rows
from distembed.tables import DataType, Dynamic, EmbeddingBagConfig, EmbeddingConfig, PoolingType

__version__ = "0.2.0"

__all__ = [
    "SSD",
    "CheckpointError",
    "DataType",
    "Dynamic",
    "Embedding",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "Grid",
    "Host",
    "InputError",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "Plan",
    "PlanError",
    "PoolingType",
    "Topology",
    "apply_changes",
    "capture",
    "export",
    "flags",
    "from_torch",
    "from_torchrec",
    "full_state_dict",
    "iter_rows",
    "keep_masks",
    "load",
    "load_full_state_dict",
    "ops",
    "optim",
    "pipeline",
    "plan",
    "quantize",
    "quantize_shared_embeddings",
    "read_rows",
    "save",
    "save_changes",
    "shard",
    "shard_for_inference",
    "share_tables",
    "top_k",
    "version_of",
    "write_rows",
]

old_pickles.register()
