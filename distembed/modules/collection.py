"""What pooled and sequence collections share: their tables, and the way into the engine."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from distembed.engine.batch import Sequences
from distembed.engine.call import Engine
from distembed.engine.eager import eager, is_exporting
from distembed.engine.exchange import Exchange
from distembed.engine.handle import TableHandle
from distembed.engine.inputs import Inputs
from distembed.engine.prefetch import Prefetched
from distembed.engine.spec import Spec
from distembed.engine.unsharded import Unsharded
from distembed.jagged import is_batch
from distembed.modules import autograd, compiled
from distembed.planning import Plan
from distembed.storage.initial import Initial
from distembed.tables import Collection, TableConfig, adopt
from distembed_kernels.memory import allocate

COUNTERS = (
    "ids_looked_up",
    "skipped_ids",
    "bytes_sent",
    "id_bytes_sent",
    "output_bytes_sent",
    "gradient_bytes_sent",
    "cross_node_output_bytes_sent",
    "cache_misses",
)


class TableCollection(Collection):
    """Unsharded, each table is a torch embedding module; `shard` puts a `TableHandle` in its place."""

    _tables_attribute: str  # where TorchRec keeps them, which fixes the `state_dict` keys
    _batch_device: torch.device | None = None  # where batches are moved: `shard` may have chosen a GPU itself

    def __init__(
        self,
        tables: Sequence[Any],
        module_for: Callable[[TableConfig, Tensor], nn.Module],
        device: torch.device | str | None,
        seed: int | None,
    ) -> None:
        super().__init__()
        self.configs = tuple(adopt(table) for table in tables)
        _check_names(self.configs)
        self.plan: Plan | None = None
        self._counters: Counter[str] = Counter()
        self._spec = Spec.of(self.configs, self.pooled, self.weighted)
        self._use(Unsharded(self._spec))

        device = torch.get_default_device() if device is None else torch.device(device)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else operator.index(seed)
        modules = nn.ModuleDict()
        for config in self.configs:
            module = module_for(
                config, allocate((config.num_embeddings, config.embedding_dim), config.dtype, device)
            )
            module.initial = Initial.of(config, seed)  # type: ignore[assignment]
            modules._modules[config.name] = (
                module  # `add_module` would refuse a table called `type` or `items`
            )
        setattr(self, self._tables_attribute, modules)
        self.reset_parameters()

    @property
    def tables(self) -> dict[str, Any]:
        return getattr(self, self._tables_attribute)._modules

    @property
    def device(self) -> torch.device:
        return self.tables[self.configs[0].name].weight.device

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.plan is not None:
            raise RuntimeError("a sharded collection cannot be reset; use distembed.load_full_state_dict")
        for config in self.configs:
            module = self.tables[config.name]
            if not module.weight.is_meta:
                module.initial.fill(module.weight)
                if config.init_fn is not None:
                    config.init_fn(module.weight)
            elif config.init_fn is not None:
                raise ValueError(
                    f"table {config.name!r}: init_fn cannot run on the meta device; build it on a real "
                    "one, or use weight_init_min and weight_init_max"
                )

    @eager
    def prefetch(self, features: Any) -> Prefetched:
        """Starts routing and cache fill; pass the result to `forward` in place of the batch.

        Every rank must call it at the same point. A bad batch raises in `forward`.
        """
        return Prefetched(self._engine, features, self._parameters_in_order())

    def stats(self) -> dict[str, int]:
        """This rank's counters since `shard`. Bytes are those sent to other ranks."""
        if self.plan is None:
            raise RuntimeError("only a sharded collection keeps counters; call distembed.shard first")
        counts = {name: int(self._counters[name]) for name in COUNTERS}
        return counts | {"cache_hits": max(0, self._counters["cache_lookups"] - counts["cache_misses"])}

    def sharded(
        self, handles: Sequence[TableHandle], engine_for: Callable[[Spec, Counter[str]], Engine]
    ) -> Self:
        """A copy that keeps a subclass's methods, attributes and hooks; this collection stays as it is."""
        twin = copy.copy(self)
        vars(twin).update(
            {name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | set)}
        )
        modules = nn.ModuleDict()
        modules._modules.update({handle.table.name: handle for handle in handles})
        setattr(twin, self._tables_attribute, modules)
        twin.plan = handles[0].table.plan
        twin._batch_device = twin.device if twin.device.type == "cuda" else None
        twin._use(engine_for(self._spec, twin._counters))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._use(self._engine)  # a copy's engine needs a name of its own

    def _use(self, engine: Engine) -> None:
        self._engine = engine
        # Collectives cannot be hidden in an op whose backward starts afresh.
        alone = not isinstance(engine, Exchange) or engine.ranks.size == 1
        self._engine_name = compiled.name_engine(engine, self._spec) if alone else ""

    def _parameters_in_order(self) -> list[Tensor]:
        try:  # `Module.__getattr__` is slow
            return [module._parameters["weight"] for module in self.tables.values()]
        except KeyError:  # a parametrised weight
            return [module.weight for module in self.tables.values()]

    def _look_up(self, features: Any) -> tuple[Tensor, Sequences | None]:
        """The flat output, feature after feature for sequences and sample after sample for bags."""
        if self._batch_device is not None and is_batch(features):
            features = features.to(self._batch_device, non_blocking=True)
        if not torch.compiler.is_compiling():
            return self._look_up_eagerly(features)
        if self.plan is not None and is_exporting():
            raise RuntimeError("torch.export cannot see a sharded table's rows; use distembed.export")
        if not self._engine_name or isinstance(features, Prefetched):
            return self._look_up_eagerly(features)
        flat, *rest = compiled.run(
            self._engine_name, Inputs.of(features, self.weighted), self._parameters_in_order()
        )
        return flat, None if self.pooled else Sequences(*rest)

    @eager
    def _look_up_eagerly(self, features: Any) -> tuple[Tensor, Sequences | None]:
        parameters = self._parameters_in_order()
        early = isinstance(features, Prefetched)
        call = features.claim(self._engine) if early else self._engine.start(features, parameters)
        return autograd.run(call, parameters), call.batch.sequences


def _check_names(configs: Sequence[TableConfig]) -> None:
    if not configs:
        raise ValueError("a collection needs at least one table")
    for name, count in Counter(config.name for config in configs).items():
        if not name or "." in name:
            raise ValueError(f"a table is named {name!r}, expected a name that is not empty and has no dot")
        if count > 1:
            raise ValueError(f"{count} tables are named {name!r}; rename them, or list their features in one")
    for config in configs:
        if len(set(config.feature_names)) < len(config.feature_names):
            raise ValueError(f"table {config.name!r} lists a feature twice: {config.feature_names}")


def share_tables(first: TableCollection, *others: TableCollection) -> None:
    """Ties the same-named tables of these collections; the earliest one's weights and seed are kept."""
    collections = (first, *others)
    if not all(isinstance(each, TableCollection) and each.plan is None for each in collections):
        raise TypeError("share_tables takes embedding collections, before they are sharded")
    kept: dict[str, tuple[TableConfig, nn.Module]] = {}
    ties = []
    for collection in collections:
        for config in collection.configs:
            earlier, module = kept.setdefault(config.name, (config, collection.tables[config.name]))
            if earlier is config:
                continue
            shapes = [
                f"{each.num_embeddings} × {each.embedding_dim} {each.data_type}" for each in (earlier, config)
            ]
            if shapes[0] != shapes[1]:
                raise ValueError(f"table {config.name!r} cannot be shared: it is {shapes[0]} and {shapes[1]}")
            ties.append((collection, config.name, module))
    if not ties:
        raise ValueError(f"no table name appears in two of these collections; they hold {list(kept)}")
    for collection, name, module in ties:
        collection.tables[name] = module
