"""A whole training step of TorchRec's DLRM, with its tables in distembed and in TorchRec's fused kernel.

Run it with `torchrun --nproc-per-node N --master-addr 127.0.0.1`, for one rank or more of one thread each.
"""

import io
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchrec
from peers import placements, sharded_by_torchrec
from timing import heading, milliseconds, pooled, ratio, row
from torch import Tensor, nn
from torchrec.models.dlrm import DLRM
from two_ranks import together
from workloads import LR, STANDARD, Workload

import distembed as de

DENSE_FEATURES, BOTTOM, TOP = 13, [512, 256], [512, 256, 1]
TABLES = "sparse_arch.embedding_bag_collection"


def build(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    tables = torchrec.EmbeddingBagCollection(workload.configs(torchrec), device=torch.device("meta"))
    return DLRM(tables, DENSE_FEATURES, [*BOTTOM, workload.width], TOP)


def step(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], batch: Any) -> Tensor:
    dense, sparse, labels = batch
    loss = F.binary_cross_entropy_with_logits(model(dense, sparse)[:, 0], labels)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def dense_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD([each for name, each in model.named_parameters() if TABLES not in name], lr=LR)


def measure(workload: Workload) -> list[list[float]]:
    def draw() -> Any:
        ids, lengths, _ = workload.draw()
        dense, labels = torch.rand(workload.batch, DENSE_FEATURES), torch.rand(workload.batch).round()
        return dense, torchrec.KeyedJaggedTensor(workload.keys, ids, lengths=lengths), labels

    model = de.from_torchrec(build(workload))
    model = de.shard(model, de.plan(model, sharding=placements(workload, "table_wise")), device="cpu")
    peer = sharded_by_torchrec(build(workload), TABLES, "table_wise", de.full_state_dict(model))
    optimizers = de.optim.RowWiseAdagrad(model, lr=LR), dense_optimizer(model)
    steps = [
        partial(step, nn.parallel.DistributedDataParallel(model), optimizers),
        partial(step, peer, [dense_optimizer(peer)]),
    ]
    batch = draw()
    for _ in range(2):  # the second loss shows the first update
        torch.testing.assert_close(*(each(batch) for each in steps), atol=1e-3, rtol=1e-2)
    return together(steps, draw, rounds=8)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    sys.stdout = io.StringIO() if dist.get_rank() else sys.stdout
    heading("Tables", "Ranks", "DLRM step", "vs TorchRec")
    for name in ("one-hot", "zipf"):
        ours, peer = pooled(partial(measure, STANDARD[name]))
        row(name, dist.get_world_size(), milliseconds(ours), ratio(peer, ours))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
