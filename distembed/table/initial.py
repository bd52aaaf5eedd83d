"""Initial values, which depend on the seed, table name, row and column only."""

import hashlib
from itertools import pairwise
from math import isclose
from typing import Any, NamedTuple

from torch import Tensor

from distembed.tables import TableConfig
from distembed_kernels.initial import initialise

_UNTRUNCATED = 8  # standard deviations; no draw goes beyond 6.3


class Distribution(NamedTuple):
    """Uniform on `[low, high]` if `std` is 0; else a normal centred on that interval and truncated to it."""

    low: float
    high: float
    std: float = 0.0

    @classmethod
    def normal(cls, mean: float, std: float) -> "Distribution":
        return cls(float(mean - _UNTRUNCATED * std), float(mean + _UNTRUNCATED * std), float(std))

    @classmethod
    def truncated(cls, mean: float, std: float, low: float, high: float) -> "Distribution | None":
        """Returns a normal distribution cut at `low` and `high`, or None unless they centre on the mean."""
        below, above = (min(distance, _UNTRUNCATED * std) for distance in (mean - low, high - mean))
        return cls(float(mean - below), float(mean + above), float(std)) if isclose(below, above) else None


class Initial(NamedTuple):
    """A table's initial values, as a hash key and a `Distribution`."""

    key: int  # also keys the table's rounding noise
    low: float
    high: float
    # If the table has grown: each size that it had, followed by the `draw` of the rows up to there.
    earlier: tuple[tuple[Any, ...], ...] = ()
    std: float = 0.0

    @classmethod
    def of(cls, config: TableConfig, seed: int) -> "Initial":
        """Returns the config's initial distribution, with a random key from `seed` and the table's name."""
        digest = hashlib.blake2b(f"{seed}/{config.name}".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little", signed=True)
        if config.weight_init_std is not None:
            return cls(key, 0.0, 0.0).drawing_from(Distribution.normal(0.0, config.weight_init_std))
        return cls(key, float(config.get_weight_init_min()), float(config.get_weight_init_max()))

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Initial":
        key, low, high, earlier, std = fields
        return cls(key, low, high, tuple(map(tuple, earlier)), std)

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.low, self.high, self.std)

    @property
    def draw(self) -> tuple[Any, ...]:
        """The random generator's arguments: `(key, low, high)`, and then `std` for a normal distribution."""
        return (*self[:3], self.std) if self.std else self[:3]

    def drawing_from(self, distribution: Distribution) -> "Initial":
        """Returns an `Initial` with the same key that draws all rows from `distribution`."""
        return Initial(self.key, distribution.low, distribution.high, (), distribution.std)

    def fill(
        self, out: Tensor, first_row: int = 0, first_column: int = 0, rows: Tensor | None = None
    ) -> None:
        """Writes initial values to `out` `[rows, columns]`.

        `out[i]` gets row `first_row + i` of the table, or `first_row + rows[i]` if ascending `rows` are
        given.
        """
        stops = [max(size - first_row, 0) for size, *_ in self.earlier]
        if stops and rows is not None:
            stops = rows.cpu().numpy().searchsorted(stops).tolist()
        draws = [*(each[1:] for each in self.earlier), self.draw]
        for (start, stop), (key, *numbers) in zip(pairwise([0, *stops, len(out)]), draws, strict=True):
            if rows is None and start < min(stop, len(out)):
                initialise(out[start:stop], key, first_row + start, None, first_column, *numbers)
            elif rows is not None and start < stop:
                initialise(out[start:stop], key, first_row, rows[start:stop], first_column, *numbers)
