"""Initial values, which depend on the seed, table name, row and column only."""

import hashlib
from typing import NamedTuple

from torch import Tensor

from distembed.tables import TableConfig
from distembed_kernels.initial import initialise


class Initial(NamedTuple):
    key: int  # also keys the table's rounding noise
    low: float
    high: float

    @classmethod
    def of(cls, config: TableConfig, seed: int) -> "Initial":
        digest = hashlib.blake2b(f"{seed}/{config.name}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little", signed=True)
        return cls(key, float(config.get_weight_init_min()), float(config.get_weight_init_max()))

    def fill(
        self, out: Tensor, first_row: int = 0, first_column: int = 0, rows: Tensor | None = None
    ) -> None:
        """Line `i` of `out` becomes row `first_row + i` of the table, or `first_row + rows[i]`."""
        initialise(out, self.key, first_row, rows, first_column, self.low, self.high)
