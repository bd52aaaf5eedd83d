"""Assigns each shard to a rank, balancing the time of every phase within the devices' memory. A *unit* is one
table, or several kept together, and is passed by its index. A *load* is a vector of seconds and bytes.
"""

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

MAX_MOVABLE_SHARDS = 16  # `refine` skips units with more shards, which are too small and alike to matter
SWAPS_TRIED_PER_RANK = 20_000
PATIENCE = 6  # `refine` stops once this many of the busiest ranks have no swap that helps
# The rates and the skew are only estimates, and a plan whose ranks look up equal bytes suffers least when
# they are wrong. So those bytes add to a rank's penalty too, weighted as this share of the step's time.
LOOKUP_WEIGHT = 0.1


class Packing:
    """An assignment of shards to ranks, given one sharding option for each unit. It minimises the sum of the
    ranks' *penalties*. A penalty is a high power of a rank's load in each phase and memory, so the sum
    smoothly approximates the sum of each phase's maximum.

    The constructor is greedy: it places the heaviest unit first, each on the ranks where it adds the least
    penalty. `ranks` has each unit's owners, column block by column block, and `loads` is [ranks, load].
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
        self.shard_loads = [candidates.shard_loads(choice)[:, OWNER] for candidates, choice in picks]
        self.extra_collectives = int(
            np.bitwise_or.reduce([candidates.extra_collectives[choice] for candidates, choice in picks])
        )
        total = np.sum([candidates.total[choice] for candidates, choice in picks], axis=0)
        shared = np.sum([candidates.shard_loads(choice).sum(0) for candidates, choice in picks], axis=0)
        self.requester_seconds = shared[REQUESTER_TIME] + seconds(
            fixed_work(self.extra_collectives, candidate_sets[0].workload), group.rates
        )
        self.room, self.host_room = limits[0] - shared[REQUESTER_MEMORY], limits[1]

        heaviest = np.array([cells.max(0) for cells in self.shard_loads])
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
        rank_choices = [self._num_rank_choices(unit) for unit in range(len(candidate_sets))]
        for unit in np.lexsort((-sizes, rank_choices)):
            self._place_unit(unit)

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
    def is_memory_tight(self) -> bool:
        """Whether adding the largest shard to the fullest device would overflow it."""
        return (
            self.loads[:, DEVICE_MEMORY].max()
            + max(cells[:, DEVICE_MEMORY].max() for cells in self.shard_loads)
            > self.room
        )

    @property
    def score(self) -> tuple[float, float]:
        """`(bytes of overflow, step seconds)`. Lower is better, so fitting counts before speed."""
        return self.overflow, self.seconds

    def refine(self, max_slowdown: float = 1) -> Packing:
        """Moves and swaps shards off the rank with the highest penalty while that lowers the total penalty.

        Works in place and returns `self`. It undoes everything if the overflow has grown, or is the same and
        the step has become more than `max_slowdown` times as long.
        """
        world = len(self.loads)
        units = [unit for unit in range(len(self.candidate_sets)) if self._is_movable(unit)]
        if not units or world == 1:
            return self
        before = self.score, self.loads.copy(), self.ranks
        # An empty cell on every rank turns a move into a swap.
        cells = np.concatenate([*(self.shard_loads[unit] for unit in units), np.zeros_like(self.loads)])
        rank_of_cell = np.concatenate([*(self.ranks[unit] for unit in units), np.arange(world)])
        counts = [len(self.shard_loads[unit]) for unit in units]
        unit_of_cell = np.repeat(np.arange(len(units) + 1), [*counts, world])
        is_real = unit_of_cell < len(units)
        stays_in_node = np.r_[[self._grid_shape(unit).per_node > 0 for unit in units], False][unit_of_cell]
        node = np.arange(world) // self.group.local_world_size
        forbidden = np.zeros((len(units) + 1, world), bool)
        for number, unit in enumerate(units):
            forbidden[number] = ~self._allowed_ranks(unit)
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
        if (self.overflow, self.seconds / max_slowdown) > before[0]:
            _, self.loads, self.ranks = before
        return self

    def _penalty(self, loads: np.ndarray, log2_power: int) -> np.ndarray:
        """Returns the penalty of each load vector in `loads` [..., load]: a weighted sum of its entries'
        ratios to `ideal_load`, each to the power `2**log2_power`, plus a charge for overflowing the device.
        """
        ratio = loads / self.ideal_load
        for _ in range(log2_power):
            ratio *= ratio
        penalty = ratio @ self.weights
        if self.room < np.inf:
            penalty += (
                self.overflow_price * 4**log2_power * np.maximum(loads[..., DEVICE_MEMORY] - self.room, 0)
            )
        return penalty

    def _place_unit(self, unit: int) -> None:
        """Assigns ranks to one unit's shards, and adds the shards' loads to those ranks."""
        cells, candidates = self.shard_loads[unit], self.candidate_sets[unit]
        option = candidates.options[self.choices[unit]]
        if option is REPLICATE:
            self.loads += cells
        elif isinstance(grid := candidates.unit.sharding, Grid):
            self.ranks[unit] = np.array(grid.ranks).T.ravel()
            np.add.at(self.loads, self.ranks[unit], cells)
        else:
            self.ranks[unit] = self._choose_ranks(cells, option.shape.per_node, self._allowed_ranks(unit))
            self.loads[self.ranks[unit]] += cells

    def _choose_ranks(self, shard_loads: np.ndarray, shards_per_node: int, allowed: np.ndarray) -> np.ndarray:
        """Returns a different rank for each of a unit's shards, among the `allowed` ones, so as to add the
        least penalty. Unless `shards_per_node` is 0, each run of that many shards gets ranks of one node.
        """
        added = self._penalty(self.loads + shard_loads.max(0), 2) - self._penalty(self.loads, 2)
        added[~allowed] = np.inf
        if len(shard_loads) == 1 and not shards_per_node:
            return added.argmin(keepdims=True)
        if shards_per_node:
            local = self.group.local_world_size
            added = np.r_[added, np.full(-len(added) % local, np.inf)].reshape(-1, local)
            best = np.argsort(added, axis=1, kind="stable")[:, :shards_per_node]
            nodes = np.argsort(np.take_along_axis(added, best, 1).sum(1), kind="stable")[
                : len(shard_loads) // shards_per_node
            ]
            ranks = (best + local * np.arange(len(best))[:, None])[nodes]
        else:
            ranks = np.argsort(added, kind="stable")[None, : len(shard_loads)]
        # Equal cells go to these ranks in order, which is easiest to read. Otherwise also try giving the
        # heaviest cell to the least busy rank, and the largest to the rank with the most free memory.
        groups = shard_loads.reshape(*ranks.shape, -1)
        assignments = [np.sort(ranks.ravel())]
        if (shard_loads.min(0) < 0.999 * shard_loads.max(0)).any():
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
                self._penalty(self.loads[assignment] + shard_loads, 2).sum()
                * (1 + 1e-9 * (assignment is not assignments[0]))
            ),
        )

    def _allowed_ranks(self, unit: int) -> np.ndarray:
        """Returns a bool mask [ranks] of those that the user allows to hold the unit's shards."""
        ranks = self.candidate_sets[unit].unit.ranks
        allowed = np.full(len(self.loads), ranks is None)
        allowed[list(ranks or ())] = True
        return allowed

    def _num_rank_choices(self, unit: int) -> int:
        """Returns how many ranks may hold the unit's shards, or 0 if it is replicated or has a `Grid`."""
        candidates = self.candidate_sets[unit]
        if candidates.options[self.choices[unit]] is REPLICATE or isinstance(candidates.unit.sharding, Grid):
            return 0
        return len(candidates.unit.ranks or self.loads)

    def _is_movable(self, unit: int) -> bool:
        """Whether `refine` may move the unit's shards: they are few, and some allowed rank holds none."""
        return len(self.shard_loads[unit]) < min(self._num_rank_choices(unit), MAX_MOVABLE_SHARDS + 1)

    def _grid_shape(self, unit: int) -> GridShape:
        """Returns the grid shape of the sharding option chosen for the unit."""
        return self.candidate_sets[unit].options[self.choices[unit]].shape
