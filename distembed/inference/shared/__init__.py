"""One group-quantised buffer under a model's tied input embedding and output layer."""

from distembed.inference.shared.portable import PORTABLE
from distembed.inference.shared.replace import quantize_shared_embeddings

__all__ = ["PORTABLE", "quantize_shared_embeddings"]
