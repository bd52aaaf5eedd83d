"""Wraps a lookup in one custom op, so that `torch.compile` traces neither its checks nor the number of ids.
An op takes no objects, so it gets a *lookup name*: the `Spec` as JSON, after a registry number if it is
sharded.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from distembed.lookup.inputs import Inputs
from distembed.lookup.local import Lookup, UnshardedLookup
from distembed.lookup.spec import Spec
from distembed.modules.autograd import align_grads, run_backward, tables_needing_grad, take_final_rows
from distembed_kernels.registry import define

_SEPARATOR = "\x1f"
_BATCH = (
    "Tensor[] parameters, Tensor? weights, Tensor values, Tensor? lengths, Tensor? offsets, Tensor? inverse,"
    " SymInt[]? strides, str keys, str inverse_keys, str engine"
)
_numbers = itertools.count()
_sharded_lookups: "weakref.WeakValueDictionary[str, Lookup]" = weakref.WeakValueDictionary()


def register_lookup(lookup: Lookup) -> str:
    """Returns the name by which the op finds `lookup`, and registers a sharded one under it."""
    if isinstance(lookup, UnshardedLookup):
        return f":{lookup.spec.to_json()}"
    number = str(next(_numbers))
    _sharded_lookups[number] = lookup
    return f"{number}:{lookup.spec.to_json()}"


def call_op(lookup_name: str, inputs: Inputs, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs the forward op. Returns the flat rows and the three tensors of `Sequences`, empty if pooled."""
    tensors = inputs.weights, inputs.values, inputs.lengths, inputs.offsets, inputs.inverse
    keys = _SEPARATOR.join(inputs.keys), _SEPARATOR.join(inputs.inverse_keys)
    return torch.ops.distembed.collection(parameters, *tensors, inputs.strides, *keys, lookup_name)


@lru_cache(maxsize=256)
def _spec_from_name(lookup_name: str) -> Spec:
    return Spec.from_json(lookup_name.partition(":")[2])


def _inputs_from_arguments(*arguments: Any) -> Inputs:
    """Rebuilds `Inputs` from the op's arguments after `parameters`."""
    weights, values, lengths, offsets, inverse, strides, keys, inverse_keys, _ = arguments
    keys, inverse_keys = (tuple(text.split(_SEPARATOR)) if text else () for text in (keys, inverse_keys))
    return Inputs(keys, values, lengths, offsets, weights, strides and tuple(strides), inverse_keys, inverse)


@lru_cache(maxsize=256)
def _unsharded_lookup(lookup_name: str) -> Lookup:
    """Returns an `UnshardedLookup` for the `Spec` in a lookup's name."""
    return UnshardedLookup(_spec_from_name(lookup_name))


def _lookup_from_name(lookup_name: str) -> Lookup:
    """Returns the lookup that `register_lookup` gave this name."""
    number = lookup_name.partition(":")[0]
    return _sharded_lookups[number] if number else _unsharded_lookup(lookup_name)


def _fake_forward(parameters: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """Returns empty tensors with the shapes of the results of `collection`, for tracing."""
    spec, inputs = _spec_from_name(arguments[-1]), _inputs_from_arguments(*arguments)
    new, cuts = inputs.values.new_empty, inputs.lengths_or_offsets
    if not spec.pooled:
        sizes: list[Any]
        given = cuts.numel() - (inputs.lengths is None)
        if isinstance(given, int) and given == 1 and inputs.inverse is None:  # one bag holds all the ids
            count, features = inputs.values.numel(), len(spec.features)
            sizes = [count * sum(spec.feature_widths), features, count * features]
        else:
            sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(3)]
        floats, bags, ids = sizes
        lengths_dtype = cuts.dtype
        counts = new((2, len(spec.features)), dtype=torch.int64, device="cpu")
        return (
            new(floats, dtype=spec.output_dtype),
            new(bags, dtype=lengths_dtype),
            new(ids, dtype=torch.int64),
            counts,
        )
    samples: Any
    if inputs.inverse is not None:
        samples = inputs.inverse.shape[-1]
    elif inputs.strides is not None:
        samples = dict(zip(inputs.keys, inputs.strides, strict=False)).get(spec.features[0].key, 0)
    else:
        samples = (cuts.numel() - (inputs.lengths is None)) // max(1, len(inputs.keys))
    return new(samples * sum(spec.feature_widths), dtype=spec.output_dtype), *(
        new(0, dtype=torch.int64) for _ in range(3)
    )


@define(f"collection({_BATCH}) -> (Tensor, Tensor, Tensor, Tensor)", _fake_forward)
def collection(parameters: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """The forward op, which looks a batch up. `_BATCH` lists its arguments, and `call_op` its results."""
    call = _lookup_from_name(arguments[-1]).start(
        _inputs_from_arguments(*arguments), parameters, copy_inputs=False
    )
    output = call.forward(parameters, differentiable=False)  # no later step could name this batch
    flat = take_final_rows(output).view(-1)
    if call.batch.sequences is None:
        return flat, *(flat.new_empty(0, dtype=torch.int64) for _ in range(3))
    lengths, ids, counts = call.batch.sequences
    return flat, lengths, ids.long(), counts


def _fake_backward(
    token: Tensor, grad: Tensor, wanted: list[bool], parameters: Sequence[Tensor], weights: Any, *_: Any
) -> list[Tensor]:
    """Returns empty tensors with the shapes of the `wanted` gradients, for tracing."""
    return [
        each.new_empty(each.shape) for each, want in zip((weights, *parameters), wanted, strict=True) if want
    ]


@define(
    f"collection_backward(Tensor token, Tensor grad, bool[] wanted, {_BATCH}) -> Tensor[]", _fake_backward
)
def collection_backward(
    token: Tensor, grad: Tensor, wanted: list[bool], parameters: Sequence[Tensor], *arguments: Any
) -> list[Tensor]:
    """The backward op, which routes the batch again and returns the gradients that are `wanted`.

    `wanted` has a flag for the per-sample weights, and then for each parameter. A sharded table stores its
    gradient until `step()`, and an empty tensor is returned in its place. `token` keeps a compiler from
    merging equal calls.
    """
    lookup, inputs = _lookup_from_name(arguments[-1]), _inputs_from_arguments(*arguments)
    if inputs.weights is not None:  # `requires_grad` tells the other ranks that the weights learn
        inputs = inputs._replace(weights=inputs.weights.detach().requires_grad_(wanted[0]))
    trainable_mask = sum(want << number for want, number in zip(wanted[1:], lookup.numbers, strict=True))
    trainable_mask = (
        trainable_mask if lookup.tables is None else tables_needing_grad(lookup.tables, trainable_mask)
    )
    output = lookup.start(inputs, parameters, copy_inputs=True).output_for_backward(parameters)
    grads = align_grads(run_backward(output, grad, trainable_mask, wanted[0]), wanted)
    results = zip(grads, (arguments[0], *parameters), wanted, strict=True)
    return [torch.empty_like(like) if found is None else found for found, like, want in results if want]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    parameters, weights, *rest = inputs
    ctx.wanted = [each is not None and each.requires_grad for each in (weights, *parameters)]
    ctx.save_for_backward(weights, *rest[:4], *parameters)
    ctx.rest = rest[4:]


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors  # a checkpoint unpacks them only once
    tensors, parameters = saved[:5], saved[5:]
    # A compiler never merges these, so two equal calls both leave their gradients.
    token = torch.empty(0, device=grad.device)
    grads = align_grads(
        collection_backward(token, grad, ctx.wanted, parameters, *tensors, *ctx.rest), ctx.wanted
    )
    return grads[1:], grads[0], *[None] * 8


torch.fx.node.has_side_effect(collection_backward)  # a compiler cannot see the pending gradients
torch.library.register_autograd("distembed::collection", _backward, setup_context=_setup_context)
