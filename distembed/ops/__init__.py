"""Building blocks that are useful by themselves, with FBGEMM's names and arguments where it has them.

The ops on one process's tensors also work on meta tensors and can be exported, unless they say otherwise.
"""

from distembed.inference.merge import (
    all_to_one_device,
    merge_pooled_embeddings,
    permute_pooled_embs,
    sum_reduce_to_one,
)
from distembed.ops.all_to_all import all_to_all_pooled
from distembed.ops.jagged import (
    asynchronous_complete_cumsum,
    dense_to_jagged,
    jagged_2d_to_dense,
    jagged_to_padded_dense,
)
from distembed.ops.remap import pruned_array_lookup, pruned_hashmap_insert, pruned_hashmap_lookup
from distembed.ops.variable_batch import generate_vbe_metadata

__all__ = [
    "all_to_all_pooled",
    "all_to_one_device",
    "asynchronous_complete_cumsum",
    "dense_to_jagged",
    "generate_vbe_metadata",
    "jagged_2d_to_dense",
    "jagged_to_padded_dense",
    "merge_pooled_embeddings",
    "permute_pooled_embs",
    "pruned_array_lookup",
    "pruned_hashmap_insert",
    "pruned_hashmap_lookup",
    "sum_reduce_to_one",
]
