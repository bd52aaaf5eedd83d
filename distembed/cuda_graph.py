"""`capture`, which replays a whole training step as a CUDA graph. A batch's *kind* is all that a graph
depends on except the numbers of ids: its structure, dtypes, shapes and the model's modes. Each batch is
copied into a graph's input buffers, which are *padded* with room for more ids if only lookups read them.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distembed._torch import version_of
from distembed.cuda_graph_state import DenseGradients, ModelState, device_lr
from distembed.errors import InputError
from distembed.jagged import KeyedJaggedTensor, is_batch
from distembed.jagged.container import Container
from distembed.lookup.inputs import Inputs, StaticIds, StaticUse, copy_batch
from distembed.modules.collection import TableCollection
from distembed.modules.nested import Path, is_constant, map_leaves
from distembed.modules.seen_calls import SeenCall, recording_calls
from distembed.modules.single import SingleTable
from distembed.modules.wrapped import ranks_of
from distembed.optim.combined import members_of
from distembed.optim.custom import CANNOT_CAPTURE, Custom
from distembed.optim.optimizer import TableOptimizer
from distembed.optim.scaling import refusing_loss_scaling
from distembed_kernels.memory import to_device, upload_into

MAX_GRAPHS = 8
_WARN_AFTER_CHANGES = 5
_HEADROOM = 1.25  # a graph has room for this many times the ids of the batch that it was made for


def capture(function: Callable[..., Any], model: nn.Module, *optimizers: Optimizer) -> "CapturedStep":
    """Returns a training step that replays `function` as a CUDA graph. On a CPU it calls the function.

    Every call is one step, and the model ends as it would in the plain loop. The first calls with a new kind
    of batch run eagerly, as warm-ups. After those the function's Python code no longer runs, so step
    schedulers and write logs outside it. Batches may differ in their number of ids. One that no graph fits
    gets a further graph, up to 8, and then runs eagerly.

    If you change a module's attribute, or a closure variable or global that the function names, the step
    warms up and is captured again. A number that is reached less directly stays as it was captured, as in any
    CUDA graph. So keep a value that changes in a tensor, and change it in place.

    Args:
        function: Takes a batch, nested as `pipeline` takes it. It runs forward, backward and the optimizers'
            steps, and returns tensors or None.
        model: The sharded model, on one device.
        optimizers: All that the function steps.

    Returns:
        A callable with the function's arguments, whose results are the caller's to keep. It raises
        `InputError` for a bad batch, before anything has changed. The ids of a `de.Embedding` are checked
        then if they are a tensor of the batch or a view of one; a bad id that the function computes stops
        the device, as in `nn.Embedding`.

    Raises:
        RuntimeError: For what a replay would get wrong: several ranks, a cached or cut table, sequences, loss
            scaling, a dense optimizer that is not capturable, a dense rate that changes but is no tensor, an
            optimizer that is missing from `optimizers`, or a buffer or parameter that the function replaces.

    Example:
        step = de.capture(train_step, model, optimizer)
        for batch in loader:
            loss = step(batch)
            scheduler.step()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"capture takes the function and then the model, not a {type(model).__name__}")
    for each in (members := members_of(optimizers)):
        if not isinstance(each, Optimizer):
            raise TypeError(f"capture takes optimizers after the model, not a {type(each).__name__}")
    return CapturedStep(function, model, members)


class _FlatBatch(NamedTuple):
    """A batch's dense tensors and its `KeyedJaggedTensor`s, as flat lists."""

    kind: tuple[Any, ...]  # all that a graph depends on, but for the numbers of ids
    tensors: list[Tensor]
    sparse: list[Inputs]


class _KindUsage:
    """How the function used the first batch of a kind: which lookups read it, and if it may be padded."""

    def __init__(self, uses: list[StaticUse], calls: list[SeenCall]) -> None:
        """`uses` has an entry per `KeyedJaggedTensor`, and `calls` one per call of a `SingleTable`."""
        self.calls = calls
        self.may_pad = [not use.used_elsewhere for use in uses]
        self.lookups = [list(use.lookups) for use in uses]


class _Graph:
    """The buffers that a graph reads, and the graph once it has been captured."""

    def __init__(self, flat: _FlatBatch, capacities: list[int], device: torch.device) -> None:
        """Allocates the graph's input buffers. `capacities` has the number of ids to make room for in each
        `KeyedJaggedTensor`.
        """

        def zeros_like(like: Any, size: int | None = None) -> Any:
            """Returns zeros with the dtype of `like`, in its shape or else `[size]`. None gives None."""
            if like is None:
                return None
            return torch.zeros(like.shape if size is None else (size,), dtype=like.dtype, device=device)

        self.kind, self.capacities = flat.kind, capacities
        self.tensors = [zeros_like(each) for each in flat.tensors]
        self.sparse = [
            each._replace(
                values=zeros_like(each.values, size),
                weights=zeros_like(each.weights, size),
                lengths=zeros_like(each.lengths),
                offsets=zeros_like(each.offsets),
                inverse=zeros_like(each.inverse),
            )
            for each, size in zip(flat.sparse, capacities, strict=True)
        ]
        self.is_warm = False
        self.graph: Any = None
        self.results: Any = None
        self.gradients = DenseGradients(())
        self.attributes: list[Tensor] = []  # that it may read, and a later warm-up may replace

    def fits(self, flat: _FlatBatch, may_pad: list[bool]) -> bool:
        """Whether the batch has this graph's kind and number of ids. Where `may_pad`, fewer ids also fit."""
        counts = (each.values.numel() for each in flat.sparse)
        return self.kind == flat.kind and all(
            count <= size if padded else count == size
            for count, size, padded in zip(counts, self.capacities, may_pad, strict=True)
        )

    def copy_batch_in(self, flat: _FlatBatch) -> None:
        """Copies a batch's tensors into the start of the graph's input buffers."""
        pairs = list(zip(self.tensors, flat.tensors, strict=True))
        for static, given in zip(self.sparse, flat.sparse, strict=True):
            for target, source in zip(static.tensors(), given.tensors(), strict=True):
                if target is not None and source is not None:
                    pairs.append((target if target.shape == source.shape else target[: len(source)], source))
        for target, source in pairs:
            upload_into(target, source)

    def rebuild_batch(
        self, batch: tuple[Any, ...], padded: list[bool]
    ) -> tuple[tuple[Any, ...], list[StaticUse]]:
        """Returns `batch` rebuilt on the graph's buffers, and a `StaticUse` for each sparse input."""
        tensors, sparse, uses = iter(self.tensors), zip(self.sparse, padded, strict=True), []

        def to_buffers(value: Any, _: Path) -> Any:
            """Returns a leaf of the batch with the graph's buffers in place of its tensors."""
            if is_batch(value):
                inputs, is_padded = next(sparse)
                uses.append(
                    StaticUse(
                        inputs.keys, inputs.lengths, inputs.offsets, version_of(inputs.values), is_padded
                    )
                )
                return _static_batch(inputs, uses[-1], value)
            if isinstance(value, Container):
                return value._map(lambda _: next(tensors))
            return next(tensors) if isinstance(value, Tensor) else value

        return map_leaves(batch, to_buffers), uses


def _static_batch(inputs: Inputs, use: StaticUse, like: Any) -> KeyedJaggedTensor:
    """Builds a `KeyedJaggedTensor` on the buffers `inputs`, whose ids and weights log to `use`.

    `like` is the user's batch, which gives a variable batch's strides.
    """

    def watched(tensor: Tensor) -> StaticIds:
        """Returns the tensor as `StaticIds`, which record in `use` how they are used."""
        ids = tensor.as_subclass(StaticIds)
        ids.plain, ids.use = tensor, use
        return ids

    is_variable = like.variable_stride_per_key()
    return KeyedJaggedTensor(
        list(inputs.keys),
        watched(inputs.values),
        None if inputs.weights is None else watched(inputs.weights),
        inputs.lengths,
        inputs.offsets,
        stride_per_key_per_rank=like.stride_per_key_per_rank() if is_variable else None,
        inverse_indices=None if inputs.inverse is None else (list(inputs.inverse_keys), inputs.inverse),
    )


class CapturedStep:
    """The training step that `capture` returns."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._function, self._optimizers = function, optimizers
        self._for_tables = [each for each in optimizers if isinstance(each, TableOptimizer)]
        self._dense = [each for each in optimizers if not isinstance(each, TableOptimizer)]
        self._counts = {"replays": 0, "eager_steps": 0}
        self._device = next((each.device for each in model.parameters()), torch.device("cpu"))
        if self._device.type == "cpu":
            return
        if any(isinstance(each, Custom) for each in optimizers):
            raise RuntimeError(CANNOT_CAPTURE)
        _check_model_capturable(model)
        self._single_tables = [each for each in model.modules() if isinstance(each, SingleTable)]
        for each in self._dense:
            _check_dense_optimizer(each)
        self._api = torch.get_device_module(self._device)
        self._stream, self._pool = self._api.Stream(self._device), None
        self._state = ModelState(function, model, self._for_tables, self._dense)
        self._sets = self._state.sets
        self._kinds: dict[tuple[Any, ...], _KindUsage] = {}
        self._graphs: list[_Graph] = []
        self._changes_in_a_row = 0

    def stats(self) -> dict[str, int]:
        """Returns how many calls were `replays`, and how many `eager_steps`, warm-ups included."""
        return dict(self._counts)

    def __call__(self, *batch: Any) -> Any:
        if self._device.type == "cpu":
            results = self._function(*batch)
            self._counts["eager_steps"] += 1
            return results
        # As after a change to a dropout's `p` or a loss's weight, or a load of a dense optimizer's state.
        changed = self._state.changed_attributes()
        if self._state.tensors_have_changed() or changed:
            self._graphs = []
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if self._changes_in_a_row == _WARN_AFTER_CHANGES:
            warnings.warn(
                f"the captured step runs eagerly, since {changed[0]!r} changes before every call and the "
                "step may read it; keep it in a tensor and change that in place, or out of the step's reach",
                stacklevel=2,
            )
        flat = _flatten_batch(batch, self._state.modes())
        if (usage := self._kinds.get(flat.kind)) is not None:
            for inputs, lookups in zip(flat.sparse, usage.lookups, strict=True):
                for lookup in lookups:
                    lookup.check(inputs if lookup.spec.weighted else inputs._replace(weights=None))
            for call in usage.calls:
                call.check(flat.tensors)
        if (graph := self._graph_for(flat, usage)) is None:
            return self._run_eagerly(map_leaves(batch, self._to_device), None)
        graph.copy_batch_in(flat)
        if usage is None or not graph.is_warm:
            return self._warm_up(graph, batch, flat, usage)
        for each in self._for_tables:
            each.write_settings()
        for tables in self._sets:
            tables.clear_stale_moments()
        if graph.graph is None:
            self._capture(graph, batch, usage)
        else:
            graph.gradients.before_replay()
        graph.graph.replay()
        graph.gradients.after_replay()
        for tables in self._sets:
            tables.mark_changed()
        self._counts["replays"] += 1
        return map_leaves(graph.results, _clone)

    def _graph_for(self, flat: _FlatBatch, usage: _KindUsage | None) -> _Graph | None:
        """Returns the smallest `_Graph` that fits, or adds one; None if `MAX_GRAPHS` have been captured."""
        may_pad = [False] * len(flat.sparse) if usage is None else usage.may_pad
        if fitting := [each for each in self._graphs if each.fits(flat, may_pad)]:
            return min(fitting, key=lambda each: (each.graph is None, sum(each.capacities)))
        if len(self._graphs) >= MAX_GRAPHS:
            if (unused := next((each for each in self._graphs if each.graph is None), None)) is None:
                return None
            self._graphs.remove(unused)
        capacities = list(map(_capacity, flat.sparse, may_pad))
        self._graphs.append(_Graph(flat, capacities, self._device))
        return self._graphs[-1]

    def _warm_up(
        self, graph: _Graph, batch: tuple[Any, ...], flat: _FlatBatch, usage: _KindUsage | None
    ) -> Any:
        """Runs the function eagerly on the graph's buffers, and returns its results.

        The first run on a kind of batch has no padding, and records its `_KindUsage`.
        """
        padded = [False] * len(flat.sparse) if usage is None else usage.may_pad
        arguments, uses = graph.rebuild_batch(batch, padded)
        with recording_calls(self._single_tables, graph.tensors) as calls:
            results = self._run_eagerly(arguments, graph)
        if usage is None:
            if len(self._kinds) >= 8 * MAX_GRAPHS:
                captured = {each.kind for each in self._graphs}
                self._kinds = {key: each for key, each in self._kinds.items() if key in captured}
            usage = self._kinds[flat.kind] = _KindUsage(uses, calls)
            if graph.capacities != list(map(_capacity, flat.sparse, usage.may_pad)):
                self._graphs.remove(graph)
        else:
            _check_same_use(uses, usage)
        graph.is_warm = True
        return results

    def _run_eagerly(self, arguments: tuple[Any, ...], graph: _Graph | None) -> Any:
        """Runs the function without a graph, and returns clones of its results.

        It uses the capture's stream, since autograd ties the nodes that it reuses to their first stream.
        """
        current = self._api.current_stream(self._device)
        self._stream.wait_stream(current)
        given = self._state.replaceable_tensors()  # not to be freed before the streams have joined
        try:
            with self._api.stream(self._stream), self._checking_replayable(graph):
                results = self._function(*arguments)
        finally:
            current.wait_stream(self._stream)
        self._counts["eager_steps"] += 1
        del given
        shared = arguments, results, self._state.gradients()
        map_leaves(shared, lambda each, _: _record_streams(each, (current, self._stream)))
        return map_leaves(results, _clone)

    def _capture(self, graph: _Graph, batch: tuple[Any, ...], usage: _KindUsage) -> None:
        """Captures the function as `graph.graph`, which runs none of its kernels yet."""
        arguments, uses = graph.rebuild_batch(batch, usage.may_pad)
        if all(each.graph is None for each in self._graphs):  # CUDA refuses a pool whose graphs are gone
            self._pool = self._api.graph_pool_handle()
        graph.gradients = DenseGradients(self._state.parameters)
        graph.attributes = self._state.attribute_tensors()
        recorded = self._api.CUDAGraph()
        # Other threads, such as a DataLoader's that pins memory, may go on with their own work meanwhile.
        options = {"pool": self._pool, "stream": self._stream, "capture_error_mode": "thread_local"}
        try:
            with (
                self._api.device(self._device),
                self._checking_replayable(graph),
                self._state.refusing_replacement(),
                self._api.graph(recorded, **options),
            ):
                results = self._function(*arguments)
            _check_same_use(uses, usage)
        except BaseException:
            graph.gradients.cancel_capture()  # nothing has written those that the capture made
            raise
        graph.gradients.end_capture()
        graph.graph, graph.results = recorded, map_leaves(results, _detach)

    @contextmanager
    def _checking_replayable(self, graph: _Graph | None) -> Iterator[None]:
        """A context around a call of the function, which raises `RuntimeError` if a replay would differ.

        That is so if the function changes a learning rate, scales the loss, steps an optimizer that `capture`
        was not given, or leaves a table's gradient without a step. If the function raises, gradients are
        cleared.
        """
        thread, versions = threading.get_ident(), [each.version for each in self._sets]

        def before_step(optimizer: Optimizer, *_: Any) -> None:
            """Raises `RuntimeError` for an optimizer not given to `capture`; records what its step reads."""
            if threading.get_ident() == thread:
                if set(map(id, optimizer.param_groups)).difference(map(id, self._state.param_groups())):
                    raise RuntimeError(_not_given_message(type(optimizer).__name__))
                if graph is not None:
                    graph.gradients.record_optimizer_step(optimizer)

        for tables in self._sets:
            tables.in_captured_step = True
        try:
            with (
                refusing_loss_scaling(),
                register_optimizer_step_pre_hook(before_step),
                self._state.using_device_learning_rates(),
            ):
                rates = self._state.learning_rate_snapshot()
                yield
                has_changed_rate = rates != self._state.learning_rate_snapshot()
        except Exception:
            for each in self._optimizers:
                each.zero_grad()
            raise
        finally:
            for tables in self._sets:
                tables.in_captured_step = False
            self._state.snapshot_attributes()
            if self._state.tensors_have_changed():  # the first step makes the optimizers' state
                self._graphs = [each for each in self._graphs if each is graph]
        if has_changed_rate:
            raise RuntimeError(
                "the captured function changes a learning rate, which its replays would not; step the "
                "scheduler outside it"
            )
        for tables, version in zip(self._sets, versions, strict=True):
            given = sum(each.masks().get(tables, 0) for each in dict.fromkeys(self._for_tables))
            others = sum(tables.after_backward.values()) & tables.trainable & ~given
            if others and tables.version != version:
                raise RuntimeError(_not_given_message(f"the optimizer of table {tables.names(others)[0]!r}"))
        for tables in self._sets:
            if left := tables.pending_mask():
                tables.drop_gradients(left)
                raise RuntimeError(
                    f"the captured function leaves a gradient of table {tables.names(left)[0]!r} for a later "
                    "step, which its replays would not; call the optimizer's step() inside it"
                )

    def _to_device(self, value: Any, _: Path) -> Any:
        """Returns a leaf of the batch with its tensors on the step's device."""

        def move(tensor: Tensor) -> Tensor:
            return tensor if tensor.device == self._device else to_device(tensor, self._device)

        if is_batch(value):
            return copy_batch(value, move)
        return _map_tensors(value, move)


def _not_given_message(optimizer: str) -> str:
    """Returns the error message for an optimizer that was not passed to `capture`."""
    return (
        f"the captured function steps {optimizer}, whose settings its replays would not follow; "
        "pass it to capture, after the model"
    )


def _check_model_capturable(model: nn.Module) -> None:
    """Raises `RuntimeError` if a step needs the host, as with several ranks or a cached or split table."""
    if (size := ranks_of(model).size) > 1:
        raise RuntimeError(f"a step over several ranks cannot be captured, and this model is on {size}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise RuntimeError("DDP's collectives cannot be captured; on one rank, use the model without it")
    for collection in model.modules():
        if not isinstance(collection, TableCollection):
            continue
        is_single = isinstance(collection, SingleTable)
        for config in collection.configs:
            placement = collection.plan and collection.plan.placements[config.name]
            causes = {
                "is not sharded": placement is None,
                "is cached, so the host decides which rows come in": placement and placement.storage,
                "is cut into shards": placement and (placement.row_cuts or placement.column_cuts),
                "returns sequences, whose lengths the host reads": not (collection.pooled or is_single),
                "has evict=None, so the host decides whether to step": config.dynamic
                and not config.dynamic.evict,
            }
            if cause := next((text for text, holds in causes.items() if holds), None):
                raise RuntimeError(f"this step cannot be captured, since table {config.name!r} {cause}")


def _check_dense_optimizer(optimizer: Optimizer) -> None:
    """Raises `RuntimeError` for a torch optimizer that is not capturable. SGD with a float `lr` is."""
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if not group.get("capturable", True):
            raise RuntimeError(f"the dense optimizer {name} is not capturable; give it capturable=True")
        is_plain_sgd = isinstance(optimizer, torch.optim.SGD) and device_lr(optimizer, group) is None
        if "capturable" not in group and not group.get("fused") and not is_plain_sgd:
            advice = (
                "give it fused=True" if "fused" in group else "use one with capturable=True, such as Adam"
            )
            raise RuntimeError(f"the dense optimizer {name} is not capturable; {advice}")


def _flatten_batch(batch: tuple[Any, ...], modes: tuple[Any, ...]) -> _FlatBatch:
    """Collects a nested batch's tensors, and computes its kind, which includes the model's `modes`.

    It raises for a leaf that a replay could not read, such as an array or a tensor that requires a gradient.
    """
    kind: list[Any] = [modes]
    tensors: list[Tensor] = []
    sparse: list[Inputs] = []

    def describe(tensor: Any, with_sizes: bool = True) -> tuple[Any, ...] | None:
        """Returns `(dtype, shape)`, or `(dtype, ndim)` unless `with_sizes`, or None for None."""
        if not isinstance(tensor, Tensor | None):
            raise InputError(f"the batch holds a {type(tensor).__name__} in place of a tensor")
        if tensor is not None and tensor.requires_grad:
            raise RuntimeError("a tensor of the batch requires a gradient, which a replay would not give it")
        return None if tensor is None else (tensor.dtype, tensor.shape if with_sizes else tensor.ndim)

    def collect(value: Any, path: Path) -> Any:
        """Collects one leaf's tensors, and adds its path, dtypes and shapes to the batch's kind."""
        if is_batch(value):
            sparse.append(inputs := Inputs.of(value, weighted=True))
            if inputs.weights is not None and inputs.weights.shape != inputs.values.shape:
                raise InputError(
                    f"{inputs.weights.numel()} weights for {inputs.values.numel()} ids, expected one each"
                )
            types = (
                describe(inputs.values, False),
                describe(inputs.weights, False),
                *map(describe, inputs.tensors()[1:3]),
            )
            kind.append(
                (path, inputs.keys, inputs.strides, inputs.inverse_keys, describe(inputs.inverse), types)
            )
        elif isinstance(value, Tensor | Container):
            own = [value] if isinstance(value, Tensor) else list(value._tensors().values())
            tensors.extend(own)
            kind.append(
                (path, "" if isinstance(value, Tensor) else repr(value._layout()), *map(describe, own))
            )
        elif is_constant(value):
            kind.append((path, type(value), value))
        else:
            raise TypeError(
                f"the batch holds a {type(value).__name__}, which a replay could not read; make it a tensor"
            )
        return value

    map_leaves(batch, collect)
    return _FlatBatch(tuple(kind), tensors, sparse)


def _capacity(inputs: Inputs, may_pad: bool) -> int:
    """Returns how many ids a new graph should have room for."""
    count, bags = inputs.values.numel(), inputs.lengths_or_offsets.numel() - (inputs.lengths is None)
    roomy = int(count * _HEADROOM) + 64
    # The lookup has a faster kernel for at most one id to a bag.
    return count if not may_pad else min(roomy, bags) if count <= bags else roomy


def _check_same_use(uses: list[StaticUse], usage: _KindUsage) -> None:
    """Raises `RuntimeError` unless the function used the ids as it did on the first batch of this kind."""
    for use, may_pad, lookups in zip(uses, usage.may_pad, usage.lookups, strict=True):
        if (may_pad and use.used_elsewhere) or list(use.lookups) != lookups:
            raise RuntimeError("the captured function does not do the same with its batch at every call")


def _detach(value: Any, _: Path) -> Any:
    return _map_tensors(value, Tensor.detach)


def _clone(value: Any, _: Path) -> Any:
    return _map_tensors(value, lambda tensor: tensor.detach().clone())


def _record_streams(value: Any, streams: tuple[Any, ...]) -> Any:
    """Tells the allocator that these streams use a leaf's tensors."""

    def record(tensor: Tensor) -> Tensor:
        for stream in () if tensor.is_cpu or isinstance(tensor, StaticIds) else streams:
            tensor.record_stream(stream)
        return tensor

    return _map_tensors(value, record)


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to a tensor, or to each tensor of a container. Other values pass unchanged."""
    if isinstance(value, Container):
        return value._map(function)
    return function(value) if isinstance(value, Tensor) else value
