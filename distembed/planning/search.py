"""Chooses an option for every unit.

Cutting a table adds work in total but lets ranks share it. So a trial sets a size that cells should stay
under, gives every unit its cheapest option for that size, and packs. The best trial is then improved one unit
at a time. Nothing is random or timed: the same inputs give the same plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from distembed.planning.candidates import DEVICE, HOST, LOOKUPS, SHARED_DEVICE, SHARED_TIME, TIMES, Candidates
from distembed.planning.cost import EXTRA_ROUNDS, REPLICAS, fixed_work, seconds
from distembed.planning.groups import ShardingGroup
from distembed.planning.packing import Packing

Choices = tuple[int, ...]  # an option for each unit

TIME_CAPS = (1, 1 / 2, 1 / 4, 1 / 8, 0)  # for a cell, as a part of the mean rank's time in each phase
LOOKUP_CAP = 0.6  # likewise for the bytes that it looks up: any two cells may then share a rank
# For when memory is short: a cell's cap as a part of a rank's room, and the price of memory against time.
PRESSURES = ((1, 0), (1 / 2, 0.1), (1 / 4, 1), (1 / 16, 10), (1 / 64, 100), (0, 1e4))
UNITS_PACKED = 2500  # at each pressure, and again in improving the best trial; this bounds the search's time
SLACK = 1.03  # in the step's time, for even lookups among many units
MANY = 256  # units; among more, one unit's option matters little
WORTHWHILE = 1.005  # a later trial must be faster by this factor


class Search:
    def __init__(
        self, candidate_sets: Sequence[Candidates], group: ShardingGroup, limits: np.ndarray
    ) -> None:
        self.candidate_sets, self.group, self.limits = candidate_sets, group, limits
        sizes = [len(candidates.options) for candidates in candidate_sets]
        self.starts, self.unit = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(candidate_sets)), sizes)
        self.total = np.concatenate([candidates.total for candidates in candidate_sets])
        self.worst = np.concatenate([candidates.worst for candidates in candidate_sets])
        self.extras = np.concatenate([candidates.extras for candidates in candidate_sets])
        self.mean_seconds = mean_seconds(self.total, group)
        cheapest = self.starts + self._cheapest(self.mean_seconds)
        self.mean_load = self.total[cheapest].sum(0) / group.world_size
        self.step = self.mean_seconds[cheapest].sum() + 1e-12
        self.packings = max(2, UNITS_PACKED // (len(candidate_sets) + 16 + group.world_size // 8))
        self.many = len(candidate_sets) > MANY
        self.tried: set[Choices] = set()

    def best(self) -> Packing:
        """The fastest packing found that fits, or else the one that overflows least."""
        best: Packing | None = None
        trials: list[Choices] = []
        for pressure in PRESSURES:
            fitted = best is not None and not best.overflow
            trials += (fresh := self._trials(*pressure))
            for choices in [each for each in fresh if self._may_fit(each)][: self.packings]:
                best = self._better(best, choices)
            # Smaller cells than memory demands leave more ways to balance time: go one step further.
            if fitted or (best is not None and not best.crowded):
                break
        if best is None:
            return Packing(self.candidate_sets, min(trials, key=self._least_bytes), self.group, self.limits)
        return best.refine(SLACK) if self.many else self._improve(best, trials)

    def _trials(self, memory_cap: float, memory_price: float) -> list[Choices]:
        """Options by time cap and kind, with and without each extra collective; most promising first."""
        # Of options that are otherwise equal, take the one with the lightest cell.
        lumps = self.worst * ((self.extras & REPLICAS) == 0)[:, None]
        times, lookups = lumps[:, TIMES], lumps[:, LOOKUPS] / np.maximum(self.mean_load[LOOKUPS], 1e-9)
        base = self.mean_seconds + 1e-6 * times.sum(1)
        if self.many:  # then even lookups cost little, and they protect the plan against wrong rates
            base += self.step * np.maximum(lookups - LOOKUP_CAP, 0).sum(1)
        for line, shared, limit in zip(
            (DEVICE, HOST), (self.total[:, SHARED_DEVICE], 0), self.limits, strict=True
        ):
            if (room := max(limit, 1)) < np.inf:
                over = np.maximum(self.worst[:, line] + shared - memory_cap * room, 0)
                spread = self.total[:, line] / self.group.world_size + shared
                base = base + self.step / room * (1e4 * over + memory_price * spread)
        prices = [base + np.maximum(times - cap * self.mean_load[TIMES], 0).sum(1) for cap in TIME_CAPS]
        if not self.many:  # cells of one kind are alike, and often pack better than a mix
            kinds = np.array(
                [option.shape.kind for candidates in self.candidate_sets for option in candidates.options]
            )
            prices += [prices[-1] + 1e2 * self.step * (kinds != kind) for kind in np.unique(kinds)]
        trials: dict[Choices, None] = {}
        for price in [base, *prices]:
            # Options are priced without their extra collectives, which are paid once however many need them.
            bans = [0]
            for banned in bans:
                choices = self._cheapest(price + 1e2 * self.step * ((self.extras & banned) > 0))
                trials[tuple(choices.tolist())] = None
                used = self._extras(choices)
                bans += [
                    banned | extra for extra in EXTRA_ROUNDS if used & extra and banned | extra not in bans
                ]
        return sorted(trials, key=self._least_seconds)

    def _improve(self, best: Packing, trials: list[Choices]) -> Packing:
        budget = len(self.tried) + self.packings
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
        if best is not None and (choices in self.tried or not _beats(0, self._least_seconds(choices), best)):
            return best
        self.tried.add(choices)
        packing = Packing(self.candidate_sets, choices, self.group, self.limits)
        if not self.many and (best is None or best.overflow or packing.seconds < 1.1 * best.seconds):
            packing.refine()
        return packing if best is None or _beats(*packing.score, best) else best

    def _least(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """The busiest rank's load if these options were spread perfectly, and their total load."""
        chosen = self.starts + choices
        total = self.total[chosen].sum(0)
        return np.maximum(total / self.group.world_size, self.worst[chosen].max(0)), total

    def _least_seconds(self, choices: Choices) -> float:
        least, total = self._least(choices)
        fixed = seconds(fixed_work(self._extras(choices), self.candidate_sets[0].workload), self.group.rates)
        return least[TIMES].sum() + total[SHARED_TIME] + fixed

    def _least_bytes(self, choices: Choices) -> float:
        least, total = self._least(choices)
        return least[DEVICE] + total[SHARED_DEVICE]

    def _may_fit(self, choices: Choices) -> bool:
        return self._least_bytes(choices) <= self.limits[0]

    def _extras(self, choices: Choices | np.ndarray) -> int:
        return int(np.bitwise_or.reduce(self.extras[self.starts + choices]))

    def _cheapest(self, price: np.ndarray) -> np.ndarray:
        """Each unit's first option of least price."""
        least = np.flatnonzero(price == np.minimum.reduceat(price, self.starts)[self.unit])
        return least[np.searchsorted(least, self.starts)] - self.starts


def _beats(overflow: float, time: float, best: Packing) -> bool:
    return (overflow, time * WORTHWHILE) < best.score


def mean_seconds(total: np.ndarray, group: ShardingGroup) -> np.ndarray:
    """What options add to the step if their cells' work is spread perfectly."""
    return total[..., TIMES].sum(-1) / group.world_size + total[..., SHARED_TIME]
