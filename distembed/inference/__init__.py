"""Inference copies of a model: quantised, pruned, spread over devices, exported.

Follow a row through `sources` (read), `encoded` (quantised) and `bank` (stored), and an id through
`collection` and `lookups`. Importing this package registers the ops that a fast export holds.
"""

from distembed.inference.exporting import export
from distembed.inference.pruning import keep_masks
from distembed.inference.quantizing import quantize
from distembed.inference.shared import quantize_shared_embeddings
from distembed.inference.spreading import shard_for_inference

__all__ = ["export", "keep_masks", "quantize", "quantize_shared_embeddings", "shard_for_inference"]
