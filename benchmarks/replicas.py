"""The bytes that a step sends between nodes with `replicas=2`, beside `replicas=1` and the planner's figures.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/replicas.py

Ranks 0 and 1 count as one node, and ranks 2 and 3 as another. Bytes are counted where they are handed to
`torch.distributed`, so they do not depend on the machine. Nothing is timed.
"""

from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import distembed as de

NODE_SIZE, STEPS = 2, 2


class Workload(NamedTuple):
    kind: str
    ids_per_bag: int
    power: float  # of the Zipf law that ids follow; 0 is uniform
    batch: int = 4096  # per rank
    rows: int = 200_000
    width: int = 64
    tables: int = 4


WORKLOADS = [
    Workload(kind, ids, power)
    for ids, power in ((1, 1.05), (1, 0.0), (20, 1.05))
    for kind in ("table_wise", "row_wise")
]


def draw(workload: Workload, seed: int, size: int) -> de.KeyedJaggedTensor:
    """The hot rows are scattered over each table."""
    weights = np.random.default_rng(0).permutation(np.arange(1, workload.rows + 1) ** -workload.power)
    bags = workload.tables * size
    ids = np.random.default_rng(seed).choice(
        workload.rows, bags * workload.ids_per_bag, p=weights / weights.sum()
    )
    keys = [f"t{number}" for number in range(workload.tables)]
    return de.KeyedJaggedTensor(
        keys, torch.from_numpy(ids), lengths=torch.full((bags,), workload.ids_per_bag)
    )


def bytes_between_nodes(
    group: dist.ProcessGroup, workload: Workload, replicas: int, strategy: str = "direct"
) -> tuple[float, float]:
    """What this rank sends to other nodes in a step: measured, and predicted."""
    names = [f"t{number}" for number in range(workload.tables)]
    configs = [de.EmbeddingBagConfig(workload.rows, workload.width, name) for name in names]
    model = de.EmbeddingBagCollection(configs, device="meta", seed=0)
    plan = de.plan(
        model,
        de.Topology(group.size(), NODE_SIZE),
        replicas=replicas,
        batch_size=workload.batch,
        samples=[draw(workload, 1, group.size() * workload.batch)],
        sharding=dict.fromkeys(names, workload.kind),
        strategy=dict.fromkeys(names, strategy),
    )
    model = de.shard(model, plan, group=group, device="cpu")
    optimizer, rank = de.optim.RowWiseAdagrad(model, lr=0.01), group.rank()
    elsewhere = np.arange(group.size()) // NODE_SIZE != rank // NODE_SIZE
    sent, all_to_all = [], dist.all_to_all_single

    def counted(
        out: torch.Tensor, tensor: torch.Tensor, incoming: Any, outgoing: Any, *args: Any, **more: Any
    ) -> Any:
        sent.append(tensor.itemsize * int(elsewhere @ outgoing))
        return all_to_all(out, tensor, incoming, outgoing, *args, **more)

    with mock.patch.object(dist, "all_to_all_single", counted):  # the only collective in such a step
        for step in range(STEPS):
            model(draw(workload, 2 + step * group.size() + rank, workload.batch)).values().sum().backward()
            optimizer.step()
    return sum(sent) / STEPS, float(plan.estimate.counters["cross_node_bytes_sent"][rank])


def main() -> None:
    dist.init_process_group("gloo")
    lines = [
        "| Ids | Per bag | Placement | `replicas=1`, `direct` | `replicas=1`, `gather` | `replicas=2` "
        "| Over `direct` | Predicted | Over `gather` | Predicted |",
        "|---" * 10 + "|",
    ]
    for workload in WORKLOADS:
        cases = (1, "direct"), (1, "gather"), (2, "direct")
        totals = torch.tensor([bytes_between_nodes(dist.group.WORLD, workload, *case) for case in cases])
        dist.all_reduce(totals)
        sizes = [f"{each / 2**20:.1f} MiB" for each in totals[:, 0].tolist()]
        ratios = [f"{each:.2f}×" for each in (totals[2] / totals[:2]).flatten().tolist()]
        ids = f"Zipf({workload.power})" if workload.power else "uniform"
        lines.append(f"| {' | '.join([ids, str(workload.ids_per_bag), workload.kind, *sizes, *ratios])} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
