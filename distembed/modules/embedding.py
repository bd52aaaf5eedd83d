"""Tables that are called as `nn.Embedding` and `nn.EmbeddingBag` are."""

import operator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from distembed.modules.calls import TorchCall, bag_call, bags_are_weighted, embedding_call, pooling_of
from distembed.modules.single import SingleTable
from distembed.table.initial import Initial
from distembed.tables import DATA_TYPES, EmbeddingConfig, TableConfig, adopt
from distembed_kernels.memory import allocate

_INITIAL_VALUES = ("weight_init_min", "weight_init_max", "weight_init_std", "init_fn")


class Embedding(SingleTable, nn.Embedding):
    """An `nn.Embedding` that `shard` can spread over ranks.

    It takes ids of any shape, and returns a row for each in the table's dtype. Its `state_dict` has the key
    `weight`. It works wherever a collection does, and once it is sharded every rank must make each call.

    Args:
        num_embeddings: The number of rows, or with `dynamic` the capacity.
        embedding_dim: The width of a row.
        padding_idx: An id whose row starts at zero and gets no gradient. In a dynamic table it may be any
            int64, and always reads as zero.
        name: The table's name in plans, optimizers and checkpoints. It is unique in a model, and has no dot.
        device: Where the table is made. On `"meta"` it takes no memory until `shard` allocates it.
        dtype: `torch.float32`, `torch.bfloat16` or `torch.float16`; by default torch's default dtype.
        seed: Fixes the initial values. It is drawn from torch's generator when absent.
        output_dtype: The dtype of the results, if that is to differ from the table's.
        **config: Other fields of `EmbeddingConfig`, such as `dynamic` and `weight_init_std`. Without any
            for the initial values, those are standard normal.

    Raises:
        ValueError: A setting is out of range, or contradicts another.

    Example:
        >>> words = de.Embedding(50_000, 64, padding_idx=0, name="words")
        >>> words(torch.tensor([[5, 9, 0], [7, 7, 2]])).shape
        torch.Size([2, 3, 64])
    """

    pooled = weighted = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        name: str,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        seed: int | None = None,
        output_dtype: torch.dtype | None = None,
        **config: Any,
    ) -> None:
        table = _config_of(num_embeddings, embedding_dim, name, dtype, config)
        device = torch.get_default_device() if device is None else torch.device(device)
        weight = allocate(table.unsharded_shape, table.dtype, device)
        nn.Embedding.__init__(self, len(weight), table.embedding_dim, _weight=weight)
        self.num_embeddings, self.padding_idx = table.num_embeddings, _checked_padding_idx(table, padding_idx)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else operator.index(seed)
        self.init_as_table(table, Initial.of(table, seed))
        if output_dtype is not None:
            self.output_dtype = output_dtype
        self.reset_parameters()

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None, *, name: str
    ) -> Self:
        """Makes a table whose weight is `embeddings` `[rows, width]`. With `freeze` it is not trained."""
        if embeddings.dim() != 2:
            raise ValueError(f"table {name!r}: embeddings has shape {tuple(embeddings.shape)}, expected 2-D")
        rows, width = embeddings.shape
        table = cls(rows, width, padding_idx, name=name, device="meta", dtype=embeddings.dtype)
        table.weight = nn.Parameter(embeddings, requires_grad=not freeze)
        return table

    def forward(self, input: Tensor) -> Tensor:
        """Returns rows `[*input.shape, embedding_dim]`. An id outside the table raises `InputError`."""
        if self.table_module is not None:
            return self._run_sharded(input)
        settings = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return self._run_unsharded(functional.embedding, input, *settings)

    def to_torch_call(self, input: Tensor) -> TorchCall:
        return embedding_call(self._config, self.padding_idx, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, name={self._config.name!r}"


class EmbeddingBag(SingleTable, nn.EmbeddingBag):
    """The `nn.EmbeddingBag` that `shard` can spread over ranks. `from_torch` makes it."""

    pooled = True
    _fixed_by_shard = SingleTable._fixed_by_shard | {"mode", "padding_idx"}

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        """Whether the lookup takes per-id weights, which depends on `mode` and `padding_idx`."""
        return bags_are_weighted(self.mode, self.padding_idx)

    def _config_fields(self, weight: Tensor) -> dict[str, Any]:
        return super()._config_fields(weight) | {"pooling": pooling_of(self.mode, self.padding_idx)}

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns pooled rows `[bags, embedding_dim]`. It takes the arguments of `nn.EmbeddingBag`."""
        if self.table_module is not None:
            return self._run_sharded(input, offsets, per_sample_weights)
        settings = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        ends = self.include_last_offset, self.padding_idx
        return self._run_unsharded(
            functional.embedding_bag, input, offsets, *settings, per_sample_weights, *ends
        )

    def to_torch_call(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> TorchCall:
        return bag_call(self._config, self, input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, name={self._config.name!r}"


def _config_of(
    rows: int, width: int, name: str, dtype: torch.dtype | None, fields: dict[str, Any]
) -> TableConfig:
    """Builds and checks the config for the arguments of `Embedding`."""
    if all(fields.get(each) is None for each in _INITIAL_VALUES):
        fields["weight_init_std"] = 1.0
    if "data_type" not in fields:
        if (dtype := dtype or torch.get_default_dtype()) not in DATA_TYPES:
            raise ValueError(f"table {name!r}: dtype is {dtype}, expected float32, bfloat16 or float16")
        fields["data_type"] = DATA_TYPES[dtype]
    config = adopt(EmbeddingConfig(rows, width, name, **fields))
    if dtype not in (None, config.dtype):
        raise ValueError(f"table {name!r}: dtype is {dtype}, but data_type is {config.data_type}")
    if len(config.feature_names) > 1:
        raise ValueError(f"table {name!r} has several feature_names; call it once for each feature instead")
    return config


def _checked_padding_idx(config: TableConfig, given: int | None) -> int | None:
    """Returns the `given` padding id, non-negative for a fixed table. Raises `ValueError` if out of range."""
    if given is None:
        return None
    limit = 2**63 if config.dynamic else config.num_embeddings
    if not -limit <= (padding := operator.index(given)) < limit:
        raise ValueError(f"table {config.name!r}: padding_idx is {given}, expected {-limit} to {limit - 1}")
    return padding if config.dynamic else padding % limit
