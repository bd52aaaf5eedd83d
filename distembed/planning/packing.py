"""Gives each cell a rank, so that every phase's slowest rank is fast and every device's contents fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distembed.planning.candidates import (
    DEVICE,
    HOST,
    OWNER,
    REPLICATE,
    SHARED_DEVICE,
    SHARED_TIME,
    TIMES,
    Candidates,
)
from distembed.planning.cost import fixed_work, seconds
from distembed.planning.grids import GridShape
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Grid

MOST_MOVABLE = 16  # cells of one unit; those of larger grids are too small and too alike to be worth trading
TRADES_TRIED_PER_RANK = 20_000
PATIENCE = 6  # busiest ranks that may turn out to have no good trade
# Rates and repeats of ids are estimates, and a plan whose ranks look up equal bytes suffers least when they
# are wrong. So those bytes count against a rank too, as much as this part of the step's time does.
LOOKUP_WEIGHT = 0.1


class Packing:
    """Places the heaviest unit first, each on the ranks where it adds the least penalty.

    A rank's penalty is a high power of its load in each phase and memory, so the sum over ranks is a smooth
    stand-in for the sum of each phase's maximum.
    """

    def __init__(
        self,
        candidate_sets: Sequence[Candidates],
        choices: Sequence[int],
        group: ShardingGroup,
        limits: np.ndarray,
    ):
        self.candidate_sets, self.choices, self.group = candidate_sets, tuple(choices), group
        picks = list(zip(candidate_sets, choices, strict=True))
        self.cells = [candidates.cells(choice)[:, OWNER] for candidates, choice in picks]
        self.extras = int(np.bitwise_or.reduce([candidates.extras[choice] for candidates, choice in picks]))
        total = np.sum([candidates.total[choice] for candidates, choice in picks], axis=0)
        shared = np.sum([candidates.cells(choice).sum(0) for candidates, choice in picks], axis=0)
        self.shared_seconds = shared[SHARED_TIME] + seconds(
            fixed_work(self.extras, candidate_sets[0].workload), group.rates
        )
        self.room, self.host_room = limits[0] - shared[SHARED_DEVICE], limits[1]

        heaviest = np.array([cells.max(0) for cells in self.cells])
        self.floor = (
            np.maximum(total[OWNER] / group.world_size, heaviest.max(0)) + 1e-15
        )  # no rank does better
        fullness = np.minimum(self.floor[DEVICE:] / np.maximum([self.room, self.host_room], 1), 1)
        time = self.floor[TIMES].sum()
        self.weights = np.r_[self.floor[TIMES], [time * LOOKUP_WEIGHT] * 2, time * (1e-3 + 2 * fullness**8)]
        self.overflow_price = 1e3 * time / self.floor[DEVICE]

        self.loads = np.zeros((group.world_size, HOST + 1))
        self.ranks = [np.empty(0, int)] * len(candidate_sets)
        sizes = (heaviest / self.floor) @ (self.weights + time * np.r_[np.zeros(DEVICE), fullness])
        freedom = [self._freedom(unit) for unit in range(len(candidate_sets))]
        for unit in np.lexsort((-sizes, freedom)):
            self._place(unit)

    @property
    def seconds(self) -> float:
        return self.shared_seconds + self.loads[:, TIMES].max(0).sum()

    @property
    def overflow(self) -> float:
        """Bytes too many on the fullest device, plus those on the fullest host."""
        local = self.group.local_world_size
        hosts = np.bincount(np.arange(len(self.loads)) // local, self.loads[:, HOST])
        return max(self.loads[:, DEVICE].max() - self.room, 0) + max(hosts.max() - self.host_room * local, 0)

    @property
    def crowded(self) -> bool:
        """Whether lack of room may have kept a cell from the rank that had time for it."""
        return self.loads[:, DEVICE].max() + max(cells[:, DEVICE].max() for cells in self.cells) > self.room

    @property
    def score(self) -> tuple[float, float]:
        return self.overflow, self.seconds

    def refine(self, slack: float = 1) -> Packing:
        """Moves and swaps cells off the rank with the highest penalty while that lowers the total penalty.

        The result is kept if the step grows by no more than the factor `slack`, for the sake of even lookups.
        """
        world = len(self.loads)
        units = [unit for unit in range(len(self.candidate_sets)) if self._movable(unit)]
        if not units or world == 1:
            return self
        before = self.score, self.loads.copy(), self.ranks
        # An empty cell on every rank turns a move into a swap.
        cells = np.concatenate([*(self.cells[unit] for unit in units), np.zeros_like(self.loads)])
        where = np.concatenate([*(self.ranks[unit] for unit in units), np.arange(world)])
        counts = [len(self.cells[unit]) for unit in units]
        owner = np.repeat(np.arange(len(units) + 1), [*counts, world])
        real = owner < len(units)
        tied = np.r_[[self._shape(unit).per_node > 0 for unit in units], False][owner]  # to its node
        node = np.arange(world) // self.group.local_world_size
        barred = np.zeros((len(units) + 1, world), bool)
        for line, unit in enumerate(units):
            barred[line] = ~self._allowed(unit)
            barred[line, self.ranks[unit]] = True

        budget, stuck = TRADES_TRIED_PER_RANK * max(world, 32), np.zeros(world, bool)
        while budget > 0 and stuck.sum() < min(PATIENCE, world):
            penalty = self._penalty(self.loads, 4)
            rank = int(np.argmax(np.where(stuck, -1, penalty)))
            mine = np.flatnonzero((where == rank) & real)
            change = cells - cells[mine, None]
            gain = penalty[rank] + penalty[where] - self._penalty(self.loads[rank] + change, 4)
            gain -= self._penalty(self.loads[where] - change, 4)
            gain[barred[owner[mine]][:, where] | barred[owner, rank] | (where == rank)] = 0
            gain[(tied[mine, None] | tied) & (node[where] != node[rank])] = 0
            budget -= gain.size + 1000
            if gain.max(initial=0) <= 1e-4 * penalty[rank]:
                stuck[rank] = True
                continue
            line, taken = divmod(int(gain.argmax()), len(cells))
            given, other = mine[line], where[taken]
            self.loads[rank] += change[line, taken]
            self.loads[other] -= change[line, taken]
            for cell, source, target in (given, rank, other), (taken, other, rank):
                if real[cell]:
                    where[cell], barred[owner[cell], [source, target]] = target, (False, True)

        self.ranks = list(self.ranks)
        for unit, ranks in zip(units, np.split(where, np.cumsum(counts)), strict=False):
            self.ranks[unit] = ranks
        if (self.overflow, self.seconds / slack) > before[0]:
            _, self.loads, self.ranks = before
        return self

    def _penalty(self, loads: np.ndarray, squarings: int) -> np.ndarray:
        ratio = loads / self.floor
        for _ in range(squarings):
            ratio *= ratio
        penalty = ratio @ self.weights
        if self.room < np.inf:
            penalty += self.overflow_price * 4**squarings * np.maximum(loads[..., DEVICE] - self.room, 0)
        return penalty

    def _place(self, unit: int) -> None:
        cells, candidates = self.cells[unit], self.candidate_sets[unit]
        option = candidates.options[self.choices[unit]]
        if option is REPLICATE:
            self.loads += cells
        elif isinstance(grid := candidates.unit.sharding, Grid):
            self.ranks[unit] = np.array(grid.ranks).T.ravel()
            np.add.at(self.loads, self.ranks[unit], cells)
        else:
            self.ranks[unit] = self._choose(cells, option.shape.per_node, self._allowed(unit))
            self.loads[self.ranks[unit]] += cells

    def _choose(self, cells: np.ndarray, per_node: int, allowed: np.ndarray) -> np.ndarray:
        added = self._penalty(self.loads + cells.max(0), 2) - self._penalty(self.loads, 2)
        added[~allowed] = np.inf
        if len(cells) == 1 and not per_node:
            return added.argmin(keepdims=True)
        if per_node:
            local = self.group.local_world_size
            added = np.r_[added, np.full(-len(added) % local, np.inf)].reshape(-1, local)
            best = np.argsort(added, axis=1, kind="stable")[:, :per_node]
            nodes = np.argsort(np.take_along_axis(added, best, 1).sum(1), kind="stable")[
                : len(cells) // per_node
            ]
            ranks = (best + local * np.arange(len(best))[:, None])[nodes]
        else:
            ranks = np.argsort(added, kind="stable")[None, : len(cells)]
        # Which of these ranks takes which cell: in rank order, which reads best, unless the cells differ.
        groups = cells.reshape(*ranks.shape, -1)
        ways = [np.sort(ranks.ravel())]
        if (cells.min(0) < 0.999 * cells.max(0)).any():
            roomiest = np.take_along_axis(ranks, np.argsort(self.loads[ranks, DEVICE], kind="stable"), 1)
            for targets, size in (
                (ranks, (groups / self.floor) @ self.weights),
                (roomiest, groups[..., DEVICE]),
            ):
                place = np.argsort(np.argsort(-size, kind="stable"), kind="stable")
                ways.append(np.take_along_axis(targets, place, 1).ravel())
        return min(
            ways,
            key=lambda way: (
                self._penalty(self.loads[way] + cells, 2).sum() * (1 + 1e-9 * (way is not ways[0]))
            ),
        )

    def _allowed(self, unit: int) -> np.ndarray:
        ranks = self.candidate_sets[unit].unit.ranks
        allowed = np.full(len(self.loads), ranks is None)
        allowed[list(ranks or ())] = True
        return allowed

    def _freedom(self, unit: int) -> int:
        """Units with no choice of ranks go first, then those with a few."""
        candidates = self.candidate_sets[unit]
        if candidates.options[self.choices[unit]] is REPLICATE or isinstance(candidates.unit.sharding, Grid):
            return 0
        return len(candidates.unit.ranks or self.loads)

    def _movable(self, unit: int) -> bool:
        return len(self.cells[unit]) < min(self._freedom(unit), MOST_MOVABLE + 1)

    def _shape(self, unit: int) -> GridShape:
        return self.candidate_sets[unit].options[self.choices[unit]].shape
