"""The base class of pooled and sequence collections, which holds their tables and starts their lookups.
`pipeline` prefetches a batch's lookup, but gives the model the plain batch. An *offer* pairs the two, so that
`forward` can recognise the batch and use the prefetched lookup.
"""

import copy
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from distembed._torch import eager, is_exporting, traces_without_breaks, version_of
from distembed.errors import InputError
from distembed.jagged import is_batch
from distembed.lookup.batch import Sequences
from distembed.lookup.input_dist import check_ranks_stepped_together
from distembed.lookup.inputs import Inputs, StaticIds, copy_batch
from distembed.lookup.local import LocalLookup, Lookup, Output, UnshardedLookup
from distembed.lookup.prefetch import Prefetched, SideStream
from distembed.lookup.sharded import ShardedLookup
from distembed.lookup.spec import Options, Spec
from distembed.modules import autograd, compiled
from distembed.planning import Plan
from distembed.table.fills import distribution_of
from distembed.table.initial import Initial
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable, dynamic_stats, join_tables
from distembed.tables import Collection, TableConfig, adopt
from distembed_kernels.memory import allocate, release_scratch, to_device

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


class Offer(NamedTuple):
    """A prefetched lookup, with the keys, tensors and tensor versions of the batch that it was started on."""

    keys: tuple[str, ...]
    tensors: tuple[Tensor | None, ...]
    versions: list[int]
    prefetched: Prefetched

    def matches(self, inputs: Inputs) -> bool:
        """Whether `inputs` has the offer's keys and the very same tensors, with no change in place.

        Tensors are compared, and not batches, since wrappers and `to` may rebuild the batch around them.
        """
        same = inputs.keys == self.keys and all(map(operator.is_, inputs.tensors(), self.tensors))
        return same and self.versions == [version_of(tensor) for tensor in self.tensors]


class InFlight(NamedTuple):
    """A lookup whose rows are on their way from other ranks."""

    output: Output
    rows: Callable[[], Tensor]  # waits for them


class TableCollection(Collection):
    """The base class of trainable collections. Each table is a torch embedding module, until `shard` puts a
    `TableModule` in its place."""

    _tables_attribute: str  # where TorchRec keeps them, which fixes the `state_dict` keys
    _batch_device: torch.device | None = None  # where batches are moved: `shard` may have chosen a GPU itself
    _offers: tuple["Offer", ...] = ()
    _options: Options | None = None  # the options of `shard`
    _copies = 0  # see `new_copy_number`
    _number = 0  # tells it from the other collections on its ranks

    def __init__(
        self,
        tables: Sequence[Any],
        module_for: Callable[[TableConfig, Tensor], nn.Module],
        device: torch.device | str | None,
        seed: int | None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._set_up(tables, output_dtype)
        device = torch.get_default_device() if device is None else torch.device(device)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else operator.index(seed)
        modules = nn.ModuleDict()
        for config in self.configs:
            module = module_for(config, allocate(config.unsharded_shape, config.dtype, device))
            module.initial = Initial.of(config, seed)  # type: ignore[assignment]
            # `add_module` would refuse a table called `type` or `items`.
            modules._modules[config.name] = module
        setattr(self, self._tables_attribute, modules)
        self.reset_parameters()

    def _set_up(self, tables: Sequence[Any], output_dtype: torch.dtype) -> None:
        """Checks and copies the configs, and creates the `Spec` and an unsharded lookup, but no weights."""
        self.configs = tuple(adopt(table) for table in tables)
        _check_table_names(self.configs)
        self.plan: Plan | None = None
        self._counters: Counter[str] = Counter()
        self._spec = Spec.of(self.configs, self.pooled, self.weighted, output_dtype)
        self._set_lookup(UnshardedLookup(self._spec))

    def path_of(self, table: str) -> str:
        """Returns the prefix of a table's keys in the collection's `state_dict`."""
        return f"{self._tables_attribute}.{table}"

    def tie_table(self, table: str, module: Any) -> None:
        """Makes `table` share the weight of `module`, which is another collection's unsharded table."""
        if isinstance(module, TableCollection):  # a single table, which must stay in its own place
            self.tables[table].weight, self.tables[table].initial = module.weight, module.initial
        else:
            self.tables[table] = module

    @property
    def zero_rows(self) -> Sequence[int]:
        """The indices of rows that start at zero, such as a padding row. A plain collection has none."""
        return ()

    @property
    def tables(self) -> dict[str, Any]:
        """Each table's module, by name."""
        return self._modules[self._tables_attribute]._modules  # type: ignore[union-attr]

    @property
    def device(self) -> torch.device:
        """The device of the tables."""
        return self.tables[self.configs[0].name].weight.device

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype of the results. It can be set until the collection is sharded."""
        return self._spec.output_dtype

    @output_dtype.setter
    def output_dtype(self, dtype: torch.dtype) -> None:
        if self.plan is not None:
            raise RuntimeError("the output_dtype of a sharded collection is fixed; set it before shard")
        self._spec = Spec.of(self.configs, self.pooled, self.weighted, dtype)
        self._set_lookup(UnshardedLookup(self._spec))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Gives the tables their initial values again. Raises `RuntimeError` once they are sharded."""
        if self.plan is not None:
            raise RuntimeError("a sharded collection cannot be reset; use distembed.load_full_state_dict")
        for config in self.configs:
            module = self.tables[config.name]
            if hasattr(module, "starting_rows"):  # of a dynamic table; see `shard.set_starting_rows`
                del module.starting_ids, module.starting_rows
            initialise_module(config, module)

    @eager
    def prefetch(self, features: Any) -> Prefetched:
        """Starts a batch's input dist and cache fill. Every rank calls it, at the same point.

        Args:
            features: The batch. If it is bad, `forward` raises.

        Returns:
            What to pass to `forward` in place of the batch. Rows are read only then, so results do not
            change.
        """
        if self.device.type != "cpu" and is_batch(features):
            with suppress(InputError):  # the lookup meets it again, where all ranks can raise together
                features = copy_batch(features, SideStream(self.device).copy_to_device)
        prefetched, lookup = self.start_prefetch(features, check_call_order=True), self._lookup
        prefetched.send_headers()
        if isinstance(lookup, ShardedLookup) and self.device.type != "cpu" and not lookup.tables.cached:
            lookup.send_prefetched = prefetched.send_ids
        else:
            prefetched.send_ids()
            prefetched.fill_caches()
        return prefetched

    def start_prefetch(self, features: Any, check_call_order: bool) -> Prefetched:
        """Reads and routes a batch ahead of its forward, with no collective; see `Prefetched`."""
        tables = self._lookup.tables
        parameters = self._parameters_in_order() if tables is None else []
        device = parameters[0].device if tables is None else tables.device
        return Prefetched(self._lookup, features, parameters, device, check_call_order)

    def after_output_dist(self, callback: Callable[[], None]) -> None:
        """Has the next forward call `callback` after starting its output dist. A local lookup never does."""
        if isinstance(self._lookup, ShardedLookup):
            self._lookup.after_output_dist.append(callback)

    def cancel_callbacks(self) -> None:
        """Drops the callbacks that `after_output_dist` has registered."""
        if isinstance(self._lookup, ShardedLookup):
            self._lookup.after_output_dist.clear()

    def make_offer(self, features: Any, prefetched: Prefetched) -> Offer:
        """Returns an `Offer` of `prefetched` for the batch `features`, as its tensors are now."""
        inputs = Inputs.of(features, self.weighted)
        return Offer(inputs.keys, inputs.tensors(), list(map(version_of, inputs.tensors())), prefetched)

    def add_offer(self, offer: Offer) -> None:
        """Lets the next `forward` of the offer's batch use the offer's prefetched lookup."""
        self._offers += (offer,)

    def remove_offer(self, offer: Offer) -> None:
        """Undoes `add_offer`, unless a forward has used the offer already."""
        self._offers = tuple(each for each in self._offers if each is not offer)

    def can_look_up(self, features: Any) -> bool:
        """Whether a `KeyedJaggedTensor` has all this collection's keys, and weights if it needs them."""
        has_keys = self._spec.keys.issubset(features.keys())
        return has_keys and not (self.weighted and features.weights_or_none() is None)

    @property
    def skips_bad_ids(self) -> bool:
        """Whether the collection was sharded with `out_of_range="skip"`."""
        return self._options is not None and self._options.skip_bad_ids

    def stats(self) -> dict[str, int]:
        """Returns this rank's counters since `shard`, such as ids looked up, bytes sent and cache hits."""
        if self.plan is None:
            raise RuntimeError("only a sharded collection keeps counters; call distembed.shard first")
        if isinstance(self._lookup, LocalLookup):
            self._lookup.sync_stats()
        counts = {name: int(self._counters[name]) for name in COUNTERS}
        if dynamic := [table for table in self._sharded_tables() if table.dynamic]:
            counts |= dynamic_stats(dynamic)
        return counts | {"cache_hits": max(0, self._counters["cache_lookups"] - counts["cache_misses"])}

    def sharded_copy(
        self, table_modules: Sequence[TableModule], options: Options, collection_number: int
    ) -> Self:
        """Returns a shallow copy whose tables are `table_modules`. It keeps the class and its hooks."""
        twin, modules = self._shallow_copy(), nn.ModuleDict()
        modules._modules.update({each.table.name: each for each in table_modules})
        setattr(twin, self._tables_attribute, modules)
        twin.use_sharded_tables(options, collection_number)
        return twin

    def _shallow_copy(self) -> Self:
        """Returns a copy that shares its tensors and submodules, but not the dicts that register them."""
        twin = copy.copy(self)
        vars(twin).update(
            {name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | set)}
        )
        return twin

    def use_sharded_tables(self, options: Options, collection_number: int) -> None:
        """Builds the sharded lookup, once the collection holds a `TableModule` for each table.

        Collections that share a table get one `TableSet`, so their lookups are rebuilt too.
        `collection_number` identifies the collection, and is the same on every rank.
        """
        self._options, self._number = options, collection_number
        for table in self._sharded_tables():
            table.stats = self._counters
        linked = [each for table in self._sharded_tables() for each in table.set.collections]
        linked = sorted({*linked, self}, key=lambda each: each._number)
        tables = join_tables(
            list(dict.fromkeys(table for each in linked for table in each._sharded_tables()))
        )
        for each in linked:
            tables.collections.add(each)
            each._prepare_lookup()

    def _prepare_lookup(self) -> None:
        """Builds the lookup for the sharded tables: a local one if no id has to be routed."""
        tables, options = self._sharded_tables(), self._options
        assert options is not None
        for weight in self._parameters_in_order():
            weight.sync_requires_grad()  # type: ignore[attr-defined]
        self.plan, ranks = tables[0].plan, tables[0].ranks
        self._batch_device = None if ranks.device.type == "cpu" else ranks.device
        if ranks.size == 1 and all(len(table.shards) == 1 for table in tables):
            numbers = [table.number for table in tables]
            self._set_lookup(LocalLookup(self._spec, tables[0].set, numbers, options, self._counters))
        else:
            self._set_lookup(ShardedLookup(self._spec, tables, options, self._counters, self._number))
        self._lookup.training = self.training

    def new_copy_number(self) -> int:
        """Returns a new collection number for a deep copy. Ranks that make the same copies get the same."""
        self._copies += 1
        return hash((self._number, self._copies)) % 2**31

    def _sharded_tables(self) -> list[ShardedTable]:
        return [module.table for module in self.tables.values()]

    def train(self, mode: bool = True) -> Self:
        """Sets training mode, in which a dynamic table's unknown ids read as initial values and not zeros."""
        self._lookup.training = mode
        return super().train(mode)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(super().__getstate__(), _offers=())
        twin._set_lookup(self._lookup)  # a copy's lookup needs a name of its own
        return twin

    def _set_lookup(self, lookup: Lookup) -> None:
        """Installs a lookup, and registers it by name for `torch.compile`."""
        weakref.finalize(self, release_scratch)  # there may be no later step to let the blocks expire
        self._lookup, self._lookup_name = lookup, compiled.register_lookup(lookup)
        # Whether its lookups are collectives.
        self.exchanges = lookup.tables is not None and lookup.tables.ranks.size > 1

    def _parameters_in_order(self) -> list[Tensor]:
        """Returns each table's `weight`, in the order of the tables."""
        try:  # `Module.__getattr__` is slow
            return [module._parameters["weight"] for module in self.tables.values()]
        except KeyError:  # a parametrised weight
            return [module.weight for module in self.tables.values()]

    def _look_up(self, features: Any) -> tuple[Tensor | InFlight, Sequences | None]:
        """Looks a batch up, eagerly or under `torch.compile`. Returns the rows and any `Sequences`.

        Pooled rows come sample after sample. A sequence lookup's are flat, feature after feature.
        """
        if not torch.compiler.is_compiling():
            if torch.jit.is_tracing():
                raise RuntimeError("torch.jit.trace would freeze this batch's ids; use distembed.export")
            return self._look_up_eagerly(features, may_defer=True)
        if self.plan is not None and is_exporting():
            raise RuntimeError("torch.export cannot see a sharded table's rows; use distembed.export")
        # A graph break lets the ranks' exchange overlap the dense layers, but a checkpointed block has none.
        breaks = self.exchanges and not traces_without_breaks()
        if breaks or not is_batch(features) or type(features.values()) is StaticIds:
            return self._look_up_outside_graph(features)
        if self._batch_device is not None:
            features = features.to(self._batch_device)
        return self._look_up_as_op(features)

    @eager
    def _look_up_outside_graph(self, features: Any) -> tuple[Tensor | InFlight, Sequences | None]:
        """Breaks the `torch.compile` graph, looks a batch up eagerly, and waits for its rows."""
        return self._look_up_eagerly(features, may_defer=False)

    def _look_up_as_op(self, features: Any) -> tuple[Tensor, Sequences | None]:
        """Looks a batch up through the custom op of `compiled.py`, which a compiler can trace."""
        inputs = Inputs.of(features, self.weighted)
        flat, *rest = compiled.call_op(self._lookup_name, inputs, self._parameters_in_order())
        return flat, None if self.pooled else Sequences(*rest)

    def _look_up_eagerly(self, features: Any, may_defer: bool) -> tuple[Tensor | InFlight, Sequences | None]:
        """Looks a batch up as one autograd node, using its prefetched lookup if any. Returns as `_look_up`.

        With `may_defer`, rows that other ranks are still sending are returned as `InFlight`.
        """
        lookup, tables = self._lookup, self._lookup.tables
        if tables is not None:
            parameters, trainable_mask = [], tables.trainable & lookup.mask
        else:
            parameters = self._parameters_in_order()
            if parameters[0].is_meta and is_batch(features) and features.values().is_meta:
                return self._look_up_as_op(features)  # whose fake gives the shapes
            trainable_mask = sum(each.requires_grad << number for number, each in enumerate(parameters))
        if not isinstance(features, Prefetched):
            features = self._inputs_or_prefetched(features)
        weights_need_grad = getattr(getattr(features, "weights", None), "requires_grad", False)
        differentiable = torch.is_grad_enabled() and bool(trainable_mask or weights_need_grad)
        if isinstance(features, Prefetched):
            call = features.claim(lookup)
        else:
            call = lookup.start(features, parameters, copy_inputs=differentiable)
        output = call.forward(parameters, differentiable)
        leaves = parameters if differentiable else []
        if differentiable and tables is not None:
            leaves = [tables.anchor, *self._parameters_in_order()] if tables.has_hooks else [tables.anchor]
        if output.in_flight and may_defer:
            rows = partial(autograd.attach_to_graph, output, tables, trainable_mask, leaves)
            return InFlight(output, rows), output.batch.sequences
        return autograd.attach_to_graph(output, tables, trainable_mask, leaves), output.batch.sequences

    def _inputs_or_prefetched(self, features: Any) -> Any:
        """Returns the `Prefetched` of a matching offer, or else the batch's `Inputs` on the tables' device.

        What is no batch is returned as it is, for the lookup to raise on all ranks together.
        """
        try:
            inputs = Inputs.of(features, self.weighted)
        except InputError:  # the lookup meets it again, where all ranks can raise together
            inputs = None
        if self._offers and (offer := self._choose_offer(inputs)) is not None:
            self.remove_offer(offer)
            return offer.prefetched
        device = self._batch_device
        if inputs is None or device is None:
            return inputs or features
        for tensor in inputs.tensors():
            if isinstance(tensor, Tensor) and tensor.device != device:
                return Inputs.of(copy_batch(features, partial(to_device, device=device)), self.weighted)
        return inputs

    def _choose_offer(self, inputs: Inputs | None) -> Offer | None:
        """Returns the offer that matches `inputs`, or None if there is none or the ranks choose differently.

        On an accelerator, asking the other ranks would stall the host, so only the flag `check_order` does.
        """
        matching = [number for number, each in enumerate(self._offers) if inputs and each.matches(inputs)]
        choice = matching[0] if matching else -1
        if isinstance(lookup := self._lookup, ShardedLookup):
            ranks, call = lookup.tables.ranks, f"a forward of {lookup.exchange.name}"
            if ranks.device.type == "cpu" or ranks.checks_order:
                choices, awaits_step = divmod(
                    ranks.all_gather_number(2 * choice + (ranks.order.forwards > 0), call), 2
                )
                check_ranks_stepped_together(awaits_step.tolist())
                if len(set(choices)) > 1:
                    return None
        return None if choice < 0 else self._offers[choice]


def initialise_module(config: TableConfig, module: Any) -> None:
    """Fills an unsharded table's weight with its initial values.

    On the meta device it records the distribution of `config.init_fn` for `shard` instead, and raises
    `ValueError` unless that is constant, uniform or normal.
    """
    if not module.weight.is_meta:
        module.initial.fill(module.weight)
        if config.init_fn is not None:
            config.init_fn(module.weight)
    elif config.init_fn is not None:
        if (distribution := distribution_of(config.init_fn, config.unsharded_shape)) is None:
            raise ValueError(
                f"table {config.name!r}: this init_fn cannot run on the meta device, where only a constant, "
                "uniform or normal fill from torch.nn.init can; build the table on a real device, or set its "
                "rows with distembed.write_rows after distembed.shard"
            )
        module.initial = module.initial.drawing_from(distribution)


def _check_table_names(configs: Sequence[TableConfig]) -> None:
    """Raises `ValueError` unless there are tables, with valid, distinct names and no repeated feature."""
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
    """Ties the same-named tables of several collections, so that they are stored and trained once.

    Call it before `shard`.

    Args:
        first: The collection whose weights and seed are kept.
        *others: Further collections, pooled or not. Of a table that `first` lacks, the earliest is kept.

    Raises:
        TypeError: An argument is not a collection, or is sharded.
        ValueError: Two tables of one name differ in shape or dtype, or no name appears twice.

    Example:
        >>> bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(5000, 16, "item")])
        >>> sequences = de.EmbeddingCollection([de.EmbeddingConfig(5000, 16, "item")])
        >>> de.share_tables(bags, sequences)
        >>> bags.embedding_bags["item"].weight is sequences.embeddings["item"].weight
        True
    """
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
                f"{each.num_embeddings} × {each.embedding_dim} {each.data_type} {each.dynamic or ''}".strip()
                for each in (earlier, config)
            ]
            if shapes[0] != shapes[1]:
                raise ValueError(f"table {config.name!r} cannot be shared: it is {shapes[0]} and {shapes[1]}")
            ties.append((collection, config.name, module))
    if not ties:
        raise ValueError(f"no table name appears in two of these collections; they hold {list(kept)}")
    for collection, name, module in ties:
        collection.tie_table(name, module)
