"""One group-quantised buffer under a model's tied input embedding and output layer."""

from distembed.inference.shared.replace import quantize_shared_embeddings
from distembed_kernels.shared_linear import reference as _linear
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import reference as _lookup
from distembed_kernels.shared_lookup import shared_lookup

# Decompositions into plain torch, for portable exports.
PORTABLE = {shared_lookup: _lookup.shared_lookup, shared_linear: _linear.shared_linear}

__all__ = ["PORTABLE", "quantize_shared_embeddings"]
