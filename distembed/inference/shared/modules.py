"""The modules that stand in for a tied `nn.Embedding` and `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from distembed.errors import InputError
from distembed.inference.shared.packing import mismatch
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup


class _Reader(nn.Module):
    """A module over a packed matrix, which it owns or borrows.

    Only the owner registers the buffer. Were it registered twice, `to()` would make two copies, and
    `state_dict` and exports would list two.
    """

    packed: Tensor
    _lender: "_Reader | None"

    def __init__(self, name: str, source: "Tensor | _Reader", layout: Layout) -> None:
        super().__init__()
        self.name, self.layout = name, layout
        if isinstance(source, Tensor):
            self.register_buffer("packed", source)
        # Through __dict__, or the lender would become a child.
        self.__dict__["_lender"] = None if isinstance(source, Tensor) else source

    def _matrix(self, operand: Tensor) -> Tensor:
        packed = self.packed if self._lender is None else self._lender.packed
        if operand.device != packed.device:
            raise InputError(f"{self.name}: found an input on {operand.device}, expected {packed.device}")
        return packed

    def extra_repr(self) -> str:
        fields = ", ".join(f"{field}={value}" for field, value in self.layout._asdict().items())
        return fields if self._lender is None else f"{fields}, buffer of {self._lender.name}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        packed = state_dict.get(f"{prefix}packed")
        if self._lender is None and isinstance(packed, Tensor) and (problem := mismatch(packed, self.layout)):
            errors = rest[-1]
            errors.append(f"{prefix}packed: {problem}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


class SharedEmbedding(_Reader):
    """Looks rows up in the packed matrix, and returns them in the dtype that a float weight would have."""

    def __init__(self, name: str, source: Tensor | _Reader, layout: Layout, original: nn.Embedding) -> None:
        super().__init__(name, source, layout)
        self.num_embeddings, self.embedding_dim = layout.rows, layout.width
        self.padding_idx, self.dtype = original.padding_idx, original.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{self.name}: found ids of {input.dtype}, expected int32 or int64")
        try:
            rows = shared_lookup(self._matrix(input), input.flatten(), *self.layout)
        except IndexError as error:
            raise InputError(f"{self.name}: {error}") from None
        return rows.to(self.dtype).view(*input.shape, self.embedding_dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `half()` and its kin skip integer buffers, so ask what they would have done to a weight.
        if fn(torch.empty(0, dtype=torch.uint8, device="cpu")).dtype != torch.uint8:
            raise TypeError(f"{self.name}: packed bytes cannot be cast; use to(dtype) in place of type()")
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)


class SharedLinear(_Reader):
    """Multiplies by the packed matrix and adds the original layer's own bias parameter."""

    def __init__(self, name: str, source: _Reader, layout: Layout, original: nn.Linear) -> None:
        super().__init__(name, source, layout)
        self.out_features, self.in_features = layout.rows, layout.width
        self.register_parameter("bias", original.bias)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point() or input.shape[-1:] != (self.in_features,):
            raise InputError(
                f"{self.name}: found {input.dtype} {list(input.shape)}, "
                f"expected floating point [..., {self.in_features}]"
            )
        out = shared_linear(self._matrix(input), input.reshape(-1, self.in_features), *self.layout)
        if self.bias is not None:
            out += self.bias
        return out.to(input.dtype).view(*input.shape[:-1], self.out_features)
