"""Inference copies of a model: quantised, pruned, sharded over one process's devices, exported.

Follow a row through `encoding` (read and quantised) and `packed_tables` (stored), and an id through
`collection` and `lookups`. Importing this package registers the ops that a fast export holds.
"""

from distembed.inference.exporting import export
from distembed.inference.pruning import keep_masks
from distembed.inference.quantizing import quantize
from distembed.inference.sharding import shard_for_inference
from distembed.inference.shared_embedding import quantize_shared_embeddings
from distembed.inference.updating import apply_changes
from distembed.inference.versions import version_of

__all__ = [
    "apply_changes",
    "export",
    "keep_masks",
    "quantize",
    "quantize_shared_embeddings",
    "shard_for_inference",
    "version_of",
]
