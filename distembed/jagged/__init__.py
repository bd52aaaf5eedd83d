"""The containers that batches and results travel in, with TorchRec's names and methods."""

from distembed.jagged.jagged_tensor import JaggedTensor
from distembed.jagged.keyed_jagged_tensor import KeyedJaggedTensor, is_batch
from distembed.jagged.keyed_tensor import KeyedTensor

__all__ = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "is_batch"]
