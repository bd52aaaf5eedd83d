"""Initial values, which depend on the seed, table name, row and column only."""

import hashlib
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from distembed.tables import TableConfig
from distembed_kernels.initial import initialise


class Initial(NamedTuple):
    key: int  # also keys the table's rounding noise
    low: float
    high: float
    # Of a table that has grown: for each size that it had, that size and the three numbers of its rows.
    earlier: tuple[tuple[int, int, float, float], ...] = ()

    @classmethod
    def of(cls, config: TableConfig, seed: int) -> "Initial":
        digest = hashlib.blake2b(f"{seed}/{config.name}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little", signed=True)
        return cls(key, float(config.get_weight_init_min()), float(config.get_weight_init_max()))

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Initial":
        key, low, high, earlier = fields
        return cls(key, low, high, tuple(map(tuple, earlier)))

    def fill(
        self, out: Tensor, first_row: int = 0, first_column: int = 0, rows: Tensor | None = None
    ) -> None:
        """Line `i` of `out` becomes row `first_row + i` of the table, or `first_row + rows[i]`.

        `rows` ascend.
        """
        stops = [max(size - first_row, 0) for size, *_ in self.earlier]
        if stops and rows is not None:
            stops = rows.cpu().numpy().searchsorted(stops).tolist()
        draws = [*(each[1:] for each in self.earlier), self[:3]]
        for (start, stop), (key, low, high) in zip(pairwise([0, *stops, len(out)]), draws, strict=True):
            if rows is None and start < min(stop, len(out)):
                initialise(out[start:stop], key, first_row + start, None, first_column, low, high)
            elif rows is not None and start < stop:
                initialise(out[start:stop], key, first_row, rows[start:stop], first_column, low, high)
