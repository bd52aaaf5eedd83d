"""`quantize_shared_embeddings`: replaces a language model's tied layers with those of `shared_modules`. A
*tie* is a pair `(embeddings, linear layers)` that all hold the same weight matrix.
"""

import inspect
import operator
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distembed.inference.shared_modules import PackedLayer, SharedEmbedding, SharedLinear, pack
from distembed_kernels.panels import Layout

Model = TypeVar("Model", bound=nn.Module)
Pairs = Mapping[str, str] | Iterable[tuple[str, str]]
Tie = tuple[list[nn.Embedding], list[nn.Linear]]  # layers that hold one matrix


def quantize_shared_embeddings(
    model: Model, bits: int = 4, *, group_size: int = 32, symmetric: bool = False, pairs: Pairs | None = None
) -> Model:
    """Quantises a language model's tied `nn.Embedding` and `nn.Linear` to one packed buffer, in place.

    Neither of the new modules ever holds the whole matrix in float. A value takes `bits + 40 / group_size`
    bits, or `bits + 32 / group_size` when symmetric. Few bits can cost much accuracy, so check the model's
    perplexity.

    Args:
        model: The model. If this call raises, it is unchanged.
        bits: Bits per value, 1 to 8.
        group_size: How many values of a row share a scale: a multiple of 16 that divides the width. Pass the
            width for one scale per row.
        symmetric: Whether to store no zero points. At 1 bit this rounds every value to 0, and warns.
        pairs: The layers to replace, as `{embedding name: linear name}` or a list of such tuples. Pairs with
            a layer in common share one buffer. By default, layers with equal shapes and values are paired.

    Returns:
        `model`.

    Raises:
        ValueError: A layer matches two others, has behaviour that would be lost, or has a weight that is not
            finite.

    Example:
        >>> embed, head = torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000)
        >>> head.weight = embed.weight
        >>> small = de.quantize_shared_embeddings(torch.nn.Sequential(embed, head), bits=8)
        >>> small(torch.tensor([[3, 1, 4]])).shape
        torch.Size([1, 3, 1000])
    """
    options = operator.index(bits), operator.index(group_size), bool(symmetric)
    ties = _find_ties(model) if pairs is None else _ties_from_pairs(model, pairs)
    if not ties and not _packed_layers(model):
        warnings.warn("nothing was quantised: found no tied nn.Embedding and nn.Linear", stacklevel=2)
    if symmetric and bits == 1:
        warnings.warn("at 1 bit the symmetric rule rounds every value to 0", stacklevel=2)
    swaps = [swap for tie in ties for swap in _quantize_tie(model, tie, *options)]
    for name, module in swaps:
        model.set_submodule(name, module)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and _packed_layers(module):
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)
    return model


def _packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    """Returns the model's quantised embedding and linear layers, by path."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, PackedLayer)}


def _save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls Hugging Face's `save_pretrained`, with each quantised layer saved as a dequantised `weight`.

    `from_pretrained` builds float layers, and would leave those that the file lacks random.
    """
    save = type(model).save_pretrained  # type: ignore[attr-defined]
    call = inspect.signature(save).bind(model, *args, **kwargs)
    if "state_dict" not in call.signature.parameters:
        raise TypeError(
            f"{type(model).__name__}.save_pretrained cannot hold a quantised shared embedding; save the "
            "model before quantising it, or use torch.save(model.state_dict(), path)"
        )
    given = call.arguments.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    weights: dict[str, Tensor] = {}  # by original parameter, so that what was tied is saved as tied
    for name, layer in _packed_layers(model).items():
        if layer.tied_to not in weights:
            weights[layer.tied_to] = layer.unpack()
        state.pop(f"{name}.packed", None)
        state[f"{name}.weight"] = weights[layer.tied_to]
    call.arguments["state_dict"] = state
    return save(*call.args, **call.kwargs)


def _quantize_tie(
    model: nn.Module, tie: Tie, bits: int, group_size: int, symmetric: bool
) -> list[tuple[str, nn.Module]]:
    """Quantises a tie's matrix, and returns `(path, new module)` for each of its layers.

    The first embedding owns the buffer. Raises `ValueError` if a layer or its weight cannot be converted.
    """
    embeddings, linears = (_paths_of(model, layers) for layers in tie)
    for name, layer in (*embeddings, *linears):
        if problem := _why_unsupported(layer):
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
    first_holder: dict[Tensor, str] = {}
    for module, (_, old) in zip(modules, embeddings + linears, strict=True):
        module.tied_to = first_holder.setdefault(old.weight, module.name)
    return [(module.name, module) for module in modules]


def _paths_of(model: nn.Module, layers: list[Model]) -> list[tuple[str, Model]]:
    """Returns `(path, layer)` for each of `layers`, once for every parent attribute that holds it."""
    return [
        (f"{path}.{attribute}" if path else attribute, layer)
        for path, parent in model.named_modules()
        for attribute, child in parent._modules.items()
        for layer in layers
        if child is layer
    ]


def _why_unsupported(layer: nn.Embedding | nn.Linear) -> str | None:
    """Returns why a layer cannot be replaced, or None. Options that affect only gradients are allowed."""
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


def _find_ties(model: nn.Module) -> list[Tie]:
    """Finds the embeddings and linear layers that hold the same matrix. Raises `ValueError` if ambiguous.

    Embeddings that share one parameter, as in encoder-decoder models, count as one.
    """
    names = {module: name for name, module in model.named_modules()}
    tables: dict[Tensor, list[nn.Embedding]] = {}
    for module in names:
        if isinstance(module, nn.Embedding):
            tables.setdefault(module.weight, []).append(module)
    linears = [module for module in names if isinstance(module, nn.Linear)]
    ties: list[Tie] = []
    for weight, embeddings in tables.items():
        heads = [linear for linear in linears if _same_matrix(weight, linear.weight)]
        rivals = [others[0] for others, taken in ties if taken[0] in heads]
        if len(heads) > 1 or rivals:
            found = ", ".join(repr(names[module]) for module in (*rivals, embeddings[0], *heads))
            raise ValueError(
                f"ambiguous: {found} hold the same matrix; name those to replace, "
                "as in pairs=[(embedding, linear), ...]"
            )
        if heads:
            ties.append((embeddings, heads))
    return ties


def _ties_from_pairs(model: nn.Module, pairs: Pairs) -> list[Tie]:
    """Returns the ties in `pairs`, merging pairs that share a layer. Raises `ValueError` for a bad pair."""
    modules = dict(model.named_modules(remove_duplicate=False))
    ties: list[Tie] = []
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if isinstance(pair, str) or len(pair) != 2:
            raise ValueError(f"pairs: expected (embedding name, linear name), found {pair!r}")
        embedding, linear = modules.get(pair[0]), modules.get(pair[1])
        if not isinstance(embedding, nn.Embedding):
            raise ValueError(
                f"pairs: expected an nn.Embedding at {pair[0]!r}, found {_class_name(embedding)}"
            )
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"pairs: expected an nn.Linear at {pair[1]!r}, found {_class_name(linear)}")
        if not _same_matrix(embedding.weight, linear.weight):
            raise ValueError(
                f"pairs: {pair[0]!r} {list(embedding.weight.shape)} and {pair[1]!r} "
                f"{list(linear.weight.shape)} must hold the same values on one device"
            )
        embeddings, linears = [embedding], [linear]
        for tie in [tie for tie in ties if embedding in tie[0] or linear in tie[1]]:
            ties.remove(tie)
            embeddings, linears = tie[0] + embeddings, tie[1] + linears
        ties.append((list(dict.fromkeys(embeddings)), list(dict.fromkeys(linears))))
    return ties


def _class_name(module: nn.Module | None) -> str:
    """Returns a module's class name, or "no module", for an error message."""
    return "no module" if module is None else type(module).__name__


@torch.no_grad()
def _same_matrix(first: Tensor, second: Tensor) -> bool:
    """Returns whether two weights are one tensor, or have the same shape, device and `allclose` values."""
    if first is second:
        return True
    if nn.parameter.is_lazy(second) or first.shape != second.shape:
        return False
    if first.device != second.device or first.is_meta:
        return False
    # In slices: `allclose` makes several temporaries, and most candidates differ in their first rows.
    slices = zip(first.split(1024), second.split(1024), strict=True)
    return all(torch.allclose(a.float(), b.float(), equal_nan=True) for a, b in slices)
