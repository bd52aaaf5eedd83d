"""The collections that users call, and sharding them."""

from distembed.modules.bags import EmbeddingBagCollection
from distembed.modules.collection import share_tables
from distembed.modules.conversion import from_torch
from distembed.modules.embedding import Embedding
from distembed.modules.pipeline import pipeline
from distembed.modules.sequences import EmbeddingCollection
from distembed.modules.shard import shard
from distembed.modules.state import full_state_dict, load_full_state_dict

__all__ = [
    "Embedding",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "from_torch",
    "full_state_dict",
    "load_full_state_dict",
    "pipeline",
    "shard",
    "share_tables",
]
