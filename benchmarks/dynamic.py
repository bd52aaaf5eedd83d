"""A dynamic table's step beside a fixed one's and TorchRec's managed collision; then 100 million ids.

python benchmarks/dynamic.py [step] [stream]
"""

import os
import resource
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from timing import heading, milliseconds, pooled, race, ratio, row
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from workloads import LR, STANDARD, Ours, Workload, alike, output_gradient

import distembed as de

CPU, ROUNDS = torch.device("cpu"), 20  # two of TorchRec's eviction intervals
SCATTER = 0x2545F4914F6CDD1D  # odd, so that different numbers give different raw ids
NEW_EVERY = 100  # one id in this many has never been seen


class ManagedCollision:
    """It trains on CPUs only when it is sharded by rows, and with SGD."""

    def __init__(self, workload: Workload) -> None:
        tables = workload.configs(torchrec)
        modules = {
            table.name: MCHManagedCollisionModule(table.num_embeddings, CPU, LRU_EvictionPolicy(), 10)
            for table in tables
        }
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        model = ManagedCollisionEmbeddingBagCollection(bags, ManagedCollisionCollection(modules, tables))
        apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": LR})
        sharder = ManagedCollisionEmbeddingBagCollectionSharder()
        places = {key: sharding_plan.row_wise(compute_kernel="fused") for key in workload.keys}
        plan = sharding_plan.construct_module_sharding_plan(model, places, sharder, 1, 1, "cpu")
        self.model = DistributedModelParallel(model, None, CPU, ShardingPlan({"": plan}), [sharder])
        self.keys, self.grad = workload.keys, output_gradient(workload)

    def step(self, drawn: Any) -> None:
        pooled, _ = self.model(torchrec.KeyedJaggedTensor(self.keys, drawn[0], lengths=drawn[1]))
        pooled.values().backward(self.grad)


class Stream:
    """The workload's ids over a share of the rows, and some new ones. A fixed table gets them as rows."""

    def __init__(self, workload: Workload, share: float) -> None:
        self.rows = workload.rows[0]
        self.known = self.unseen = int(share * self.rows)
        self.workload = alike(
            len(workload.rows), self.known, workload.width, workload.bag[0], ids=workload.ids
        )

    def draw(self) -> tuple[Any, Any]:
        ids, lengths, _ = self.workload.draw()
        new = ids[::NEW_EVERY]
        new.copy_(self.unseen + torch.arange(len(new)))
        self.unseen += len(new)
        return (ids % self.rows, lengths), (
            ids * SCATTER & 2**63 - 1,
            lengths,
        )  # TorchRec takes no negative id

    def fill(self, model: Ours, steps: int) -> None:
        """Every known id, the same number in each step."""
        keys = self.workload.keys
        for ids in (torch.arange(self.known) * SCATTER & 2**63 - 1).tensor_split(steps):
            batch = de.KeyedJaggedTensor(
                keys, ids.repeat(len(keys)), lengths=torch.full((len(keys),), len(ids))
            )
            model.lookup(batch).sum().backward()
            model.optimizer.step()


def measure(
    workload: Workload, rule: de.Dynamic, share: float, with_peer: bool, notes: dict[str, Any]
) -> list[list[float]]:
    fixed, dynamic = Ours(workload), Ours(workload, settings={"dynamic": rule})
    stream = Stream(workload, share)
    stream.fill(dynamic, rule.ttl or 100)
    contestants = [lambda drawn: fixed.step(drawn[0]), lambda drawn: dynamic.step(drawn[1])]
    if with_peer:
        peer = ManagedCollision(workload)
        contestants.append(lambda drawn: peer.step(drawn[1]))
    before = dynamic.model.stats()
    times = race(contestants, stream.draw, ROUNDS)
    after = dynamic.model.stats()
    notes["full"] = f"{after['rows_held'] / sum(workload.rows):.0%}"
    notes["evicted"] = f"{(after['evicted'] - before['evicted']) // (ROUNDS + 3):,}"
    return times


def step() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    heading("Workload", "Rule", "Full", "Evicted a step", "Step", "Over a fixed table's", "vs TorchRec")
    for name in ("zipf", "uniform", "one-hot"):
        for label, rule, share in ("`ttl=1000`", de.Dynamic(ttl=1000), 0.75), ("LRU", de.Dynamic(), 1.1):
            notes: dict[str, Any] = {}
            fixed, dynamic, *peer = pooled(
                partial(measure, STANDARD[name], rule, share, bool(rule.ttl), notes)
            )
            # By the mean: TorchRec does most of its work in every tenth step.
            lead = f"{np.mean(peer) / np.mean(dynamic):.1f}×" if peer else ""
            row(
                name,
                label,
                notes["full"],
                notes["evicted"],
                milliseconds(dynamic),
                ratio(dynamic, fixed),
                lead,
            )
    dist.destroy_process_group()


def stream() -> None:
    workload = alike(1, 1_000_000, 16, 50, batch=2000)
    model, started = Ours(workload, settings={"dynamic": de.Dynamic()}), time.perf_counter()
    lengths, count = torch.full((workload.batch,), 50), 50 * workload.batch
    heading("Distinct ids so far", "Rows held", "Evicted", "Peak process memory", "Seconds")
    for first in range(0, 10**8, count):
        model.step((torch.arange(first, first + count), lengths))
        if first + count in (2 * 10**6, 10**7, 10**8):
            stats, peak = model.model.stats(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            cells = f"{stats['rows_held']:,}", f"{stats['evicted']:,}", f"{peak:.0f} MiB"
            row(f"{first + count:,}", *cells, f"{time.perf_counter() - started:.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (stream, step):  # in this order, since the peak never falls
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
