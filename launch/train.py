"""The library under plain torchrun, with no config system: a script to copy and change.

    torchrun --nproc-per-node 2 launch/train.py --checkpoint checkpoint

It also runs as `python launch/train.py`. Run it again, on any number of ranks, to go on from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de

USERS, ITEMS, DIM, BATCH = 2_000, 500, 16, 256


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [
            de.EmbeddingBagConfig(USERS, DIM, name="user", feature_names=["user"]),
            de.EmbeddingBagConfig(ITEMS, DIM, name="item", feature_names=["item", "history"]),
        ]
        self.tables = de.EmbeddingBagCollection(tables, device="meta")  # allocated by `shard`
        self.head = nn.Sequential(nn.Linear(3 * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: de.KeyedJaggedTensor) -> Tensor:
        return self.head(self.tables(batch).values())[:, 0]


def made_up_batch(seed: int) -> tuple[de.KeyedJaggedTensor, Tensor]:
    """Stands in for your data loader. Even items get the clicks."""
    generator = torch.Generator().manual_seed(seed)
    history_lengths = torch.randint(8, (BATCH,), generator=generator)
    user = torch.randint(USERS, (BATCH,), generator=generator)
    item = torch.randint(ITEMS, (BATCH,), generator=generator)
    history = torch.randint(ITEMS, (int(history_lengths.sum()),), generator=generator)
    batch = de.KeyedJaggedTensor(
        keys=["user", "item", "history"],
        values=torch.cat([user, item, history]),
        lengths=torch.cat([torch.ones(2 * BATCH, dtype=torch.int64), history_lengths]),
    )
    return batch, (item % 2 == 0).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type not in ("mps", "xpu"):  # those have no kernels here
        device = torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(device.index)

    torch.manual_seed(0)
    model = de.shard(Model(), device=device).to(device)  # starts the process group under torchrun
    dense = [parameter for parameter in model.parameters() if parameter.numel() > 0]
    optimizer = de.optim.Combined(de.optim.RowWiseAdagrad(model, lr=0.05), torch.optim.Adam(dense, lr=0.003))
    first = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        first = de.load(arguments.checkpoint, model, optimizer)["step"]
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model

    batches = (made_up_batch(step * world_size + rank) for step in range(first, first + arguments.steps))
    # The pipeline moves later batches to the device, and sends their ids, while this one trains.
    for step, (batch, labels) in enumerate(de.pipeline(model, batches), first):
        loss = F.binary_cross_entropy_with_logits(parallel(batch), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    if arguments.checkpoint:
        de.save(arguments.checkpoint, model, optimizer, extra={"step": first + arguments.steps})
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
