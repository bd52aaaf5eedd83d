"""The quantised matrix that a language model's input embedding and output layer share, packed in one uint8
buffer. It holds scales, codes (in 16-bit *words*) and zero points, in *panels* of `LANES` rows.

Rows are stored in zero-padded panels of `LANES`, with the row as the innermost axis, so one vector
instruction advances a whole panel's dot products and none has to sum across lanes. In order:

    header  int32 [16]                            version, then the fields of `Layout`, then zeros
    scales  float32 [panels, groups, LANES]
    words   int16 [panels, steps, bits, LANES]    a step is `STEP` codes as a bit stream, lowest bit first
    zeros   uint8 [panels, groups, LANES]         absent when symmetric, where every zero is 2^(bits − 1)

Codes and zeros are unsigned: 2^(bits − 1) above the signed ones. A value is scale × (code − zero).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

VERSION = 1
LANES = 16
STEP = 16  # this many codes fill `bits` words exactly, whatever `bits` is
HEADER_BYTES = 64


class Layout(NamedTuple):
    """The shape and quantisation of a packed matrix. The ops take these fields as their last arguments."""

    rows: int
    width: int
    bits: int
    group_size: int
    symmetric: bool

    @property
    def panels(self) -> int:
        """The number of panels, or groups of `LANES` rows, in which the matrix is stored."""
        return -(-self.rows // LANES)

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The byte offsets of the scales, the codes and the zero points, and the buffer's size."""
        groups = self.panels * LANES * (self.width // self.group_size)
        words = HEADER_BYTES + 4 * groups
        zeros = words + self.panels * LANES * self.width * self.bits // 8
        return HEADER_BYTES, words, zeros, zeros if self.symmetric else zeros + groups

    def validate(self) -> None:
        """Raises `ValueError` for an empty matrix, or `bits` or a `group_size` that no kernel supports."""
        if not 1 <= self.bits <= 8:
            raise ValueError(f"bits must be 1 to 8, found {self.bits}")
        if self.rows < 1 or self.width < 1:
            raise ValueError(f"the matrix must not be empty, found {self.rows} × {self.width}")
        if self.group_size < 1 or self.group_size % STEP or self.width % self.group_size:
            raise ValueError(
                f"group_size must be a multiple of {STEP} that divides the width {self.width}, "
                f"found {self.group_size}"
            )

    def check(self, packed: Tensor, operand: Tensor) -> None:
        """Raises `ValueError` unless `packed` fits this layout, and is on the device of `operand`."""
        self.validate()
        size = self.bounds[-1]
        if packed.dtype != torch.uint8 or packed.shape != (size,) or not packed.is_contiguous():
            raise ValueError(
                f"{self} needs {size} contiguous uint8 values, found {packed.dtype} {list(packed.shape)}"
            )
        if operand.device != packed.device:
            raise ValueError(f"the input is on {operand.device}, the packed matrix on {packed.device}")

    def sections(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns views into `packed` of the scales, the codes and the zero points (None if symmetric)."""
        scales, words, zeros, _ = self.bounds
        return (
            packed[scales:words].view(torch.float32).view(self.panels, -1, LANES),
            packed[words:zeros].view(torch.int16).view(self.panels, -1, self.bits, LANES),
            None if self.symmetric else packed[zeros:].view(self.panels, -1, LANES),
        )

    def slices(self, device: torch.device) -> Iterator[Tensor]:
        """Yields all row numbers in up to 16 chunks: small enough to decode at once, and few to trace."""
        size = max(256, -(-self.rows // 16))
        for start in range(0, self.rows, size):
            yield torch.arange(start, min(start + size, self.rows), device=device)

    def decode(self, packed: Tensor, ids: Tensor) -> Tensor:
        """Dequantises the rows `ids`, which must be in range, to float32 [ids, width] in plain torch."""
        scales, words, zeros = self.sections(packed)
        panel, lane = ids.long() // LANES, ids.long() % LANES
        low = words[panel, :, :, lane].int() & 0xFFFF  # [ids, steps, bits]
        pairs = low | (low.roll(-1, 2) * 2**16)  # a code may straddle two words; ONNX has no `<<` or `>>`
        position = torch.arange(STEP, dtype=torch.int32, device=ids.device) * self.bits
        codes = pairs[:, :, position.long() // 16].bitwise_right_shift(position % 16) & (2**self.bits - 1)
        codes = codes.flatten(1).unflatten(1, (self.width // self.group_size, self.group_size))
        zero = 2 ** (self.bits - 1) if zeros is None else zeros[panel, :, lane].unsqueeze(2)
        return ((codes - zero) * scales[panel, :, lane].unsqueeze(2)).flatten(1)
