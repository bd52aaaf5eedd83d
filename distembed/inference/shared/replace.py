"""Swaps a model's tied layers for modules over one packed buffer."""

import operator
import warnings
from typing import TypeVar

from torch import nn

from distembed.inference.shared.modules import SharedEmbedding, SharedLinear
from distembed.inference.shared.packing import pack
from distembed.inference.shared.pairing import Pairs, Tie, find_ties, named_ties
from distembed_kernels.panels import Layout

Model = TypeVar("Model", bound=nn.Module)


def quantize_shared_embeddings(
    model: Model, bits: int = 4, *, group_size: int = 32, symmetric: bool = False, pairs: Pairs | None = None
) -> Model:
    """Replaces each tied `nn.Embedding` and `nn.Linear`, in place, with modules over one packed buffer.

    Args:
        model: Returned. If this call raises, it is unchanged.
        bits: Per value, 1 to 8.
        group_size: Values of a row that share a scale: a multiple of 16 that divides the width.
        symmetric: Whether to do without a zero point per group.
        pairs: Embedding name to linear name, as a mapping or as tuples. By default layers are paired by
            equal shape and values.
    """
    options = operator.index(bits), operator.index(group_size), bool(symmetric)
    ties = find_ties(model) if pairs is None else named_ties(model, pairs)
    if not ties:
        warnings.warn("nothing was quantised: found no tied nn.Embedding and nn.Linear", stacklevel=2)
    if symmetric and bits == 1:
        warnings.warn("at 1 bit the symmetric rule rounds every value to 0", stacklevel=2)
    swaps = [swap for tie in ties for swap in _stand_ins(model, tie, *options)]
    for name, module in swaps:
        model.set_submodule(name, module)
    return model


def _stand_ins(
    model: nn.Module, tie: Tie, bits: int, group_size: int, symmetric: bool
) -> list[tuple[str, nn.Module]]:
    """A new module for every place that holds a layer of `tie`. The first embedding owns the buffer."""
    embeddings, linears = (_places(model, layers) for layers in tie)
    for name, layer in (*embeddings, *linears):
        if problem := _unsupported(layer):
            raise ValueError(f"cannot replace {name!r}: {problem}")
    (name, embedding), weight = embeddings[0], tie[1][0].weight
    layout = Layout(weight.shape[0], weight.shape[1], bits, group_size, symmetric)
    try:
        owner = SharedEmbedding(name, pack(weight, layout), layout, embedding)
    except ValueError as error:
        raise ValueError(f"cannot quantise {name!r}: {error}") from None
    modules = [
        owner.train(embedding.training),
        *(SharedEmbedding(name, owner, layout, old).train(old.training) for name, old in embeddings[1:]),
        *(SharedLinear(name, owner, layout, old).train(old.training) for name, old in linears),
    ]
    return [(module.name, module) for module in modules]


def _places(model: nn.Module, layers: list[Model]) -> list[tuple[str, Model]]:
    """One layer may be an attribute of several parents."""
    return [
        (f"{path}.{attribute}" if path else attribute, layer)
        for path, parent in model.named_modules()
        for attribute, child in parent._modules.items()
        for layer in layers
        if child is layer
    ]


def _unsupported(layer: nn.Embedding | nn.Linear) -> str | None:
    """What `layer` does that its stand-in would not. Options that only shape the weight's gradient pass."""
    if "forward" in vars(layer) or type(layer).forward not in (nn.Embedding.forward, nn.Linear.forward):
        return f"{type(layer).__name__} has its own forward"
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    if any(hooks):
        return "its hooks would be lost; register them afterwards"
    if extra := sorted(layer.state_dict().keys() - {"weight", "bias"}):
        return f"its state {extra} would be lost"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites rows as they are read, and packed rows are fixed"
    if type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        return f"expected a plain float weight, found {type(layer.weight).__name__} {layer.weight.dtype}"
    return None
