"""Searches for the sharding option of each *unit* (one table, or several kept together) that gives the
shortest step. `choices` holds an option's index for each unit, and a *trial* is one such tuple to try. A
*packing* assigns the resulting shards to ranks, and a *load* is a vector of seconds and bytes.

Cutting a table adds work in total, but lets ranks share it. So each trial sets a cap on a shard's load and
gives every unit its cheapest option under that cap. The best trial is then improved one unit at a time.
Nothing is random or timed, so the same inputs give the same plan.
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

Choices = tuple[int, ...]  # for each unit, an index into its sharding options

TIME_CAPS = (1, 1 / 2, 1 / 4, 1 / 8, 0)  # on a shard's time, as a share of the mean rank's in each phase
LOOKUP_CAP = 0.6  # the same for the bytes that it looks up, low enough for two shards to share a rank
# Tried in turn while the tables do not fit: the cap on a shard's memory as a share of a rank's, and how much
# memory counts against time.
MEMORY_PRESSURES = ((1, 0), (1 / 2, 0.1), (1 / 4, 1), (1 / 16, 10), (1 / 64, 100), (0, 1e4))
UNITS_PACKED = 2500  # about how many units are packed for each of those, and to improve the best trial
MAX_SLOWDOWN = 1.03  # with many units, a step may be this much longer if that evens out the lookups
MANY_UNITS = 256  # with more units than this, one unit's option matters little
WORTHWHILE = 1.005  # a later trial must be faster by this factor to replace the best


class Search:
    """One search. Its arrays concatenate all units' options, and `starts` has each unit's first index."""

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
        self.balanced_seconds = balanced_seconds(self.total, group)
        cheapest = self.starts + self._cheapest_choices(self.balanced_seconds)
        self.mean_load = self.total[cheapest].sum(0) / group.world_size
        self.step = self.balanced_seconds[cheapest].sum() + 1e-12
        self.max_packings = max(2, UNITS_PACKED // (len(candidate_sets) + 16 + group.world_size // 8))
        self.has_many_units = len(candidate_sets) > MANY_UNITS
        self.tried: set[Choices] = set()

    def best(self) -> Packing:
        """The fastest packing found that fits, or else the one that overflows least."""
        best: Packing | None = None
        trials: list[Choices] = []
        for pressure in MEMORY_PRESSURES:
            fitted = best is not None and not best.overflow
            trials += (fresh := self._propose_trials(*pressure))
            for choices in [each for each in fresh if self._may_fit(each)][: self.max_packings]:
                best = self._pack_if_better(best, choices)
            # Shards smaller than memory demands may balance time better, so try one more pressure.
            if fitted or (best is not None and not best.is_memory_tight):
                break
        if best is None:
            return Packing(self.candidate_sets, min(trials, key=self._min_bytes), self.group, self.limits)
        return best.refine(MAX_SLOWDOWN) if self.has_many_units else self._improve(best, trials)

    def _propose_trials(self, memory_cap: float, memory_price: float) -> list[Choices]:
        """Returns distinct `choices` to try, sorted by a lower bound on their step time.

        Each is the cheapest under one cap on a shard's time or one kind of sharding, with or without each
        extra collective. `memory_cap` is the share of a rank's memory that a shard should stay within, and
        `memory_price` is the weight of memory against time.
        """
        # Of options that are otherwise equal, take the one with the lightest shard.
        cell_loads = self.heaviest * ((self.extra_collectives & ALL_REDUCE) == 0)[:, None]
        times, lookups = (
            cell_loads[:, TIMES],
            cell_loads[:, LOOKUPS] / np.maximum(self.mean_load[LOOKUPS], 1e-9),
        )
        base = self.balanced_seconds + 1e-6 * times.sum(1)
        if self.has_many_units:  # then balanced lookups cost little, and protect against wrong rates
            base += self.step * np.maximum(lookups - LOOKUP_CAP, 0).sum(1)
        for position, on_requesters, limit in zip(
            (DEVICE_MEMORY, HOST_MEMORY), (self.total[:, REQUESTER_MEMORY], 0), self.limits, strict=True
        ):
            if (room := max(limit, 1)) < np.inf:
                over = np.maximum(self.heaviest[:, position] + on_requesters - memory_cap * room, 0)
                spread = self.total[:, position] / self.group.world_size + on_requesters
                base = base + self.step / room * (1e4 * over + memory_price * spread)
        prices = [base + np.maximum(times - cap * self.mean_load[TIMES], 0).sum(1) for cap in TIME_CAPS]
        if not self.has_many_units:  # shards of one kind are alike, and often pack better than a mix
            kinds = np.array(
                [option.shape.kind for candidates in self.candidate_sets for option in candidates.options]
            )
            prices += [prices[-1] + 1e2 * self.step * (kinds != kind) for kind in np.unique(kinds)]
        trials: dict[Choices, None] = {}
        for price in [base, *prices]:
            # Options are priced without their extra collectives, which are paid once however many need them.
            banned_sets = [0]
            for banned in banned_sets:
                choices = self._cheapest_choices(
                    price + 1e2 * self.step * ((self.extra_collectives & banned) > 0)
                )
                trials[tuple(choices.tolist())] = None
                used = self._extra_collectives(choices)
                banned_sets += [
                    banned | extra
                    for extra in EXTRA_ROUNDS
                    if used & extra and banned | extra not in banned_sets
                ]
        return sorted(trials, key=self._min_seconds)

    def _improve(self, best: Packing, trials: list[Choices]) -> Packing:
        """Returns `best` improved by local search: it takes one unit's option at a time from `trials`, until
        no change helps or `max_packings` more packings have been tried.
        """
        budget = len(self.tried) + self.max_packings
        while True:
            for choices in self._neighbours(best, trials):
                if len(self.tried) >= budget:
                    return best
                if self._may_fit(choices) and (better := self._pack_if_better(best, choices)) is not best:
                    best = better
                    break
            else:
                return best

    def _neighbours(self, best: Packing, trials: list[Choices]) -> Iterator[Choices]:
        """Yields `best.choices` with one unit's option replaced by that of a trial, slowest units first."""
        weight = self.balanced_seconds[self.starts + best.choices]
        for unit in np.argsort(-weight, kind="stable").tolist():
            for choice in dict.fromkeys(choices[unit] for choices in trials):
                yield (*best.choices[:unit], choice, *best.choices[unit + 1 :])

    def _pack_if_better(self, best: Packing | None, choices: Choices) -> Packing:
        """Packs `choices` onto ranks, and returns that packing if it beats `best`, or else `best`.

        It skips choices that were tried before, or whose lower bound on the time cannot beat `best`.
        """
        if best is not None and (choices in self.tried or not _beats(0, self._min_seconds(choices), best)):
            return best
        self.tried.add(choices)
        packing = Packing(self.candidate_sets, choices, self.group, self.limits)
        if not self.has_many_units and (
            best is None or best.overflow or packing.seconds < 1.1 * best.seconds
        ):
            packing.refine()
        return packing if best is None or _beats(*packing.score, best) else best

    def _ideal_and_total_load(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """Returns a lower bound on the busiest rank's load under `choices`, and the total over all shards."""
        chosen = self.starts + choices
        total = self.total[chosen].sum(0)
        return np.maximum(total / self.group.world_size, self.heaviest[chosen].max(0)), total

    def _min_seconds(self, choices: Choices) -> float:
        """Returns a lower bound on the step time with these sharding options, under any choice of ranks."""
        least, total = self._ideal_and_total_load(choices)
        fixed = seconds(
            fixed_work(self._extra_collectives(choices), self.candidate_sets[0].workload), self.group.rates
        )
        return least[TIMES].sum() + total[REQUESTER_TIME] + fixed

    def _min_bytes(self, choices: Choices) -> float:
        """Returns a lower bound on the fullest device's memory with these sharding options."""
        least, total = self._ideal_and_total_load(choices)
        return least[DEVICE_MEMORY] + total[REQUESTER_MEMORY]

    def _may_fit(self, choices: Choices) -> bool:
        """Whether the lower bound on these options' device memory is within the limit."""
        return self._min_bytes(choices) <= self.limits[0]

    def _extra_collectives(self, choices: Choices | np.ndarray) -> int:
        """Returns the bit mask of the additional collectives that these sharding options need in a step."""
        return int(np.bitwise_or.reduce(self.extra_collectives[self.starts + choices]))

    def _cheapest_choices(self, price: np.ndarray) -> np.ndarray:
        """Returns the index of each unit's cheapest option, given a `price` for every option of all units."""
        least = np.flatnonzero(price == np.minimum.reduceat(price, self.starts)[self.unit])
        return least[np.searchsorted(least, self.starts)] - self.starts


def _beats(overflow_bytes: float, step_seconds: float, best: Packing) -> bool:
    """Whether a packing with this overflow and step time is better than `best`: it overflows memory less, or
    equally and is faster by the factor `WORTHWHILE`.
    """
    return (overflow_bytes, step_seconds * WORTHWHILE) < best.score


def balanced_seconds(total_loads: np.ndarray, group: ShardingGroup) -> np.ndarray:
    """Returns the seconds that each option adds to a step if its shards' work, `total_loads` [..., load], is
    spread evenly over the group's ranks.
    """
    return total_loads[..., TIMES].sum(-1) / group.world_size + total_loads[..., REQUESTER_TIME]
