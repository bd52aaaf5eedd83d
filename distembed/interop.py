"""Moves a TorchRec model onto our collections. Its classes are known by name, so torchrec is not imported."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distembed.modules import EmbeddingBagCollection, EmbeddingCollection
from distembed.tables import TRAINABLE_DTYPES, TableConfig, adopt

_HOME = "torchrec.modules.embedding_modules"
_POOLED, _SEQUENCE = f"{_HOME}.EmbeddingBagCollection", f"{_HOME}.EmbeddingCollection"

# Why a module cannot move, by the start of the name of its class or of a base class. The first match counts.
_REFUSED = {
    "torchrec.distributed.": "convert the model before it is sharded, then load a checkpoint of the weights",
    "torchrec.quant.": "convert the float model, then use distembed.quantize",
    "torchrec.modules.fused_embedding_modules.": "use a plain collection with distembed.optim",
    "torchrec.modules.fp_embedding_modules.": "run the feature processors before a weighted collection",
    "torchrec.modules.mc_embedding_modules.": "map ids to rows before a plain collection",
    "torchrec.modules.itep_embedding_modules.": "prune after training, with distembed.quantize(keep=...)",
    "torchrec.modules.pec_embedding_modules.": "use the collection that it wraps",
    "torchrec.modules.debug_embedding_modules.": "use a plain collection",
    f"{_HOME}.": "what a subclass adds would be lost; derive it from distembed's collection instead",
}
_LOOKUP_DEFAULTS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DATA_TYPES = {dtype: data_type for data_type, dtype in TRAINABLE_DTYPES.items()}


def from_torchrec(model: nn.Module) -> nn.Module:
    """Replaces TorchRec's collections in `model` with ours, in place, and returns the model to use.

    The new collections hold the same parameters, so nothing is copied, frozen and tied tables stay so,
    and an optimizer that was already built keeps working. Whatever cannot be kept raises `ValueError`,
    and then the model is as it was.
    """
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if _class_name(type(module)) in (_POOLED, _SEQUENCE):
            found[path] = module
        else:
            _check_class(module, path)
    converted = {module: _convert(module) for module in dict.fromkeys(found.values())}
    for ours in converted.values():
        for table in ours.configs:
            if (weight := ours.tables[table.name].weight).dtype != table.dtype:  # only on the meta device
                weight.data = weight.data.to(table.dtype)
    if model in converted:
        return converted[model]
    for path, module in found.items():
        model.set_submodule(path, converted[module])
    return model


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _check_class(module: nn.Module, path: str) -> None:
    for start, advice in _REFUSED.items():
        if any(_class_name(base).startswith(start) for base in type(module).__mro__):
            raise ValueError(f"{path or 'the model'}: {type(module).__name__} is not supported; {advice}")


def _convert(theirs: Any) -> EmbeddingBagCollection | EmbeddingCollection:
    pooled = _class_name(type(theirs)) == _POOLED
    lookups = theirs.embedding_bags if pooled else theirs.embeddings
    configs = theirs.embedding_bag_configs() if pooled else theirs.embedding_configs()
    if any(getattr(module, hooks) for module in theirs.modules() for hooks in _HOOKS):
        raise ValueError(f"tables {list(lookups)} have module hooks; register them after from_torchrec")
    tables: list[Any] = [_table(config, lookups[config.name]) for config in configs]
    ours: EmbeddingBagCollection | EmbeddingCollection
    if pooled:
        ours = EmbeddingBagCollection(tables, theirs.is_weighted(), device="meta")
    else:
        ours = EmbeddingCollection(tables, device="meta", need_indices=theirs.need_indices())
    for table, config in zip(ours.configs, configs, strict=True):
        ours.tables[table.name].weight = lookups[table.name].weight
        table.init_fn = adopt(config).init_fn  # for `reset_parameters`
    return ours.train(theirs.training)


def _table(config: Any, lookup: Any) -> TableConfig:
    """The table as it is now, which may not be as it was configured."""
    table, weight = adopt(config), lookup.weight
    shape, configured = (table.num_embeddings, table.embedding_dim), table.dtype
    for setting, default in _LOOKUP_DEFAULTS.items():
        if (value := getattr(lookup, setting)) != default:
            raise ValueError(f"table {table.name!r}: {setting}={value!r} is not supported")
    if hasattr(weight, "_optimizer_classes"):
        raise ValueError(
            f"table {table.name!r} has an optimizer from apply_optimizer_in_backward; leave that call out, "
            "and give in_backward=True to an optimizer from distembed.optim after distembed.shard"
        )
    if not isinstance(weight, nn.Parameter) or weight.shape != shape or weight.dtype not in _DATA_TYPES:
        raise ValueError(
            f"table {table.name!r}: the weight is a {weight.dtype} {type(weight).__name__} of shape "
            f"{tuple(weight.shape)}, expected a float32, float16 or bfloat16 Parameter of shape {shape}"
        )
    # TorchRec holds a BF16 table in float16 until it is sharded. Values that exist keep their format.
    if not (weight.is_meta and configured == torch.bfloat16):
        table.data_type = _DATA_TYPES[weight.dtype]
    if not weight.is_meta:
        table.init_fn = None  # it has run already
    return table
