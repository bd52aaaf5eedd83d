"""The tables and batches that `distembed bench` times."""

from typing import NamedTuple

import torch
from torch import Tensor


class Workload(NamedTuple):
    tables: int
    width: int
    ids_per_bag: int
    skew: float = 0.0  # the exponent of a Zipf distribution over shuffled rows; 0 is uniform
    one_bag: bool = False  # the first bag holds all of a table's ids

    def memory(self, rows: int, batch: int) -> int:
        """Bytes, roughly: our tables, torch's with their state, and copies of torch's sparse gradient."""
        return 4 * self.tables * self.width * (4 * rows + 4 * batch * self.ids_per_bag)

    def batches(self, rows: int, batch: int, count: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        """Ids and lengths, each with a line per table."""
        random = torch.Generator(device).manual_seed(0)
        shares = torch.arange(1, rows + 1, dtype=torch.float64, device=device).pow(-self.skew).cumsum(0)
        scattered = torch.randperm(rows, generator=random, device=device)
        shape = (count, self.tables, batch * self.ids_per_bag)
        draws = torch.rand(shape, generator=random, dtype=torch.float64, device=device) * shares[-1]
        lengths = torch.full((self.tables, batch), 0 if self.one_bag else self.ids_per_bag, device=device)
        if self.one_bag:
            lengths[:, 0] = shape[-1]
        return [(ids, lengths) for ids in scattered[torch.searchsorted(shares, draws)]]


WORKLOADS = {
    "uniform": Workload(8, 128, 20),
    "zipf": Workload(8, 64, 20, skew=1.05),
    "one-hot": Workload(26, 16, 1, skew=1.05),
    "one-id": Workload(1, 128, 32, skew=torch.inf),
    "one-bag": Workload(1, 128, 32, one_bag=True),
}
