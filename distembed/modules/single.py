"""`SingleTable`: a one-table collection that replaces a torch embedding module, and has its own `weight`."""

import copyreg
from abc import ABCMeta
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from distembed._torch import (
    as_plain_tensors,
    define_fsdp_registry,
    eager,
    fsdp_exclusion,
    fsdp_parameter_dtype,
)
from distembed.errors import InputError
from distembed.lookup.inputs import Inputs
from distembed.lookup.prefetch import Prefetched
from distembed.lookup.spec import Options, Spec
from distembed.modules import pickling
from distembed.modules.calls import TorchCall
from distembed.modules.collection import InFlight, TableCollection, initialise_module
from distembed.table import fills
from distembed.table.initial import Initial
from distembed.table.module import TableModule, index_entry, note_data_parallel
from distembed.tables import DATA_TYPES, EmbeddingConfig, TableConfig
from distembed_kernels.memory import to_device


class PrefetchedCall(NamedTuple):
    """The result of `SingleTable.prefetch`."""

    call: TorchCall
    prefetched: Prefetched


class SingleTable(TableCollection):
    """The base class of `de.Embedding` and of the modules that `from_torch` makes.

    Unsharded, it is an `nn.Embedding` or `nn.EmbeddingBag`, and runs torch's op. Sharded, it shares its
    parameters with a `TableModule` that is not a submodule, so its parameter names and `state_dict` keys stay
    torch's.
    """

    weight: Tensor
    padding_idx: int | None
    num_embeddings: int
    embedding_dim: int
    table_module: TableModule | None = None
    on_call: Callable[..., None] | None = None  # `capture` is told the arguments of each lookup
    _chosen_dtype: torch.dtype | None = None  # by the user, or by FSDP2's policy for mixed precision
    _config: TableConfig
    _weight_dtype: torch.dtype  # of the placeholder, whose own attributes are slow to read
    _fixed_by_shard = frozenset(["output_dtype", "max_norm", "scale_grad_by_freq"])
    _under_fsdp = False
    _is_tied = False  # it has taken another collection's table, with that one's initial values

    # torch's `get_state_dict` looks every key up as an attribute.
    clock, row_ids, scores = map(index_entry, ("clock", "row_ids", "scores"))
    waiting_ids, waiting_scores = map(index_entry, ("waiting_ids", "waiting_scores"))

    def init_as_table(self, config: TableConfig, initial: Initial) -> None:
        """Adds a collection's attributes to a module that has only been initialised as its torch class."""
        self._set_up([config], torch.float32)
        self.initial = initial

    def to_torch_call(self, *arguments: Any, **named: Any) -> TorchCall:
        """Converts the arguments of `forward` to a one-key batch, with what is needed to shape the result."""
        raise NotImplementedError

    @property
    def configs(self) -> tuple[TableConfig, ...]:
        """The one config. Until `shard` it is kept up to date with the weight's shape and dtype."""
        config, weight = self._config, self._parameters.get("weight")
        if self.table_module is not None or weight is None:
            return (config,)
        found = self._config_fields(weight)
        if any(getattr(config, name) != value for name, value in found.items()):
            self._config = replace(config, **found)
        return (self._config,)

    @configs.setter
    def configs(self, configs: tuple[TableConfig, ...]) -> None:
        (self._config,) = configs

    def _config_fields(self, weight: Tensor) -> dict[str, Any]:
        """Returns the config's fields that `weight` and the module's current settings determine."""
        config = self._config
        return {
            "num_embeddings": config.num_embeddings if config.dynamic else weight.shape[0],
            "embedding_dim": weight.shape[1],
            "data_type": DATA_TYPES.get(weight.dtype, config.data_type),
        }

    @property
    def tables(self) -> dict[str, Any]:
        """The one table's module, by its name."""
        return {self._config.name: self if self.table_module is None else self.table_module}

    def path_of(self, table: str) -> str:
        return ""

    def tie_table(self, table: str, module: Any) -> None:
        self.weight, self.initial, self._is_tied = module.weight, module.initial, True

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype of the results: the weight's, unless another has been set before `shard`."""
        return self._chosen_dtype or (self.weight.dtype if self.table_module is None else self._weight_dtype)

    @output_dtype.setter
    def output_dtype(self, dtype: torch.dtype) -> None:
        Spec.of(self.configs, self.pooled, self.weighted, dtype)  # checks the dtype
        self._chosen_dtype = dtype

    @property
    def zero_rows(self) -> Sequence[int]:
        """The rows that start at zero: the padding row, unless the table is dynamic or tied."""
        has_row = self.padding_idx is not None and not (self._config.dynamic or self._is_tied)
        return (self.padding_idx,) if has_row else ()  # type: ignore[return-value]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Gives every row its initial value again, also once the table is sharded."""
        (config,) = self.configs
        distribution = Initial.of(config, 0).distribution
        if self.table_module is None:
            self.initial = self.initial.drawing_from(distribution)
            initialise_module(config, self)
            self.record_init_calls()
            fills.forget(self.weight)
        elif config.init_fn is None:
            fills.refill(self.table_module.table, distribution)
        else:
            config.init_fn(self.weight)
        if self.padding_idx is not None and not config.dynamic:
            self.weight[self.padding_idx].zero_()

    def record_init_calls(self) -> None:
        """Makes a meta or dynamic table's weight record `nn.init` calls on it, for `shard` to repeat."""
        weight, config = self.weight, self._config
        if self.table_module is None and (weight.is_meta or config.dynamic):
            fills.watch(weight, (config.num_embeddings, self.padding_idx) if config.dynamic else None)

    def sharded_copy(
        self, table_modules: Sequence[TableModule], options: Options, collection_number: int
    ) -> Self:
        twin, (module,) = self._shallow_copy(), table_modules
        twin.configs = self.configs
        with as_plain_tensors():  # models read the dtype that they compute in from their first parameter
            module.weight.data = module.weight.data.to(module.table.dtype)
        twin._attach_sharded_module(module)
        twin.use_sharded_tables(options, collection_number)
        return twin

    def _attach_sharded_module(self, module: TableModule) -> None:
        """Makes this table look up in the sharded `module`, and share that module's parameters."""
        vars(self).update(table_module=module, _parameters=module._parameters)
        self._weight_dtype = module.weight.dtype
        module.weight.accept_fills(self.padding_idx)
        # Pooled rows may be divided afterwards, so they are rounded last.
        dtype = self.output_dtype if not self.pooled and self.output_dtype in DATA_TYPES else torch.float32
        self._spec = Spec.of(self.configs, self.pooled, self.weighted, dtype)
        define_fsdp_registry(SingleTable, SingleTable._fsdp_attribute)

    def _fsdp_attribute(self, attribute: str) -> Any:
        """Returns the value of an `attribute` that FSDP2 probes, so that it does not manage a sharded table.

        When FSDP2 asks, its mixed-precision `param_dtype` also becomes the default dtype of the results.
        """
        if self.table_module is None or (exclusion := fsdp_exclusion(attribute)) is None:
            return vars(self).get(attribute)
        note_data_parallel(self.table_module.table, "FSDP2", exclusion[1])
        if exclusion[1] and not self._under_fsdp:  # the innermost call's policy holds
            self._under_fsdp, self._chosen_dtype = True, self._chosen_dtype or fsdp_parameter_dtype()
        return exclusion[0]

    def _run_unsharded(self, op: Callable[..., Tensor], ids: Tensor, *arguments: Any) -> Tensor:
        """Calls torch's `op(ids, weight, *arguments)`, and raises `InputError` for an id out of range."""
        config, weight = self._config, self.weight
        if config.dynamic:
            raise RuntimeError(
                f"table {config.name!r} is dynamic, and works once it is sharded; call distembed.shard"
            )
        if weight.is_meta and isinstance(ids, Tensor) and not ids.is_meta:
            raise RuntimeError(f"table {config.name!r} is on the meta device; call distembed.shard first")
        try:
            rows = op(ids, weight, *arguments)
        except (IndexError, RuntimeError):  # a bag raises the latter
            is_readable = isinstance(ids, Tensor) and ids.is_cpu and not ids.is_nested
            if not is_readable or not len(bad := ids[(ids < 0) | (ids >= len(weight))]):
                raise
            raise InputError(
                f"id {int(bad[0])} is out of range for table {config.name!r}, "
                f"expected 0 <= id < {len(weight)}"
            ) from None
        return rows if self._chosen_dtype is None else rows.to(self._chosen_dtype)

    def _run_sharded(self, *arguments: Any) -> Tensor:
        """Looks up the arguments of `forward`, or a result of `prefetch`, in the sharded table."""
        batch: Any
        if isinstance(arguments[0], PrefetchedCall):
            call, batch = arguments[0]
        else:
            if not torch.compiler.is_compiling():
                if self.on_call is not None:
                    self.on_call(self, arguments)
                if self._batch_device is not None:
                    arguments = tuple(map(self._to_batch_device, arguments))
            call = self.to_torch_call(*arguments)
            batch = call.batch
        rows, _ = self._look_up(batch)
        return call.to_result(rows.rows() if isinstance(rows, InFlight) else rows, self.output_dtype)

    def _to_batch_device(self, value: Any) -> Any:
        """Moves a tensor to the device on which the table takes its batches. Other values pass unchanged."""
        device = self._batch_device
        moves = device is not None and isinstance(value, Tensor) and value.device != device
        return to_device(value, device) if moves else value  # type: ignore[arg-type]

    @eager
    def prefetch(self, *arguments: Any, **named: Any) -> PrefetchedCall:  # type: ignore[override]
        """Starts the input dist and cache fill for these arguments of `forward`. Pass it the result instead.

        Every rank must call it at the same point.
        """
        if self.table_module is None:
            raise RuntimeError("only a sharded table can prefetch; call distembed.shard first")
        moved = {name: self._to_batch_device(value) for name, value in named.items()}
        call = self.to_torch_call(*map(self._to_batch_device, arguments), **moved)
        return PrefetchedCall(call, super().prefetch(call.batch))

    def can_look_up(self, features: Any) -> bool:
        """Returns False, since a single table takes tensors and never a `KeyedJaggedTensor`."""
        return False

    def check_ids(self, ids: Tensor, offsets: Tensor | None = None) -> None:
        """Raises `InputError` for a bad id or offset, without a lookup. CPU tensors stay on the CPU."""
        call = self.to_torch_call(ids.reshape(1, -1)) if offsets is None else self.to_torch_call(ids, offsets)
        self._lookup.check(Inputs.of(call.batch, self.weighted))  # type: ignore[attr-defined]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self.table_module is not None and param is not self.weight:
            raise RuntimeError(
                f"table {self._config.name!r} is sharded, so its parameters cannot be replaced; use "
                "distembed.write_rows or distembed.load_full_state_dict, or set them before distembed.shard"
            )
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed_by_shard and self.table_module is not None and value != getattr(self, name):
            raise RuntimeError(
                f"table {self._config.name!r} is sharded, so its {name} is fixed, and cannot become {value!r}"
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":  # as a parametrisation would
            self.register_parameter(name, self.weight if self.table_module is None else None)  # type: ignore[arg-type]
        super().__delattr__(name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.table_module is not None:
            self.table_module._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if self.table_module is not None:
            state_dict = self.table_module.load_entries(state_dict, prefix, others[-1])
        with as_plain_tensors():
            super()._load_from_state_dict(state_dict, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Applies a cast or a move, and keeps the `nn.init` call that a meta weight has recorded."""
        if self.table_module is None:
            before = self.weight
            super()._apply(fn, recurse)
            if self.weight is not before and (self.weight.is_meta or self._config.dynamic):
                self.initial = fills.initial_of(self.initial, before)
                self.record_init_calls()
            return self
        self._weight_dtype = self.table_module._apply(fn).weight.dtype
        self._buffers.update({name: fn(each) for name, each in self._buffers.items() if each is not None})
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = pickling.state_without(self, _derived_attributes())
        if self.table_module is None:
            state["attributes"]["initial"] = fills.initial_of(self.initial, self.weight)
        else:
            state["attributes"]["_parameters"] = {}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, attributes := state["attributes"])
        self._set_up([attributes["_config"]], torch.float32)
        if self.table_module is not None:
            self._attach_sharded_module(self.table_module)
        self.record_init_calls()
        pickling.restore_sharding(self, state)


@cache
def _derived_attributes() -> frozenset[str]:
    """Returns the names of the attributes that `_set_up` and sharding build, which are not pickled."""
    example = SingleTable.__new__(SingleTable)
    nn.Module.__init__(example)
    vars(example).update(pooled=False, weighted=False)
    before = set(vars(example))
    example._set_up([EmbeddingConfig(1, 1, "t")], torch.float32)
    defaults = {name for name, value in vars(TableCollection).items() if not callable(value)}
    return frozenset((set(vars(example)) - before | defaults | {"on_call"}) - {"_config"})


def own_attributes(table: SingleTable) -> dict[str, Any]:
    """Returns the attributes that the table has from its torch class and from the user."""
    ours = _derived_attributes() | {"_config", "_weight_dtype", "initial", *vars(SingleTable)}
    return {name: value for name, value in nn.Module.__getstate__(table).items() if name not in ours}


class _Mixed(ABCMeta):
    """The metaclass of the classes that `mixed_class` makes, which tells pickle how to make them again."""


@cache
def mixed_class(user_class: Any, table_class: Any) -> Any:
    """Returns a subclass of both, in which `super()` in the user's embedding class leads to `table_class`."""
    return _Mixed(user_class.__name__, (user_class, table_class), {"__module__": __name__})


copyreg.pickle(_Mixed, lambda kind: (mixed_class, kind.__bases__))
