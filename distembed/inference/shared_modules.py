"""The modules that replace a tied `nn.Embedding` and `nn.Linear`, and the packing of their one buffer of
quantised rows. In that buffer a *panel* is `LANES` interleaved rows, and a *step* is `STEP` codes of a row.

`distembed_kernels.panels` describes the buffer.
"""

import functools
import struct
import traceback
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distembed import flags
from distembed._torch import is_eager_cpu_tensor
from distembed.errors import InputError
from distembed_kernels.panels import HEADER_BYTES, LANES, STEP, VERSION, Layout
from distembed_kernels.registry import undispatched
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup

_HEADER = struct.Struct("<5i?")
_CHUNK_VALUES = 1 << 19
_HUGGING_FACE_SAVE = "transformers.modeling_utils", "save_pretrained"
_OUR_SAVE = "distembed.inference.shared_embedding", "_save_pretrained"
_undispatched_lookup = undispatched(shared_lookup)


@functools.cache
def _few_ids_reader(layout: Layout) -> Callable[[Tensor, Tensor], Tensor | None]:
    """Returns a fast CPU function `(packed, ids) -> rows`, which gives None for many ids or bad ones."""
    from distembed_kernels.shared_lookup.cpu import few_ids_reader  # imports Numba

    return few_ids_reader(layout)


class PackedLayer(nn.Module):
    """The base of the layers that share one quantised matrix. One owns its buffer, and the others borrow it.

    Only the owner registers the buffer. Were it registered twice, `to()` would make two copies, and
    `state_dict` and exports would list two.
    """

    packed: Tensor
    _lender: "PackedLayer | None"
    tied_to: str  # the first layer that held the same parameter before quantising

    def __init__(self, name: str, source: "Tensor | PackedLayer", layout: Layout) -> None:
        """Owns `source` if that is a buffer, or borrows the buffer of `source` if that is a layer."""
        super().__init__()
        self.name, self.layout = name, layout
        if isinstance(source, Tensor):
            self.register_buffer("packed", source)
        # Through __dict__, or the lender would become a child.
        self.__dict__["_lender"] = None if isinstance(source, Tensor) else source

    def _packed_buffer(self, operand: Tensor) -> Tensor:
        """Returns the quantised matrix's buffer. Raises `InputError` if `operand` is on another device."""
        packed = self.packed if self._lender is None else self._lender.packed
        if operand.device != packed.device:
            raise InputError(f"{self.name}: found an input on {operand.device}, expected {packed.device}")
        return packed

    def unpack(self) -> Tensor:
        """Returns the whole dequantised matrix on the CPU, in the dtype that the embedding returns."""
        owner = self._lender or self
        ids = torch.arange(self.layout.rows, device=owner.packed.device)
        step = max(1, _CHUNK_VALUES // self.layout.width)
        return torch.cat([owner.forward(some).cpu() for some in ids.split(step)])

    def extra_repr(self) -> str:
        fields = ", ".join(f"{field}={value}" for field, value in self.layout._asdict().items())
        return fields if self._lender is None else f"{fields}, buffer of {self._lender.name}"

    def _save_to_state_dict(self, *args: Any) -> None:
        """Saves the buffer, but raises `TypeError` inside a `save_pretrained` that distembed has not wrapped.

        `from_pretrained` could not read the buffer, and would leave the matrix random.
        """
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
        if _HUGGING_FACE_SAVE in callers and _OUR_SAVE not in callers:
            raise TypeError(
                f"{self.name} was quantised as part of a smaller module, so this model's save_pretrained "
                "cannot write it; call distembed.quantize_shared_embeddings on this model too"
            )
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads the buffer, or reports a load error if its header has another version or `Layout`."""
        packed = state_dict.get(f"{prefix}packed")
        if (
            self._lender is None
            and isinstance(packed, Tensor)
            and (problem := _why_not_loadable(packed, self.layout))
        ):
            errors = rest[-1]
            errors.append(f"{prefix}packed: {problem}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


class SharedEmbedding(PackedLayer):
    """Looks rows up in the packed matrix, and returns them in the dtype that a float weight would have."""

    def __init__(
        self, name: str, source: Tensor | PackedLayer, layout: Layout, original: nn.Embedding
    ) -> None:
        super().__init__(name, source, layout)
        self.num_embeddings, self.embedding_dim = layout.rows, layout.width
        self.padding_idx, self.dtype = original.padding_idx, original.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        """Returns the dequantised rows `[..., embedding_dim]` of ids `[...]`."""
        if is_eager_cpu_tensor(input) and flags.value("backend") in ("auto", "numba"):
            # Through `_buffers`, since a module's `__getattr__` takes as long as the lookup of one token.
            packed = (self._lender or self)._buffers["packed"]
            if type(packed) is Tensor and (few := _few_ids_reader(self.layout)(packed, input)) is not None:
                return few if self.dtype is torch.float32 else few.to(self.dtype)
        if input.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{self.name}: found ids of {input.dtype}, expected int32 or int64")
        packed = self._packed_buffer(input)
        lookup = (
            _undispatched_lookup if is_eager_cpu_tensor(input) and type(packed) is Tensor else shared_lookup
        )
        try:
            rows = lookup(packed, input if input.ndim == 1 else input.flatten(), *self.layout)
        except IndexError as error:
            raise InputError(f"{self.name}: {error}") from None
        rows = rows if self.dtype is torch.float32 else rows.to(self.dtype)
        return rows if input.ndim == 1 else rows.view(*input.shape, self.embedding_dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Makes `to(dtype)` and `half()` change the dtype of the rows returned, and not the buffer."""
        # `half()` and its kin skip integer buffers, so ask what they would have done to a weight.
        if fn(torch.empty(0, dtype=torch.uint8, device="cpu")).dtype != torch.uint8:
            raise TypeError(f"{self.name}: packed bytes cannot be cast; use to(dtype) in place of type()")
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)


class SharedLinear(PackedLayer):
    """Multiplies by the packed matrix and adds the original layer's own bias parameter."""

    def __init__(self, name: str, source: PackedLayer, layout: Layout, original: nn.Linear) -> None:
        super().__init__(name, source, layout)
        self.out_features, self.in_features = layout.rows, layout.width
        self.register_parameter("bias", original.bias)

    def forward(self, input: Tensor) -> Tensor:
        """Returns logits `[..., out_features]` for input `[..., in_features]`, in the input's dtype."""
        if not input.is_floating_point() or input.shape[-1:] != (self.in_features,):
            raise InputError(
                f"{self.name}: found {input.dtype} {list(input.shape)}, "
                f"expected floating point [..., {self.in_features}]"
            )
        out = shared_linear(self._packed_buffer(input), input.reshape(-1, self.in_features), *self.layout)
        if self.bias is not None:
            out += self.bias
        return out.to(input.dtype).view(*input.shape[:-1], self.out_features)


def pack(weight: Tensor, layout: Layout) -> Tensor:
    """Quantises `weight` `[rows, width]` into a new uint8 buffer. Raises `ValueError` if it is not finite."""
    layout.validate()
    packed = torch.zeros(layout.bounds[-1], dtype=torch.uint8, device=weight.device)
    if weight.is_meta:
        return packed
    packed[: _HEADER.size] = torch.tensor(list(_HEADER.pack(VERSION, *layout)), dtype=torch.uint8)
    scales, words, zeros = layout.sections(packed)
    panels_per_chunk = max(1, _CHUNK_VALUES // (LANES * layout.width))
    for first in range(0, layout.panels, panels_per_chunk):
        chunk = weight.detach()[first * LANES : (first + panels_per_chunk) * LANES].float()
        chunk = F.pad(chunk, (0, 0, 0, -len(chunk) % LANES))
        scale, zero, codes = _quantize(chunk.unflatten(1, (-1, layout.group_size)), layout)
        if not scale.isfinite().all():
            row = first * LANES + int(scale.isfinite().logical_not().nonzero()[0, 0])
            raise ValueError(f"row {row} holds a NaN or an infinity, or spans more than float32 can")
        scales[first : first + panels_per_chunk] = _interleave_rows(scale.squeeze(2))
        words[first : first + panels_per_chunk] = _interleave_rows(
            _pack_bits(codes.reshape(len(chunk), -1, STEP), layout.bits)
        )
        if zeros is not None:
            zeros[first : first + panels_per_chunk] = _interleave_rows(zero.squeeze(2))
    return packed


def _why_not_loadable(packed: Tensor, layout: Layout) -> str | None:
    """Returns why `packed` is not a buffer that `pack` wrote for `layout`, or None if it is."""
    if packed.dtype != torch.uint8 or packed.dim() != 1 or len(packed) < HEADER_BYTES:
        return f"expected a packed uint8 buffer, found {packed.dtype} {list(packed.shape)}"
    if packed.is_meta:
        return None
    version, *fields = _HEADER.unpack(bytes(packed[: _HEADER.size].tolist()))
    if version != VERSION:
        return f"expected format version {VERSION}, found {version}"
    return None if Layout(*fields) == layout else f"expected {layout}, found {Layout(*fields)}"


def _quantize(groups: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Quantises `[rows, groups, group size]`. Returns `(scales, zero points, codes)`.

    The first two are `[rows, groups, 1]`. Zero points and codes run from 0 to `2**bits - 1`.
    """
    top = 2**layout.bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scale = torch.maximum(-low, high) / (top / 2) if layout.symmetric else (high - low) / top
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    if layout.symmetric:
        zero = torch.full_like(scale, 2 ** (layout.bits - 1))
    else:
        zero = (-(low / scale).round()).clamp(0, top)
    return scale, zero, (groups * scale.reciprocal()).round_().add_(zero).clamp_(0, top)


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs `bits`-bit codes `[rows, steps, STEP]` tightly into int16 `[rows, steps, bits]`."""
    position = torch.arange(STEP, dtype=torch.int32, device=codes.device) * bits
    pairs = codes.new_zeros(*codes.shape[:2], bits, dtype=torch.int32)
    pairs.index_add_(2, position // 16, codes.int() << (position % 16))
    # What overflows a word starts the next. The last word never overflows, so the roll brings in zero.
    return (pairs | (pairs >> 16).roll(1, 2)).to(torch.int16)


def _interleave_rows(rows: Tensor) -> Tensor:
    """Rearranges `[rows, ...]` as `[panels, ..., LANES]`, so that a panel's rows are interleaved."""
    return rows.unflatten(0, (-1, LANES)).movedim(1, -1)
