"""The quantised collection that replaces a trained one in an inference copy of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from distembed.errors import InputError
from distembed.inference.gate import gate_of
from distembed.inference.lookups import FlatBags, LookupArguments, PackedLookup
from distembed.inference.packed_tables import PackedTables
from distembed.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from distembed.lookup.batch import BatchReader
from distembed.lookup.inputs import Inputs, feature_key_positions
from distembed.lookup.spec import Spec
from distembed.modules import EmbeddingBagCollection, EmbeddingCollection, old_pickles
from distembed.modules.single import SingleTable
from distembed.table.bags import matrices
from distembed.tables import Collection
from distembed_kernels.segments import BAGS, FIRST_BAG

Output = KeyedTensor | dict[str, JaggedTensor]
OutOfRange = Literal["raise", "skip"]

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)

_CACHED_SHAPES = 256
_STOCK_FORWARDS = EmbeddingBagCollection.forward, EmbeddingCollection.forward
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)


class TracedBatch(NamedTuple):
    """A batch's tensors during `torch.compile` or export, where their sizes are symbolic."""

    ids: Tensor  # [ids]
    weights: Tensor | None  # [ids]
    lengths: Tensor  # [keys × batch], as given
    safe_lengths: Tensor  # int64 [keys, batch], zeroed if any is bad, since a compiler may check them late
    keys: list[int]  # for each feature, the position of its key among the batch's keys


def move_to(tensor: _MaybeTensor, device: torch.device) -> _MaybeTensor:
    """Like `tensor.to(device)`, but adds no node to a traced graph if it is there already or None."""
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def as_int64(integers: Tensor) -> Tensor:
    """Returns `integers.long()`, but adds no node to a traced graph if they are already int64."""
    return integers if integers.dtype == torch.int64 else integers.long()


def _is_variable_batch(features: KeyedJaggedTensor) -> bool:
    """Returns whether the keys have their own batch sizes, as in TorchRec's variable-batch embeddings."""
    return features.variable_stride_per_key() or features.inverse_indices_or_none() is not None


def _out_of_range_policy(collection: Collection) -> OutOfRange:
    """Returns whether a trained or quantised collection raises for an id outside its table, or skips it."""
    if isinstance(collection, InferenceCollection):
        return collection.out_of_range
    return "skip" if collection.skips_bad_ids else "raise"


class InferenceCollection(Collection):
    """The base of `QuantizedCollection` and `PortableCollection`, which replace a trained collection."""

    anchor: Tensor
    out_of_range: OutOfRange = "raise"
    output_dtype: torch.dtype = torch.float32

    def __init__(self, original: Collection, device: torch.device) -> None:
        """Copies the configs, options and forward hooks of `original`. Results are returned on `device`.

        Raises `TypeError` if the class of `original` overrides `forward`.
        """
        super().__init__()
        is_single = isinstance(original, SingleTable)  # `served_module` keeps its `forward` and hooks
        if not (
            is_single
            or isinstance(original, InferenceCollection)
            or type(original).forward in _STOCK_FORWARDS
        ):
            raise TypeError(
                f"{type(original).__name__} overrides forward, which its inference copy would lose; "
                "hold the collection in a module of your own instead"
            )
        for hooks in () if is_single else _HOOKS:
            getattr(self, hooks).update(getattr(original, hooks))
        self.configs, self.pooled, self.weighted = original.configs, original.pooled, original.weighted
        self.out_of_range = _out_of_range_policy(original)
        self.output_dtype = torch.float32 if is_single else original.output_dtype  # type: ignore[assignment]
        self._need_indices = not (self.pooled or is_single) and original.need_indices()  # type: ignore[operator]
        self._describe_features()
        # A buffer, so that `to` moves the results along with the tables.
        self.register_buffer("anchor", torch.zeros(1, dtype=torch.uint8, device=device), persistent=False)

    def _describe_features(self) -> None:
        """Sets `_spec` and the output's feature names and widths from the table configs."""
        self._spec = Spec.of(self.configs, self.pooled, self.weighted)
        self._widths = self._spec.feature_widths
        self._names = [feature.name for feature in self._spec.features]

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    # What a model may ask of its collections.
    embedding_bag_configs = EmbeddingBagCollection.embedding_bag_configs
    is_weighted = EmbeddingBagCollection.is_weighted
    embedding_configs = EmbeddingCollection.embedding_configs
    embedding_dim = EmbeddingCollection.embedding_dim
    embedding_names_by_table = EmbeddingCollection.embedding_names_by_table
    need_indices = EmbeddingCollection.need_indices

    def _cast_output(self, rows: Tensor) -> Tensor:
        """Casts float32 results to `output_dtype`."""
        return rows if rows.dtype == self.output_dtype else rows.to(self.output_dtype)

    def _as_keyed_tensor(self, values: Tensor) -> KeyedTensor:
        """Wraps pooled rows `[batch, Σ widths]` as the collection's result."""
        return KeyedTensor(list(self._names), list(self._widths), self._cast_output(values))

    def _as_jagged_tensors(
        self, rows: Sequence[Tensor], lengths: Sequence[Tensor], ids: Sequence[Tensor]
    ) -> dict[str, JaggedTensor]:
        """Wraps each feature's rows, lengths and ids as the result of a sequence collection."""
        return {
            name: JaggedTensor(
                self._cast_output(rows[feature]),
                ids[feature] if self._need_indices else None,
                lengths[feature],
            )
            for feature, name in enumerate(self._names)
        }

    def _read_traced(self, features: KeyedJaggedTensor) -> TracedBatch:
        """Checks a batch and moves it to the device, using only ops that work on symbolic sizes.

        Raises `InputError` for float ids or lengths, or a variable batch. The graph checks the lengths.
        """
        order = feature_key_positions(self._spec, features.keys())
        ids, lengths = move_to(features.values(), self.device), move_to(features.lengths(), self.device)
        if ids.is_floating_point() or lengths.is_floating_point():
            raise InputError(f"ids and lengths are {ids.dtype} and {lengths.dtype}, expected integers")
        if _is_variable_batch(features):
            raise InputError("a variable batch cannot be traced, expected one batch size for all keys")
        weights = None
        if self.weighted:
            weights = features.weights().to(self.device, torch.float32).contiguous()
            torch._check(weights.shape[0] == ids.shape[0], lambda: "expected a weight for each id")
        num_ids, sizes = ids.shape[0], as_int64(lengths)
        faults = (sizes.clamp(0, num_ids) != sizes).sum() + (sizes.sum() != num_ids)
        assert_no_faults(faults, "the bags' lengths are negative or do not add up to the number of ids")
        ids = ids if ids.dtype == torch.int32 else as_int64(ids)
        safe_lengths = (sizes * (faults == 0)).view(len(features.keys()), -1)
        return TracedBatch(ids.contiguous(), weights, lengths, safe_lengths, order)


class QuantizedCollection(InferenceCollection):
    """A frozen collection whose quantised tables lie in byte buffers (`PackedTables`) on one or more devices.

    Pickles name this class and its attributes.
    """

    def __init__(
        self, original: Collection, packed_tables: Sequence[PackedTables], devices: Sequence[torch.device]
    ) -> None:
        """Builds the replacement for `original`. It reads `packed_tables`, with results on `devices[0]`."""
        super().__init__(original, devices[0])
        self.banks = nn.ModuleList(packed_tables)  # the name is in the keys of saved `state_dict`s
        self._spread = len(devices) > 1
        self._prepare_lookups()

    def _prepare_lookups(self) -> None:
        """Builds the batch reader, the `PackedLookup` and an empty cache of kernel arguments."""
        tables = [self.configs[feature.table] for feature in self._spec.features]
        self._reader = BatchReader(self._spec)
        self._arguments: dict[tuple[bytes, bool], LookupArguments] = {}  # by the batch's shape
        self.lookups = PackedLookup(tables, cast(Sequence[PackedTables], self.banks), self._spread)

    def replace_tables(self, replacements: Mapping[PackedTables, PackedTables]) -> None:
        """Replaces each `PackedTables` that is a key of `replacements`, and updates the tables' sizes."""
        if replacements.keys().isdisjoint(self.lookups.packed_tables):
            return
        packed = [replacements.get(each, each) for each in self.lookups.packed_tables]
        num_rows = {
            name: config.num_embeddings for each in packed for name, (config, _, _) in each.tables.items()
        }
        self.configs = tuple(replace(config, num_embeddings=num_rows[config.name]) for config in self.configs)
        self.banks = nn.ModuleList(packed).eval()
        self._describe_features()
        self._prepare_lookups()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is derived, so that a pickle names few private classes."""
        derived = "_spec", "_reader", "lookups", "_arguments"
        return {name: value for name, value in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.quantized_collection_state(state))
        self._describe_features()
        self._prepare_lookups()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads the tables' buffers, after which the model's `version_of` is None.

        If any buffer does not suit its tables, it raises `CheckpointError` before any is loaded.
        """
        for number, packed in enumerate(self.lookups.packed_tables):
            packed.check_state(state_dict, f"{prefix}banks.{number}.")
        if (gate := gate_of(self)) and any(key.startswith(f"{prefix}banks.") for key in state_dict):
            gate.checkpoint = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, features: KeyedJaggedTensor) -> Output:
        """Looks a batch up, and returns what the trained collection would."""
        if not torch.compiler.is_compiling() and not self.anchor.is_meta:
            return self._forward_eagerly(features)
        if torch.compiler.is_dynamo_compiling() and _is_variable_batch(features):
            return torch.compiler.disable(self._forward_eagerly)(features)
        return self._forward_traced(features)

    def _forward_eagerly(self, features: KeyedJaggedTensor) -> Output:
        """`forward` in eager mode. It also takes variable batches, and its errors name the bad id."""
        batch = self._reader.read_local(Inputs.of(features, self.weighted), self.device)
        ids, offsets, weights, segments, *_ = batch.bags
        concatenated = self.pooled and batch.expansion is None
        spans = segments.array[:, [FIRST_BAG, BAGS]]
        shape = spans.tobytes(), concatenated
        arguments = self._arguments.get(shape)
        if arguments is None:
            if len(self._arguments) >= _CACHED_SHAPES:
                self._arguments.clear()
            arguments = self.lookups.build_arguments(torch.from_numpy(spans), concatenated)
            self._arguments[shape] = arguments

        bags, counts, widths = FlatBags(ids, offsets, weights), spans[:, 1].tolist(), self._widths
        skip_bad_ids = self.out_of_range == "skip"
        if concatenated:
            values, faults = self.lookups.pool_concatenated(bags, arguments, counts[0])
            batch.check_faults(batch.store_bad_id_count(faults), skip_bad_ids)
            return self._as_keyed_tensor(values)
        rows, faults = self.lookups.pool_per_feature(bags, arguments, counts)
        batch.check_faults(batch.store_bad_id_count(faults), skip_bad_ids)
        if batch.sequences is None:
            assert batch.expansion is not None
            return self._as_keyed_tensor(batch.expand_to_samples(rows).view(-1, sum(widths)))
        bag_counts, counts = batch.sequences.counts.tolist()
        if batch.expansion is not None:
            rows = matrices(batch.expand_to_samples(rows), counts, widths)
        return self._as_jagged_tensors(
            rows, batch.sequences.lengths.split(bag_counts), batch.sequences.ids.split(counts)
        )

    def _forward_traced(self, features: KeyedJaggedTensor) -> Output:
        """`forward` for symbolic sizes: under `torch.compile`, in an export and on the meta device."""
        ids, weights, lengths, safe_lengths, order = self._read_traced(features)
        keys, batch_size = torch.tensor(order, device="cpu"), safe_lengths.shape[1]
        if self.pooled:
            offsets = torch.cat([safe_lengths.new_zeros(1), safe_lengths.flatten().cumsum(0)])
            bags = FlatBags(ids, offsets, weights)
            spans = torch.stack([keys * batch_size, torch.full_like(keys, batch_size)], 1)
            arguments = self.lookups.build_arguments(spans, concatenated=True)
            values, faults = self.lookups.pool_concatenated(bags, arguments, batch_size)
            result: Output = self._as_keyed_tensor(values)
        else:
            lengths = lengths.view(safe_lengths.shape)
            counts = lengths.sum(1).cpu()
            by_key = ids.split(counts.tolist())
            feature_ids = [by_key[key] for key in order]
            spans = torch.stack([counts.cumsum(0) - counts, counts], 1)[keys]
            arguments = self.lookups.build_arguments(spans, concatenated=False)
            bags = FlatBags(ids, torch.arange(ids.shape[0] + 1, device=ids.device), None)
            rows, faults = self.lookups.pool_per_feature(bags, arguments, [n.shape[0] for n in feature_ids])
            result = self._as_jagged_tensors(rows, [lengths[key] for key in order], feature_ids)
        if self.out_of_range == "raise":
            assert_no_faults(
                faults, "an id is outside its table, expected 0 <= id < the table's number of rows"
            )
        return result


def assert_no_faults(num_faults: Tensor, message: str) -> None:
    """Raises `InputError(message)` if the one-element tensor `num_faults`, a count of bad inputs, is not 0.

    Under a trace it adds a check to the graph, which raises `RuntimeError`. A compiler may run later work
    before that check, so that work must be safe on bad input too.
    """
    if torch.compiler.is_compiling():
        # A device-side assert would end the process or its device's context; these run on the host.
        count = num_faults.item()
        torch._check(count <= 0)
        torch.ops.aten._assert_scalar(count < 1, message)  # export drops the message above, not this
    elif not num_faults.is_meta and num_faults.item():
        raise InputError(message)
