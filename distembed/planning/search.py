"""Searches for the sharding option of each unit that gives the shortest step.

Cutting a table adds work in total, but lets ranks share it. So each *trial* sets a cap on a cell's load,
gives every unit its cheapest option under that cap, and packs the cells onto ranks. The best trial is then
improved one unit at a time. Nothing is random or timed, so the same inputs give the same plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from distembed.planning.candidates import (
    DEVICE_MEMORY,
    HOST_MEMORY,
    LOOKUPS,
    REQUESTER_MEMORY,
    REQUESTER_TIME,
    TIMES,
    Candidates,
)
from distembed.planning.cost import ALL_REDUCE, EXTRA_ROUNDS, fixed_work, seconds
from distembed.planning.groups import ShardingGroup
from distembed.planning.packing import Packing

Choices = tuple[int, ...]  # an option for each unit

TIME_CAPS = (1, 1 / 2, 1 / 4, 1 / 8, 0)  # on a cell's time, as a share of the mean rank's in each phase
LOOKUP_CAP = 0.6  # the same for the bytes that it looks up, low enough for two cells to share a rank
# Tried in turn while the tables do not fit: the cap on a cell's memory as a share of a rank's, and how much
# memory counts against time.
MEMORY_PRESSURES = ((1, 0), (1 / 2, 0.1), (1 / 4, 1), (1 / 16, 10), (1 / 64, 100), (0, 1e4))
UNITS_PACKED = 2500  # the budget for each of those, and again for improving the best trial
SLACK = 1.03  # with many units, a step may be this much longer if that evens out the lookups
MANY_UNITS = 256  # with more units than this, one unit's option matters little
WORTHWHILE = 1.005  # a later trial must be faster by this factor to replace the best


class Search:
    """Its arrays list the options of all units end to end, and `starts` has each unit's first position."""

    def __init__(
        self, candidate_sets: Sequence[Candidates], group: ShardingGroup, limits: np.ndarray
    ) -> None:
        """Gathers all units' sharding options and loads into flat arrays, and sets the search's budget."""
        self.candidate_sets, self.group, self.limits = candidate_sets, group, limits
        sizes = [len(candidates.options) for candidates in candidate_sets]
        self.starts, self.unit = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(candidate_sets)), sizes)
        self.total = np.concatenate([candidates.total for candidates in candidate_sets])
        self.heaviest = np.concatenate([candidates.heaviest for candidates in candidate_sets])
        self.extra_collectives = np.concatenate(
            [candidates.extra_collectives for candidates in candidate_sets]
        )
        self.mean_seconds = mean_seconds(self.total, group)
        cheapest = self.starts + self._cheapest(self.mean_seconds)
        self.mean_load = self.total[cheapest].sum(0) / group.world_size
        self.step = self.mean_seconds[cheapest].sum() + 1e-12
        self.max_packings = max(2, UNITS_PACKED // (len(candidate_sets) + 16 + group.world_size // 8))
        self.has_many_units = len(candidate_sets) > MANY_UNITS
        self.tried: set[Choices] = set()

    def best(self) -> Packing:
        """The fastest packing found that fits, or else the one that overflows least."""
        best: Packing | None = None
        trials: list[Choices] = []
        for pressure in MEMORY_PRESSURES:
            fitted = best is not None and not best.overflow
            trials += (fresh := self._trials(*pressure))
            for choices in [each for each in fresh if self._may_fit(each)][: self.max_packings]:
                best = self._better(best, choices)
            # Smaller cells than memory demands may balance time better, so try one more pressure after a fit.
            if fitted or (best is not None and not best.crowded):
                break
        if best is None:
            return Packing(self.candidate_sets, min(trials, key=self._min_bytes), self.group, self.limits)
        return best.refine(SLACK) if self.has_many_units else self._improve(best, trials)

    def _trials(self, memory_cap: float, memory_price: float) -> list[Choices]:
        """The cheapest choices under each cap on time and for each kind of sharding, with and without each
        extra collective. Those with the lowest bound on their time come first."""
        # Of options that are otherwise equal, take the one with the lightest cell.
        cell_loads = self.heaviest * ((self.extra_collectives & ALL_REDUCE) == 0)[:, None]
        times, lookups = (
            cell_loads[:, TIMES],
            cell_loads[:, LOOKUPS] / np.maximum(self.mean_load[LOOKUPS], 1e-9),
        )
        base = self.mean_seconds + 1e-6 * times.sum(1)
        if (
            self.has_many_units
        ):  # then even lookups cost little, and they protect the plan against wrong rates
            base += self.step * np.maximum(lookups - LOOKUP_CAP, 0).sum(1)
        for position, on_requesters, limit in zip(
            (DEVICE_MEMORY, HOST_MEMORY), (self.total[:, REQUESTER_MEMORY], 0), self.limits, strict=True
        ):
            if (room := max(limit, 1)) < np.inf:
                over = np.maximum(self.heaviest[:, position] + on_requesters - memory_cap * room, 0)
                spread = self.total[:, position] / self.group.world_size + on_requesters
                base = base + self.step / room * (1e4 * over + memory_price * spread)
        prices = [base + np.maximum(times - cap * self.mean_load[TIMES], 0).sum(1) for cap in TIME_CAPS]
        if not self.has_many_units:  # cells of one kind are alike, and often pack better than a mix
            kinds = np.array(
                [option.shape.kind for candidates in self.candidate_sets for option in candidates.options]
            )
            prices += [prices[-1] + 1e2 * self.step * (kinds != kind) for kind in np.unique(kinds)]
        trials: dict[Choices, None] = {}
        for price in [base, *prices]:
            # Options are priced without their extra collectives, which are paid once however many need them.
            banned_sets = [0]
            for banned in banned_sets:
                choices = self._cheapest(price + 1e2 * self.step * ((self.extra_collectives & banned) > 0))
                trials[tuple(choices.tolist())] = None
                used = self._extra_collectives(choices)
                banned_sets += [
                    banned | extra
                    for extra in EXTRA_ROUNDS
                    if used & extra and banned | extra not in banned_sets
                ]
        return sorted(trials, key=self._min_seconds)

    def _improve(self, best: Packing, trials: list[Choices]) -> Packing:
        """Changes one unit's option at a time, for as long as that helps and the budget lasts."""
        budget = len(self.tried) + self.max_packings
        while True:
            for choices in self._neighbours(best, trials):
                if len(self.tried) >= budget:
                    return best
                if self._may_fit(choices) and (better := self._better(best, choices)) is not best:
                    best = better
                    break
            else:
                return best

    def _neighbours(self, best: Packing, trials: list[Choices]) -> Iterator[Choices]:
        """`best` with one unit's option changed to the one it had in a trial, heaviest units first."""
        weight = self.mean_seconds[self.starts + best.choices]
        for unit in np.argsort(-weight, kind="stable").tolist():
            for choice in dict.fromkeys(choices[unit] for choices in trials):
                yield (*best.choices[:unit], choice, *best.choices[unit + 1 :])

    def _better(self, best: Packing | None, choices: Choices) -> Packing:
        """The packing of `choices` if it beats `best`, and otherwise `best`."""
        if best is not None and (choices in self.tried or not _beats(0, self._min_seconds(choices), best)):
            return best
        self.tried.add(choices)
        packing = Packing(self.candidate_sets, choices, self.group, self.limits)
        if not self.has_many_units and (
            best is None or best.overflow or packing.seconds < 1.1 * best.seconds
        ):
            packing.refine()
        return packing if best is None or _beats(*packing.score, best) else best

    def _lower_bounds(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """The busiest rank's load if these options were spread perfectly, and their total load."""
        chosen = self.starts + choices
        total = self.total[chosen].sum(0)
        return np.maximum(total / self.group.world_size, self.heaviest[chosen].max(0)), total

    def _min_seconds(self, choices: Choices) -> float:
        """Returns a lower bound on the step time with these sharding options, under any choice of ranks."""
        least, total = self._lower_bounds(choices)
        fixed = seconds(
            fixed_work(self._extra_collectives(choices), self.candidate_sets[0].workload), self.group.rates
        )
        return least[TIMES].sum() + total[REQUESTER_TIME] + fixed

    def _min_bytes(self, choices: Choices) -> float:
        """Returns a lower bound on the fullest device's memory with these sharding options."""
        least, total = self._lower_bounds(choices)
        return least[DEVICE_MEMORY] + total[REQUESTER_MEMORY]

    def _may_fit(self, choices: Choices) -> bool:
        """Whether the lower bound on these options' device memory is within the limit."""
        return self._min_bytes(choices) <= self.limits[0]

    def _extra_collectives(self, choices: Choices | np.ndarray) -> int:
        """Returns the bit mask of the additional collectives that these sharding options need in a step."""
        return int(np.bitwise_or.reduce(self.extra_collectives[self.starts + choices]))

    def _cheapest(self, price: np.ndarray) -> np.ndarray:
        """Each unit's cheapest option, by a `price` for every option. Ties go to the first."""
        least = np.flatnonzero(price == np.minimum.reduceat(price, self.starts)[self.unit])
        return least[np.searchsorted(least, self.starts)] - self.starts


def _beats(overflow: float, time: float, best: Packing) -> bool:
    """Whether a packing overflows memory less than `best`, or equally and is noticeably faster."""
    return (overflow, time * WORTHWHILE) < best.score


def mean_seconds(total: np.ndarray, group: ShardingGroup) -> np.ndarray:
    """What options add to the step if their cells' work is spread perfectly."""
    return total[..., TIMES].sum(-1) / group.world_size + total[..., REQUESTER_TIME]
