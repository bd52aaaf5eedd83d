"""The quantised collection that replaces a trained one in an inference copy."""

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
    safe_lengths: Tensor  # int64 [keys, batch], all zero if any is bad, since a compiler may check them late
    keys: list[int]  # the position of each feature's key


def move_to(tensor: _MaybeTensor, device: torch.device) -> _MaybeTensor:
    """Returns `tensor.to(device)`, but adds no node to a traced graph if it is already there. None stays
    None.
    """
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def as_int64(integers: Tensor) -> Tensor:
    """Returns `integers.long()`, but adds no node to a traced graph if they are already int64."""
    return integers if integers.dtype == torch.int64 else integers.long()


def _is_variable(features: KeyedJaggedTensor) -> bool:
    """Returns whether this is a variable batch, whose keys have their own numbers of bags."""
    return features.variable_stride_per_key() or features.inverse_indices_or_none() is not None


def _out_of_range(collection: Collection) -> OutOfRange:
    """Returns what a trained or quantised collection does with an id outside its table."""
    if isinstance(collection, InferenceCollection):
        return collection.out_of_range
    return "skip" if collection.skips_bad_ids else "raise"


class InferenceCollection(Collection):
    """The base of the quantised and the portable collection.

    It takes over the configs, options and forward hooks of `original`, and returns results on `device`.
    """

    anchor: Tensor
    out_of_range: OutOfRange = "raise"
    output_dtype: torch.dtype = torch.float32

    def __init__(self, original: Collection, device: torch.device) -> None:
        """Copies the configs, settings and hooks of `original`. Raises `TypeError` if that overrides
        `forward`.
        """
        super().__init__()
        is_single = isinstance(original, SingleTable)  # whose `forward` and hooks go to `served_module`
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
        self.out_of_range = _out_of_range(original)
        self.output_dtype = torch.float32 if is_single else original.output_dtype  # type: ignore[assignment]
        self._need_indices = not (self.pooled or is_single) and original.need_indices()  # type: ignore[operator]
        self._describe_features()
        # A buffer, so that `to` moves the results along with the tables.
        self.register_buffer("anchor", torch.zeros(1, dtype=torch.uint8, device=device), persistent=False)

    def _describe_features(self) -> None:
        """Derives the output's feature names and widths from the table configs."""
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

    def _rounded(self, rows: Tensor) -> Tensor:
        """Casts float32 results to `output_dtype`."""
        return rows if rows.dtype == self.output_dtype else rows.to(self.output_dtype)

    def _keyed(self, values: Tensor) -> KeyedTensor:
        """Wraps pooled rows `[batch, Σ widths]` as the collection's result."""
        return KeyedTensor(list(self._names), list(self._widths), self._rounded(values))

    def _jagged(
        self, rows: Sequence[Tensor], lengths: Sequence[Tensor], ids: Sequence[Tensor]
    ) -> dict[str, JaggedTensor]:
        """Wraps each feature's rows, lengths and ids as the result of a sequence collection."""
        return {
            name: JaggedTensor(
                self._rounded(rows[feature]), ids[feature] if self._need_indices else None, lengths[feature]
            )
            for feature, name in enumerate(self._names)
        }

    def _read_traced(self, features: KeyedJaggedTensor) -> TracedBatch:
        """Checks a batch and moves it to the device, using only ops that work on symbolic sizes."""
        order = feature_key_positions(self._spec, features.keys())
        ids, lengths = move_to(features.values(), self.device), move_to(features.lengths(), self.device)
        if ids.is_floating_point() or lengths.is_floating_point():
            raise InputError(f"ids and lengths are {ids.dtype} and {lengths.dtype}, expected integers")
        if _is_variable(features):
            raise InputError("a variable batch cannot be traced, expected one batch size for all keys")
        weights = None
        if self.weighted:
            weights = features.weights().to(self.device, torch.float32).contiguous()
            torch._check(weights.shape[0] == ids.shape[0], lambda: "expected a weight for each id")
        count, sizes = ids.shape[0], as_int64(lengths)
        faults = (sizes.clamp(0, count) != sizes).sum() + (sizes.sum() != count)
        assert_no_faults(faults, "the bags' lengths are negative or do not add up to the number of ids")
        ids = ids if ids.dtype == torch.int32 else as_int64(ids)
        safe_lengths = (sizes * (faults == 0)).view(len(features.keys()), -1)
        return TracedBatch(ids.contiguous(), weights, lengths, safe_lengths, order)


class QuantizedCollection(InferenceCollection):
    """A frozen collection whose tables are packed byte buffers, on one device or several.

    Pickles name this class and its attributes.
    """

    def __init__(
        self, original: Collection, packed_tables: Sequence[PackedTables], devices: Sequence[torch.device]
    ) -> None:
        """Builds an inference copy of `original` that looks up in `packed_tables`, with results on
        `devices[0]`.
        """
        super().__init__(original, devices[0])
        self.banks = nn.ModuleList(packed_tables)  # the name is in the keys of saved `state_dict`s
        self._spread = len(devices) > 1
        self._prepare_lookups()

    def _prepare_lookups(self) -> None:
        """Builds all that is derived from the tables, and that a pickle therefore leaves out."""
        tables = [self.configs[feature.table] for feature in self._spec.features]
        self._reader = BatchReader(self._spec)
        self._arguments: dict[tuple[bytes, bool], LookupArguments] = {}  # by the batch's shape
        self.lookups = PackedLookup(tables, cast(Sequence[PackedTables], self.banks), self._spread)

    def replace_tables(self, replacements: Mapping[PackedTables, PackedTables]) -> None:
        """Swaps in rebuilt `PackedTables`, which hold the same tables, possibly grown."""
        if replacements.keys().isdisjoint(self.lookups.packed_tables):
            return
        packed = [replacements.get(each, each) for each in self.lookups.packed_tables]
        rows = {
            name: config.num_embeddings for each in packed for name, (config, _, _) in each.tables.items()
        }
        self.configs = tuple(replace(config, num_embeddings=rows[config.name]) for config in self.configs)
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
        """Checks every buffer before any is loaded, so that new rows are never paired with an old remap."""
        for number, packed in enumerate(self.lookups.packed_tables):
            packed.check_state(state_dict, f"{prefix}banks.{number}.")
        if (gate := gate_of(self)) and any(key.startswith(f"{prefix}banks.") for key in state_dict):
            gate.checkpoint = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, features: KeyedJaggedTensor) -> Output:
        """Looks a batch up, and returns what the trained collection would."""
        if not torch.compiler.is_compiling() and not self.anchor.is_meta:
            return self._forward_eagerly(features)
        if torch.compiler.is_dynamo_compiling() and _is_variable(features):
            return torch.compiler.disable(self._forward_eagerly)(features)
        return self._forward_traced(features)

    def _forward_eagerly(self, features: KeyedJaggedTensor) -> Output:
        """The lookup outside a trace. It takes variable batches, and its errors name the bad id."""
        batch = self._reader.read_local(Inputs.of(features, self.weighted), self.device)
        ids, offsets, weights, segments, *_ = batch.bags
        concatenated = self.pooled and batch.expansion is None
        spans = segments.array[:, [FIRST_BAG, BAGS]]
        shape = spans.tobytes(), concatenated
        arguments = self._arguments.get(shape)
        if arguments is None:
            if len(self._arguments) >= _CACHED_SHAPES:
                self._arguments.clear()
            arguments = self.lookups.arguments(torch.from_numpy(spans), concatenated)
            self._arguments[shape] = arguments

        bags, counts, widths = FlatBags(ids, offsets, weights), spans[:, 1].tolist(), self._widths
        skip_bad_ids = self.out_of_range == "skip"
        if concatenated:
            values, faults = self.lookups.concatenated(bags, arguments, counts[0])
            batch.check_faults(batch.store_bad_id_count(faults), skip_bad_ids)
            return self._keyed(values)
        rows, faults = self.lookups.per_feature(bags, arguments, counts)
        batch.check_faults(batch.store_bad_id_count(faults), skip_bad_ids)
        if batch.sequences is None:
            assert batch.expansion is not None
            return self._keyed(batch.expand_to_samples(rows).view(-1, sum(widths)))
        bag_counts, counts = batch.sequences.counts.tolist()
        if batch.expansion is not None:
            rows = matrices(batch.expand_to_samples(rows), counts, widths)
        return self._jagged(
            rows, batch.sequences.lengths.split(bag_counts), batch.sequences.ids.split(counts)
        )

    def _forward_traced(self, features: KeyedJaggedTensor) -> Output:
        """The lookup for symbolic sizes: under `torch.compile`, in an export and on the meta device."""
        ids, weights, lengths, safe_lengths, order = self._read_traced(features)
        keys, size = torch.tensor(order, device="cpu"), safe_lengths.shape[1]
        if self.pooled:
            offsets = torch.cat([safe_lengths.new_zeros(1), safe_lengths.flatten().cumsum(0)])
            bags = FlatBags(ids, offsets, weights)
            spans = torch.stack([keys * size, torch.full_like(keys, size)], 1)
            arguments = self.lookups.arguments(spans, concatenated=True)
            values, faults = self.lookups.concatenated(bags, arguments, size)
            result: Output = self._keyed(values)
        else:
            lengths = lengths.view(safe_lengths.shape)
            counts = lengths.sum(1).cpu()
            by_key = ids.split(counts.tolist())
            named = [by_key[key] for key in order]
            spans = torch.stack([counts.cumsum(0) - counts, counts], 1)[keys]
            arguments = self.lookups.arguments(spans, concatenated=False)
            bags = FlatBags(ids, torch.arange(ids.shape[0] + 1, device=ids.device), None)
            rows, faults = self.lookups.per_feature(bags, arguments, [n.shape[0] for n in named])
            result = self._jagged(rows, [lengths[key] for key in order], named)
        if self.out_of_range == "raise":
            assert_no_faults(
                faults, "an id is outside its table, expected 0 <= id < the table's number of rows"
            )
        return result


def assert_no_faults(faults: Tensor, message: str) -> None:
    """Raises unless the one-element tensor `faults` is 0: `InputError`, or in a traced program
    `RuntimeError`.

    A compiler may run later work before the check, so that work must be safe on bad input too.
    """
    if torch.compiler.is_compiling():
        # A device-side assert would end the process or its device's context; these run on the host.
        count = faults.item()
        torch._check(count <= 0)
        torch.ops.aten._assert_scalar(count < 1, message)  # export drops the message above, not this
    elif not faults.is_meta and faults.item():
        raise InputError(message)
