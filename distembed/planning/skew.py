"""Estimates from a sample how a table's ids are spread over its rows, and how often they repeat."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from distembed.errors import PlanError
from distembed.planning.validation import amount, integers, items, set_frozen

QUANTILES = 96
EVEN_RANGES = 16
SUBSAMPLES = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 1)


@dataclass(frozen=True)
class Skew:
    """A histogram of sampled ids over row ranges, with each range's distinct ids at several sample sizes."""

    edges: tuple[int, ...]  # [ranges + 1], from 0 to the table's rows
    ids: tuple[int, ...]  # [ranges] how many of the sample's fall in each
    draws: tuple[float, ...]  # [sizes] the sample sizes, rising
    distinct: tuple[tuple[float, ...], ...]  # [sizes][ranges]

    def __post_init__(self) -> None:
        edges, ids = integers("edges", self.edges, 0), integers("ids", self.ids, 0)
        draws = tuple(amount("a sample size", size, positive=True) for size in items("draws", self.draws))
        distinct = tuple(tuple(amount("a count", n) for n in row) for row in items("distinct", self.distinct))
        if (
            not sum(ids)
            or len(draws) < 2
            or len(edges) != len(ids) + 1
            or edges[0] != 0
            or [len(row) for row in distinct] != [len(ids)] * len(draws)
            or any(low >= high for low, high in (*pairwise(edges), *pairwise(draws)))
        ):
            raise PlanError("the skew is not a histogram of ids over rising ranges of rows")
        set_frozen(self, edges=edges, ids=ids, draws=draws, distinct=distinct)

    @classmethod
    def from_sample(cls, sample: np.ndarray, num_rows: int) -> Skew:
        """Builds the histogram of a `sample` of ids from a table with `num_rows` rows."""
        ids, counts = np.unique(sample, return_counts=True)
        at = np.searchsorted(counts.cumsum(), np.arange(1, QUANTILES + 1) * len(sample) / QUANTILES)
        hot = at[counts[at] * QUANTILES > len(sample)]  # such a row is a range of its own
        even = [num_rows * i // EVEN_RANGES for i in range(EVEN_RANGES + 1)]
        edges = np.unique(np.concatenate([even, ids[at] + 1, ids[hot]]))
        ranges = np.searchsorted(edges, ids, side="right") - 1

        def sum_per_range(values: np.ndarray) -> np.ndarray:
            """Sums one value per distinct id into the histogram's row ranges."""
            return np.bincount(ranges, values, len(edges) - 1)

        # A row seen c times is in a random part p of the sample with probability 1 - (1 - p)^c.
        distinct = [sum_per_range(1 - (1 - part) ** counts).round(3).tolist() for part in SUBSAMPLES]
        draws = tuple(part * len(sample) for part in SUBSAMPLES)
        return cls(tuple(edges.tolist()), tuple(sum_per_range(counts).tolist()), draws, tuple(distinct))

    def expected_distinct(self, num_ids: float) -> np.ndarray:
        """Returns the expected number of distinct rows that `num_ids` ids touch in each row range, [ranges].

        It follows a power law through the two nearest sample sizes.
        """
        above = min(max(int(np.searchsorted(self.draws, num_ids)), 1), len(self.draws) - 1)
        low, high = (np.maximum(self.distinct[size], 1e-9) for size in (above - 1, above))
        power = np.log(high / low) / np.log(self.draws[above] / self.draws[above - 1])
        law = high * (num_ids / self.draws[above]) ** power.clip(1e-3, 1)
        return np.minimum(
            law, expected_distinct_uniform(num_ids, np.diff(self.edges), np.divide(self.ids, sum(self.ids)))
        )


def expected_distinct_uniform(num_ids: float, range_sizes: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Returns the expected number of distinct rows that `num_ids` ids touch in each row range, if a range
    gets its `share` of the ids and its rows are equally likely.
    """
    return np.minimum(
        -range_sizes * np.expm1(num_ids * np.log1p(-np.minimum(share / range_sizes, 1 - 1e-12))),
        num_ids * share,
    )
