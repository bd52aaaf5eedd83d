"""Assigns each cell to a rank, balancing the time of every phase within the devices' memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distembed.planning.candidates import (
    DEVICE_MEMORY,
    HOST_MEMORY,
    OWNER,
    REPLICATE,
    REQUESTER_MEMORY,
    REQUESTER_TIME,
    TIMES,
    Candidates,
)
from distembed.planning.cost import fixed_work, seconds
from distembed.planning.grids import GridShape
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Grid

MAX_MOVABLE_CELLS = (
    16  # `refine` leaves units with more cells alone: theirs are too small and alike to matter
)
SWAPS_TRIED_PER_RANK = 20_000
PATIENCE = 6  # `refine` stops once this many of the busiest ranks have no swap that helps
# The rates and the skew are only estimates, and a plan whose ranks look up equal bytes suffers least when
# they are wrong. So those bytes add to a rank's penalty too, weighted as this share of the step's time.
LOOKUP_WEIGHT = 0.1


class Packing:
    """An assignment of cells to ranks, for one choice of option per unit.

    The constructor is greedy: it places the heaviest unit first, each on the ranks where it adds the least
    penalty. A rank's penalty is a high power of its load in each phase and memory, so the sum over ranks is a
    smooth approximation of the sum of each phase's maximum.

    `ranks` has each unit's owners, in the order of `Candidates.cells`, and `loads` is [ranks, load].
    """

    def __init__(
        self,
        candidate_sets: Sequence[Candidates],
        choices: Sequence[int],
        group: ShardingGroup,
        limits: np.ndarray,
    ):
        """Greedily assigns ranks to the shards of each unit, cut by its option in `choices`. `limits` has the
        device and host bytes that a rank may fill.
        """
        self.candidate_sets, self.choices, self.group = candidate_sets, tuple(choices), group
        picks = list(zip(candidate_sets, choices, strict=True))
        self.cells = [candidates.cells(choice)[:, OWNER] for candidates, choice in picks]
        self.extra_collectives = int(
            np.bitwise_or.reduce([candidates.extra_collectives[choice] for candidates, choice in picks])
        )
        total = np.sum([candidates.total[choice] for candidates, choice in picks], axis=0)
        shared = np.sum([candidates.cells(choice).sum(0) for candidates, choice in picks], axis=0)
        self.requester_seconds = shared[REQUESTER_TIME] + seconds(
            fixed_work(self.extra_collectives, candidate_sets[0].workload), group.rates
        )
        self.room, self.host_room = limits[0] - shared[REQUESTER_MEMORY], limits[1]

        heaviest = np.array([cells.max(0) for cells in self.cells])
        # The busiest rank's load if the cells could be spread perfectly.
        self.ideal_load = np.maximum(total[OWNER] / group.world_size, heaviest.max(0)) + 1e-15
        fullness = np.minimum(self.ideal_load[DEVICE_MEMORY:] / np.maximum([self.room, self.host_room], 1), 1)
        time = self.ideal_load[TIMES].sum()
        self.weights = np.r_[
            self.ideal_load[TIMES], [time * LOOKUP_WEIGHT] * 2, time * (1e-3 + 2 * fullness**8)
        ]
        self.overflow_price = 1e3 * time / self.ideal_load[DEVICE_MEMORY]

        self.loads = np.zeros((group.world_size, HOST_MEMORY + 1))
        self.ranks = [np.empty(0, int)] * len(candidate_sets)
        sizes = (heaviest / self.ideal_load) @ (
            self.weights + time * np.r_[np.zeros(DEVICE_MEMORY), fullness]
        )
        rank_choices = [self._rank_choices(unit) for unit in range(len(candidate_sets))]
        for unit in np.lexsort((-sizes, rank_choices)):
            self._place(unit)

    @property
    def seconds(self) -> float:
        """The predicted step time: the work that every rank has, plus the slowest rank's in each phase."""
        return self.requester_seconds + self.loads[:, TIMES].max(0).sum()

    @property
    def overflow(self) -> float:
        """The bytes by which the fullest device and the fullest host exceed their memory."""
        local = self.group.local_world_size
        hosts = np.bincount(np.arange(len(self.loads)) // local, self.loads[:, HOST_MEMORY])
        return max(self.loads[:, DEVICE_MEMORY].max() - self.room, 0) + max(
            hosts.max() - self.host_room * local, 0
        )

    @property
    def crowded(self) -> bool:
        """Whether memory is so tight that it may have kept a cell off the least busy rank."""
        return (
            self.loads[:, DEVICE_MEMORY].max() + max(cells[:, DEVICE_MEMORY].max() for cells in self.cells)
            > self.room
        )

    @property
    def score(self) -> tuple[float, float]:
        """Lower is better: a packing must first fit, and then be fast."""
        return self.overflow, self.seconds

    def refine(self, slack: float = 1) -> Packing:
        """Moves and swaps cells off the rank with the highest penalty while that lowers the total penalty.

        That also evens out the lookups, so the result is kept if the step is at most `slack` times as long.
        """
        world = len(self.loads)
        units = [unit for unit in range(len(self.candidate_sets)) if self._movable(unit)]
        if not units or world == 1:
            return self
        before = self.score, self.loads.copy(), self.ranks
        # An empty cell on every rank turns a move into a swap.
        cells = np.concatenate([*(self.cells[unit] for unit in units), np.zeros_like(self.loads)])
        rank_of_cell = np.concatenate([*(self.ranks[unit] for unit in units), np.arange(world)])
        counts = [len(self.cells[unit]) for unit in units]
        unit_of_cell = np.repeat(np.arange(len(units) + 1), [*counts, world])
        is_real = unit_of_cell < len(units)
        stays_in_node = np.r_[[self._shape(unit).per_node > 0 for unit in units], False][unit_of_cell]
        node = np.arange(world) // self.group.local_world_size
        forbidden = np.zeros((len(units) + 1, world), bool)
        for number, unit in enumerate(units):
            forbidden[number] = ~self._allowed(unit)
            forbidden[number, self.ranks[unit]] = True

        budget, stuck = SWAPS_TRIED_PER_RANK * max(world, 32), np.zeros(world, bool)
        while budget > 0 and stuck.sum() < min(PATIENCE, world):
            penalty = self._penalty(self.loads, 4)
            rank = int(np.argmax(np.where(stuck, -1, penalty)))
            mine = np.flatnonzero((rank_of_cell == rank) & is_real)
            change = cells - cells[mine, None]
            gain = penalty[rank] + penalty[rank_of_cell] - self._penalty(self.loads[rank] + change, 4)
            gain -= self._penalty(self.loads[rank_of_cell] - change, 4)
            gain[
                forbidden[unit_of_cell[mine]][:, rank_of_cell]
                | forbidden[unit_of_cell, rank]
                | (rank_of_cell == rank)
            ] = 0
            gain[(stays_in_node[mine, None] | stays_in_node) & (node[rank_of_cell] != node[rank])] = 0
            budget -= gain.size + 1000
            if gain.max(initial=0) <= 1e-4 * penalty[rank]:
                stuck[rank] = True
                continue
            number, taken = divmod(int(gain.argmax()), len(cells))
            given, other = mine[number], rank_of_cell[taken]
            self.loads[rank] += change[number, taken]
            self.loads[other] -= change[number, taken]
            for cell, source, target in (given, rank, other), (taken, other, rank):
                if is_real[cell]:
                    rank_of_cell[cell], forbidden[unit_of_cell[cell], [source, target]] = (
                        target,
                        (False, True),
                    )

        self.ranks = list(self.ranks)
        for unit, ranks in zip(units, np.split(rank_of_cell, np.cumsum(counts)), strict=False):
            self.ranks[unit] = ranks
        if (self.overflow, self.seconds / slack) > before[0]:
            _, self.loads, self.ranks = before
        return self

    def _penalty(self, loads: np.ndarray, squarings: int) -> np.ndarray:
        """A weighted sum of each load over its ideal, to the power `2**squarings`; and of any overflow."""
        ratio = loads / self.ideal_load
        for _ in range(squarings):
            ratio *= ratio
        penalty = ratio @ self.weights
        if self.room < np.inf:
            penalty += (
                self.overflow_price * 4**squarings * np.maximum(loads[..., DEVICE_MEMORY] - self.room, 0)
            )
        return penalty

    def _place(self, unit: int) -> None:
        """Assigns ranks to one unit's shards, and adds the shards' loads to those ranks."""
        cells, candidates = self.cells[unit], self.candidate_sets[unit]
        option = candidates.options[self.choices[unit]]
        if option is REPLICATE:
            self.loads += cells
        elif isinstance(grid := candidates.unit.sharding, Grid):
            self.ranks[unit] = np.array(grid.ranks).T.ravel()
            np.add.at(self.loads, self.ranks[unit], cells)
        else:
            self.ranks[unit] = self._choose_ranks(cells, option.shape.per_node, self._allowed(unit))
            self.loads[self.ranks[unit]] += cells

    def _choose_ranks(self, cells: np.ndarray, per_node: int, allowed: np.ndarray) -> np.ndarray:
        """A different rank for each of a unit's cells, among those `allowed`. See `GridShape.per_node`."""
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
        # Equal cells go to these ranks in order, which is easiest to read. Otherwise also try giving the
        # heaviest cell to the least busy rank, and the largest to the rank with the most free memory.
        groups = cells.reshape(*ranks.shape, -1)
        assignments = [np.sort(ranks.ravel())]
        if (cells.min(0) < 0.999 * cells.max(0)).any():
            roomiest = np.take_along_axis(
                ranks, np.argsort(self.loads[ranks, DEVICE_MEMORY], kind="stable"), 1
            )
            for targets, size in (
                (ranks, (groups / self.ideal_load) @ self.weights),
                (roomiest, groups[..., DEVICE_MEMORY]),
            ):
                place = np.argsort(np.argsort(-size, kind="stable"), kind="stable")
                assignments.append(np.take_along_axis(targets, place, 1).ravel())
        return min(
            assignments,
            key=lambda assignment: (
                self._penalty(self.loads[assignment] + cells, 2).sum()
                * (1 + 1e-9 * (assignment is not assignments[0]))
            ),
        )

    def _allowed(self, unit: int) -> np.ndarray:
        """Bool [ranks]: which may hold the unit's cells."""
        ranks = self.candidate_sets[unit].unit.ranks
        allowed = np.full(len(self.loads), ranks is None)
        allowed[list(ranks or ())] = True
        return allowed

    def _rank_choices(self, unit: int) -> int:
        """How many ranks the unit can choose among; 0 if its ranks are fixed. Those with fewest go first."""
        candidates = self.candidate_sets[unit]
        if candidates.options[self.choices[unit]] is REPLICATE or isinstance(candidates.unit.sharding, Grid):
            return 0
        return len(candidates.unit.ranks or self.loads)

    def _movable(self, unit: int) -> bool:
        """Whether `refine` may move the unit's shards: they are few, and some allowed rank holds none."""
        return len(self.cells[unit]) < min(self._rank_choices(unit), MAX_MOVABLE_CELLS + 1)

    def _shape(self, unit: int) -> GridShape:
        """Returns the grid shape of the sharding option chosen for the unit."""
        return self.candidate_sets[unit].options[self.choices[unit]].shape
