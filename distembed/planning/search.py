"""Chooses an option for every unit.

Cutting a table adds work in total but lets ranks share it. So each trial sets a size that cells should stay
under, gives every unit its cheapest option for that size, and packs. The best trial is then improved one unit
at a time. Nothing is random or timed: the same inputs give the same plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from distembed.planning.cost import EXTRA_ROUNDS, fixed_work, seconds
from distembed.planning.menu import DEVICE, HOST, SHARED_DEVICE, SHARED_TIME, TIMES, Menu
from distembed.planning.packing import Packing
from distembed.planning.topology import Topology

TIME_CAPS = (np.inf, 1, 1 / 2, 1 / 4, 1 / 8, 0)  # for a cell, as a part of the mean rank's time in each phase
# When a trial overflows: a cell's cap as a part of a rank's room, and the price of memory against time.
PRESSURES = ((1, 0), (1 / 2, 0.1), (1 / 4, 1), (1 / 16, 10), (1 / 64, 100), (0, 1e4))
UNITS_PACKED = 3000  # in improving the best trial; bounds the time that takes
MOST_IMPROVED = 256  # units; among more, one unit's option matters little
WORTHWHILE = 1.005  # trials go from plain to finely cut, and a later one must be faster by this factor


class Search:
    def __init__(self, menus: Sequence[Menu], topology: Topology, limits: np.ndarray) -> None:
        self.menus, self.topology, self.limits = menus, topology, limits
        sizes = [len(menu.options) for menu in menus]
        self.starts, self.unit = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(menus)), sizes)
        self.total = np.concatenate([menu.total for menu in menus])
        self.worst = np.concatenate([menu.worst for menu in menus])
        self.extras = np.concatenate([menu.extras for menu in menus])
        self.mean_seconds = mean_seconds(self.total, topology)
        cheapest = self.starts + self._cheapest(self.mean_seconds)
        self.mean_load = self.total[cheapest, TIMES].sum(0) / topology.world_size
        self.step = self.mean_seconds[cheapest].sum() + 1e-12
        self.tried: dict[tuple[int, ...], Packing] = {}

    def best(self) -> Packing:
        best, setting = self._sweep()
        banned = 0
        for extra in EXTRA_ROUNDS:  # options are priced without these, which are paid once a step
            if best.extras & extra and self._may_beat(
                choices := self._choices(*setting, banned | extra), best
            ):
                without = self._pack(choices)
                if without.score < best.score:
                    best, banned = without, banned | extra
        best.refine()
        return self._improve(best, setting[1], banned) if len(self.menus) <= MOST_IMPROVED else best

    def _sweep(self) -> tuple[Packing, tuple[float, int]]:
        """Returns the best trial, with its time cap and memory pressure."""
        best, setting = self._pack(self._choices(TIME_CAPS[0], 0, 0)), (TIME_CAPS[0], 0)
        for cap in TIME_CAPS:
            for pressure in range(len(PRESSURES)):
                choices = self._choices(cap, pressure, 0)
                if not self._may_beat(choices, best):
                    break
                packing = self._pack(choices)
                if _beats(packing, best):
                    best, setting = packing, (cap, pressure)
                if not packing.overflow and not packing.crowded:
                    break
            if best.overflow:  # not even the leanest options fit
                break
        return best, setting

    def _improve(self, best: Packing, pressure: int, banned: int) -> Packing:
        rounds = UNITS_PACKED // (len(self.menus) + 16 + self.topology.world_size // 8)
        levels = range(pressure + 2 if pressure else 1)[: len(PRESSURES)]
        others = [self._choices(cap, level, banned) for level in levels for cap in TIME_CAPS]
        while True:
            for choices in self._neighbours(best, others):
                if choices in self.tried or not self._may_beat(choices, best):
                    continue
                if (rounds := rounds - 1) < 0:
                    return best
                packing = self._pack(choices)
                if packing.seconds < 1.05 * best.seconds:
                    packing.refine()
                if _beats(packing, best):
                    best = packing
                    break
            else:
                return best

    def _may_beat(self, choices: tuple[int, ...], best: Packing) -> bool:
        """Whether these options, spread perfectly, would be better. Much cheaper to find out than packing."""
        chosen = self.starts + choices
        total = self.total[chosen].sum(0)
        phases = np.maximum(total[TIMES] / self.topology.world_size, self.worst[chosen, TIMES].max(0))
        extras = int(np.bitwise_or.reduce(self.extras[chosen]))
        fixed = seconds(fixed_work(extras, self.menus[0].workload), self.topology.rates)
        return best.overflow > 0 or (phases.sum() + total[SHARED_TIME] + fixed) * WORTHWHILE < best.seconds

    def _neighbours(self, best: Packing, others: list[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
        """`best` with one unit's option changed, heaviest units first."""
        weight = self.mean_seconds[self.starts + best.choices]
        for unit in np.argsort(-weight, kind="stable").tolist():
            for choices in others:
                yield (*best.choices[:unit], choices[unit], *best.choices[unit + 1 :])

    def _choices(self, cap: float, pressure: int, banned: int) -> tuple[int, ...]:
        times = self.worst[:, TIMES]
        price = self.mean_seconds + 1e-6 * times.sum(1)  # of equal options, the one with the lightest cell
        if cap < np.inf:
            price += np.maximum(times - cap * self.mean_load, 0).sum(1)
        part, memory_price = PRESSURES[pressure]
        world = self.topology.world_size
        for line, shared, limit in (
            (DEVICE, self.total[:, SHARED_DEVICE], self.limits[0]),
            (HOST, 0, self.limits[1]),
        ):
            if limit < np.inf:
                room = max(limit, 1)
                over = np.maximum(self.worst[:, line] + shared - part * room, 0)
                price += (
                    self.step / room * (1e4 * over + memory_price * (self.total[:, line] / world + shared))
                )
        price += 1e2 * self.step * ((self.extras & banned) > 0)
        return tuple(self._cheapest(price).tolist())

    def _cheapest(self, price: np.ndarray) -> np.ndarray:
        """Each unit's first option of least price."""
        least = np.flatnonzero(price == np.minimum.reduceat(price, self.starts)[self.unit])
        return least[np.searchsorted(least, self.starts)] - self.starts

    def _pack(self, choices: tuple[int, ...]) -> Packing:
        if choices not in self.tried:
            self.tried[choices] = Packing(self.menus, choices, self.topology, self.limits)
        return self.tried[choices]


def _beats(packing: Packing, best: Packing) -> bool:
    return (packing.overflow, packing.seconds * WORTHWHILE) < best.score


def mean_seconds(total: np.ndarray, topology: Topology) -> np.ndarray:
    """What options add to the step if their cells' work is spread perfectly."""
    return total[..., TIMES].sum(-1) / topology.world_size + total[..., SHARED_TIME]
