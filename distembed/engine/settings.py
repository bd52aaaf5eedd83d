"""The options of `shard` that the engine follows on every call."""

import warnings
from dataclasses import dataclass

import torch

from distembed import flags

INT32_LIMIT = 2**31  # counts and shard rows from here up need int64


@dataclass
class Settings:
    index_dtype: torch.dtype = torch.int64
    comm_dtype: torch.dtype | None = None
    skip_bad_ids: bool = False
    warned: bool = False

    def narrows(self, largest: int, what: str) -> bool:
        """Whether this rank may use int32 for numbers up to `largest`, which counts `what`."""
        if self.index_dtype != torch.int32 or not flags.enabled("int32_indices"):
            return False
        if largest >= INT32_LIMIT and not self.warned:
            self.warned = True
            warnings.warn(f"{largest} {what} are too many for int32 indices; using int64 there", stacklevel=2)
        return largest < INT32_LIMIT
