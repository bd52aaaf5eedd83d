"""Converts a TorchRec model's collections to distembed's. `theirs` is always a TorchRec module, and
`mc_module` the managed-collision module that maps one table's raw ids to rows. Classes are recognised by
name, so torchrec is not imported.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from distembed.modules import EmbeddingBagCollection, EmbeddingCollection
from distembed.modules.position_weighted import PositionWeightedCollection
from distembed.modules.shard import set_starting_rows
from distembed.table.by_id import ids_without_room
from distembed.tables import DATA_TYPES, Dynamic, TableConfig, adopt

_HOME = "torchrec.modules.embedding_modules"
_POOLED, _SEQUENCE = f"{_HOME}.EmbeddingBagCollection", f"{_HOME}.EmbeddingCollection"
_MANAGED_HOME, _MAPS_HOME = "torchrec.modules.mc_embedding_modules", "torchrec.modules.mc_modules"
_MANAGED = (
    f"{_MANAGED_HOME}.ManagedCollisionEmbeddingBagCollection",
    f"{_MANAGED_HOME}.ManagedCollisionEmbeddingCollection",
)
_PROCESSED = "torchrec.modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection"
_POSITION_WEIGHTS = "torchrec.modules.feature_processor_.PositionWeightedModule"
_EVICT = {f"{_MAPS_HOME}.LRU_EvictionPolicy": "lru", f"{_MAPS_HOME}.LFU_EvictionPolicy": "lfu"}
_FREE_SLOT = torch.iinfo(torch.int64).max  # among a managed-collision module's ids

# Why a module cannot move, by the start of the name of its class or of a base class. The first match counts.
_REFUSED = {
    "torchrec.distributed.": "convert the model before it is sharded, then load a checkpoint of the weights",
    "torchrec.quant.": "convert the float model, then use distembed.quantize",
    "torchrec.modules.fused_embedding_modules.": "use a plain collection with distembed.optim",
    "torchrec.modules.fp_embedding_modules.": "run the feature processors before a weighted collection",
    f"{_MANAGED_HOME}.": "what a subclass adds would be lost; use a collection with dynamic tables",
    "torchrec.modules.itep_embedding_modules.": "prune after training, with distembed.quantize(keep=...)",
    "torchrec.modules.pec_embedding_modules.": "use the collection that it wraps",
    "torchrec.modules.debug_embedding_modules.": "use a plain collection",
    f"{_HOME}.": "what a subclass adds would be lost; derive it from distembed's collection instead",
}
_LOOKUP_DEFAULTS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ManagedCollection(nn.Module):
    """Replaces TorchRec's managed-collision collection, with the same `forward` signature and attribute
    names. It wraps a collection of dynamic tables, which take the raw ids.
    """

    def __init__(self, collection: EmbeddingBagCollection | EmbeddingCollection) -> None:
        super().__init__()
        self._embedding_module = collection

    @property
    def _embedding_collection(self) -> nn.Module:
        """The wrapped collection, under the name that TorchRec gives it."""
        return self._embedding_module

    _embedding_bag_collection = _embedding_collection

    def forward(self, features: Any, mutate_miss_lengths: bool = True) -> tuple[Any, None]:
        """Returns the embeddings and None for the remapped features. `mutate_miss_lengths` has no effect."""
        return self._embedding_module(features), None


def from_torchrec(model: nn.Module) -> nn.Module:
    """Replaces TorchRec's collections in a model with distembed's, in place.

    The new collections hold the same parameters. So nothing is copied, frozen and tied tables stay so, meta
    tables stay on the meta device, and an optimizer that was already built keeps working. Managed-collision
    tables become dynamic ones, which get their ids and rows in `shard`. Position weights stay dense
    parameters. A collection with no tables is left as it is.

    Args:
        model: A TorchRec collection, or a module that holds some, before `DistributedModelParallel` and
            `apply_optimizer_in_backward`.

    Returns:
        The model to use: `model` itself, unless it is a collection.

    Raises:
        ValueError: Something cannot be kept. The model is then as it was.

    Example:
        model = de.shard(de.from_torchrec(DLRM(...)))
    """
    plain: dict[str, nn.Module] = {}
    managed: dict[str, nn.Module] = {}
    processed: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if _is_empty_collection(module):
            continue
        if _qualified_name(type(module)) in _MANAGED:
            managed[path] = module
        elif _qualified_name(type(module)) == _PROCESSED:
            processed[path] = module
        elif _qualified_name(type(module)) not in (_POOLED, _SEQUENCE):
            _check_convertible(module, path)
        elif not any(_is_inside(path, outer) for outer in managed):
            plain[path] = module
    _check_not_shared(model, managed)
    position_weighted = {module._embedding_bag_collection for module in processed.values()}
    collections = {
        module: _convert_collection(module, module in position_weighted)
        for module in dict.fromkeys(plain.values())
    }
    converted: dict[nn.Module, nn.Module] = {
        module: _convert_managed(module) for module in dict.fromkeys(managed.values())
    }
    for theirs in dict.fromkeys(processed.values()):
        converted[theirs] = _convert_position_weighted(theirs, collections[theirs._embedding_bag_collection])
    for theirs, ours in collections.items():
        converted[theirs] = ours
        for table in ours.configs:
            if (weight := ours.tables[table.name].weight).dtype != table.dtype:  # only on the meta device
                weight.data = weight.data.to(table.dtype)
    if model in converted:
        return converted[model]
    for path, module in (plain | managed | processed).items():
        model.set_submodule(path, converted[module])
    return model


def _qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _is_empty_collection(module: Any) -> bool:
    """Whether this is a TorchRec collection with no tables, which has nothing to convert."""
    inner = module._embedding_module if _qualified_name(type(module)) in _MANAGED else module
    inner = module._embedding_bag_collection if _qualified_name(type(module)) == _PROCESSED else inner
    return _qualified_name(type(inner)) in (_POOLED, _SEQUENCE) and not _configs_and_modules(inner)[0]


def _check_convertible(module: nn.Module, path: str) -> None:
    """Raises `ValueError` with advice if the module is of a TorchRec class that cannot be converted."""
    for start, advice in _REFUSED.items():
        if any(_qualified_name(base).startswith(start) for base in type(module).__mro__):
            raise ValueError(f"{path or 'the model'}: {type(module).__name__} is not supported; {advice}")


def _is_inside(path: str, outer: str) -> bool:
    """Whether the module path `path` lies below `outer`."""
    return not outer or path.startswith(f"{outer}.")


def _configs_and_modules(theirs: Any) -> tuple[list[Any], Any]:
    """Returns a TorchRec collection's configs, and its `nn.Embedding` or `nn.EmbeddingBag` by table name."""
    if _qualified_name(type(theirs)) == _POOLED:
        return theirs.embedding_bag_configs(), theirs.embedding_bags
    return theirs.embedding_configs(), theirs.embeddings


def _check_no_hooks(theirs: nn.Module, tables: list[str]) -> None:
    if any(getattr(module, hooks) for module in theirs.modules() for hooks in _HOOKS):
        raise ValueError(f"tables {tables} have module hooks; register them after from_torchrec")


def _collection_like(theirs: Any, tables: list[Any]) -> EmbeddingBagCollection | EmbeddingCollection:
    """Returns a distembed collection of `tables` on the meta device, with the kind and flags of `theirs`."""
    if _qualified_name(type(theirs)) == _POOLED:
        return EmbeddingBagCollection(tables, theirs.is_weighted(), device="meta")
    return EmbeddingCollection(tables, device="meta", need_indices=theirs.need_indices())


def _convert_collection(
    theirs: Any, is_position_weighted: bool
) -> EmbeddingBagCollection | EmbeddingCollection:
    """Returns a distembed collection that shares the parameters of an unwrapped TorchRec collection."""
    configs, embeddings = _configs_and_modules(theirs)
    if (
        is_position_weighted
    ):  # our ids are weighted before they are routed, so their positions need not travel
        configs = [replace(config, need_pos=False) for config in configs]
    _check_no_hooks(theirs, list(embeddings))
    ours = _collection_like(theirs, [_convert_config(config, embeddings[config.name]) for config in configs])
    for table, config in zip(ours.configs, configs, strict=True):
        ours.tables[table.name].weight = embeddings[table.name].weight
        table.init_fn = adopt(config).init_fn  # for `reset_parameters`
    return ours.train(theirs.training)


def _convert_config(config: Any, embedding: Any) -> TableConfig:
    """Converts a TorchRec table config, taking the dtype from the weight of the table's torch module.

    Raises `ValueError` if `embedding` has an unsupported setting, weight or in-backward optimizer.
    """
    table, weight = adopt(config), embedding.weight
    shape, configured = (table.num_embeddings, table.embedding_dim), table.dtype
    for setting, default in _LOOKUP_DEFAULTS.items():
        if (value := getattr(embedding, setting)) != default:
            raise ValueError(f"table {table.name!r}: {setting}={value!r} is not supported")
    if hasattr(weight, "_optimizer_classes"):
        raise ValueError(
            f"table {table.name!r} has an optimizer from apply_optimizer_in_backward; leave that call out, "
            "and give in_backward=True to an optimizer from distembed.optim after distembed.shard"
        )
    if not isinstance(weight, nn.Parameter) or weight.shape != shape or weight.dtype not in DATA_TYPES:
        raise ValueError(
            f"table {table.name!r}: the weight is a {weight.dtype} {type(weight).__name__} of shape "
            f"{tuple(weight.shape)}, expected a float32, float16 or bfloat16 Parameter of shape {shape}"
        )
    # TorchRec holds a BF16 table in float16 until it is sharded. Values that exist keep their format.
    if not (weight.is_meta and configured == torch.bfloat16):
        table.data_type = DATA_TYPES[weight.dtype]
    if not weight.is_meta:
        table.init_fn = None  # it has run already
    return table


def _convert_position_weighted(theirs: Any, collection: nn.Module) -> PositionWeightedCollection:
    """Wraps our `collection` with the position weights of TorchRec's feature-processed collection."""
    processors, tables = theirs._feature_processors, list(theirs._embedding_bag_collection.embedding_bags)
    _check_no_hooks(theirs, tables)
    by_module = isinstance(processors, nn.ModuleDict)
    for each in processors.values() if by_module else [processors]:
        if _qualified_name(type(each)) != _POSITION_WEIGHTS + ("" if by_module else "Collection"):
            raise ValueError(
                f"tables {tables}: {type(each).__name__} is not supported, only TorchRec's position weights; "
                "run the feature processors before a weighted collection"
            )
        if each._pre_processed:
            raise ValueError(
                f"tables {tables}: pre_process_input has been called, so a batch's weights hold positions; "
                "convert the model before it is sharded"
            )
    if by_module:
        weights = {key: each.position_weight for key, each in processors.items()}
    else:
        weights = dict(processors.position_weights.items())
    # TorchRec's sharding gives values to those on the meta device, but `shard` leaves dense parameters alone.
    made = {
        weight: nn.Parameter(torch.ones_like(weight, device="cpu"), weight.requires_grad)
        for weight in weights.values()
        if weight.is_meta
    }
    weights = {key: made.get(weight, weight) for key, weight in weights.items()}
    return PositionWeightedCollection(collection, weights, by_module).train(theirs.training)


def _check_not_shared(model: nn.Module, managed: dict[str, nn.Module]) -> None:
    """Raises `ValueError` if the model also holds a submodule or parameter of a managed-collision collection
    under another path, where it would not be converted. `managed` has those collections by path.
    """
    held = [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]
    for theirs in dict.fromkeys(managed.values()):
        paths = [path for path, module in managed.items() if module is theirs]
        parts = {id(part) for part in (*theirs.modules(), *theirs.parameters()) if part is not theirs}
        for path, part in held:
            if id(part) in parts and not any(_is_inside(path, outer) for outer in paths):
                raise ValueError(
                    f"{path} is also a part of the managed-collision collection {paths[0]}, and would not "
                    "follow its dynamic tables; let that collection alone hold it"
                )


def _convert_managed(theirs: Any) -> ManagedCollection:
    """Converts a managed-collision collection to dynamic tables, which get its ids and rows in `shard`."""
    inner = theirs._embedding_module
    configs, embeddings = _configs_and_modules(inner)
    _check_no_hooks(theirs, list(embeddings))
    _check_managed(theirs, configs)
    mc_modules = theirs._managed_collision_collection._managed_collision_modules
    ours = _collection_like(
        inner,
        [
            _convert_to_dynamic_config(config, embeddings[config.name], mc_modules[config.name])
            for config in configs
        ],
    )
    for table in ours.configs:
        module, weight = ours.tables[table.name], embeddings[table.name].weight
        empty = weight.new_empty(table.unsharded_shape, dtype=table.dtype)
        module.weight = nn.Parameter(empty, weight.requires_grad)
        ids, row_numbers = _mapped_ids_and_rows(mc_modules[table.name])
        if len(ids):
            _check_ids_fit(table, ids, weight)
            set_starting_rows(module, ids.to(weight.device), weight.detach()[row_numbers])
    converted = ManagedCollection(ours.train(inner.training))
    converted.training = theirs.training
    return converted


def _check_managed(theirs: Any, configs: list[Any]) -> None:
    """Raises `ValueError` if a managed-collision collection uses something that dynamic tables lack, such as
    returning row numbers or sharing a feature or weight between tables.
    """
    inner, mc_modules = theirs._embedding_module, theirs._managed_collision_collection
    names = [config.name for config in configs]
    features = [feature for config in configs for feature in config.feature_names]
    no_row_numbers = "is not supported, since dynamic tables show no row numbers; set it to False"
    if _qualified_name(type(mc_modules)) != f"{_MAPS_HOME}.ManagedCollisionCollection":
        fault = f"{type(mc_modules).__name__} is not supported, expected a ManagedCollisionCollection"
    elif theirs._return_remapped_features:
        fault = f"return_remapped_features=True {no_row_numbers}"
    elif _qualified_name(type(inner)) == _SEQUENCE and inner.need_indices():
        fault = f"need_indices=True {no_row_numbers}"
    elif list(mc_modules._managed_collision_modules) != names:
        # TorchRec pairs them with tables by position until it is sharded, and by name afterwards.
        order = list(mc_modules._managed_collision_modules)
        fault = f"the managed-collision modules are {order}; list them as the tables are"
    elif len(set(features)) < len(features):
        fault = "two of them read one feature, which TorchRec maps to one row number; give each its own key"
    elif len(list(inner.parameters())) < len(names):
        fault = "two of them share a weight; list their features in one table"
    else:
        return
    raise ValueError(f"tables {names}: {fault}")


def _convert_to_dynamic_config(config: Any, embedding: Any, mc_module: Any) -> TableConfig:
    """Returns the dynamic config for a managed-collision table. It has twice the rows, since some hashed
    buckets overflow once a table is three quarters full."""
    table = _convert_config(config, embedding)
    return replace(
        table,
        num_embeddings=2 * table.num_embeddings,
        weight_init_min=table.get_weight_init_min(),  # whose default would follow the capacity
        weight_init_max=table.get_weight_init_max(),
        init_fn=adopt(config).init_fn,  # raises if there is one: it could not give new ids their rows
        dynamic=_convert_eviction_policy(table.name, mc_module),
    )


def _convert_eviction_policy(table: str, mc_module: Any) -> Dynamic:
    """Returns the `Dynamic` settings that match a managed-collision module, or raises `ValueError`."""
    if _qualified_name(type(mc_module)) != f"{_MAPS_HOME}.MCHManagedCollisionModule":
        raise ValueError(
            f"table {table!r}: {type(mc_module).__name__} is not supported, only MCHManagedCollisionModule; "
            "give the table dynamic=distembed.Dynamic(), and fill it with distembed.write_rows"
        )
    policy = mc_module._eviction_policy
    if mc_module._input_hash_func is not None:
        fault = "input_hash_func is not supported; set it to None, and hash the ids before the collection"
    elif mc_module._output_global_offset:
        fault = "output_global_offset is not supported; convert the model before it is sharded"
    elif _qualified_name(type(policy)) not in _EVICT:
        fault = (
            f"{type(policy).__name__} is not supported; build the model with LRU_EvictionPolicy or "
            "LFU_EvictionPolicy, and load this one's state_dict into it with strict=False"
        )
    elif policy._threshold_filtering_func is not None:
        fault = "threshold_filtering_func is not supported; set it to None, or see Dynamic's admit_after"
    elif getattr(policy, "_decay_exponent", 1) <= 0:  # all others give the same order
        fault = f"decay_exponent={policy._decay_exponent} is not supported, expected a positive one"
    else:
        return Dynamic(evict=_EVICT[_qualified_name(type(policy))])
    raise ValueError(f"table {table!r}: {fault}")


def _mapped_ids_and_rows(mc_module: Any) -> tuple[Tensor, Tensor]:
    """Returns the raw ids that have a row, and their row numbers, on the CPU."""
    ids, row_numbers = mc_module._mch_sorted_raw_ids, mc_module._mch_remapped_ids_mapping
    if ids.is_meta:
        ids = row_numbers = torch.empty(0, dtype=torch.int64, device="cpu")
    held = ids != _FREE_SLOT
    return ids[held].cpu(), row_numbers[held].cpu()


def _check_ids_fit(table: TableConfig, ids: Tensor, weight: Tensor) -> None:
    """Raises `ValueError` if the ids' rows are on the meta device, or the table cannot hold them all."""
    if weight.is_meta:
        raise ValueError(
            f"table {table.name!r} has {len(ids)} ids, but their rows are on the meta device; load them first"
        )
    if left := ids_without_room(ids, table.num_embeddings):
        raise ValueError(
            f"table {table.name!r}: {left} of its ids find no room in their buckets, even in twice the rows; "
            "build a dynamic table of another size, and fill it with distembed.write_rows"
        )
