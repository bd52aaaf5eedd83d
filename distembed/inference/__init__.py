"""Inference copies of a model: quantised, pruned, spread over one process's devices, updated and exported.

`quantizing` makes a copy. Its rows are read and quantised by `encoding`, and stored by `packed_tables`. A
batch goes through `collection` and `lookups`. `updating` changes a copy while it serves, under the lock in
`gate`.

`exporting` traces a copy. For a file that needs only torch it first swaps in the modules of `portable`.

Importing this package registers the ops that an export with `portable=False` calls.
"""

from distembed.inference.exporting import export
from distembed.inference.pruning import keep_masks
from distembed.inference.quantizing import quantize
from distembed.inference.sharding import shard_for_inference
from distembed.inference.shared_embedding import quantize_shared_embeddings
from distembed.inference.updating import apply_changes, version_of

__all__ = [
    "apply_changes",
    "export",
    "keep_masks",
    "quantize",
    "quantize_shared_embeddings",
    "shard_for_inference",
    "version_of",
]
