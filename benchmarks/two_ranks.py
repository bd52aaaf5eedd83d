"""Two gloo ranks of one thread each, beside TorchRec's fused kernel; then int32 and variable batches.

Run it with `torchrun --nproc-per-node 2 --master-addr 127.0.0.1`.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from peers import TorchRec, placements
from timing import heading, milliseconds, pooled, race, ratio, row
from workloads import STANDARD, Ours, Workload

import distembed as de

ROUNDS = 20


def ours_on(workload: Workload, kind: str, **options: Any) -> Ours:
    """The planner is told only where the tables go, and nothing of the batches."""
    return Ours(workload, {"sharding": placements(workload, kind)}, **options)


def together(
    contestants: list[Callable[[Any], object]], draw: Callable[[], Any], rounds: int = ROUNDS
) -> list[list[float]]:
    """A round takes as long as its slower rank."""
    times = torch.tensor(race(contestants, draw, rounds, dist.barrier))
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def forward_and_step(workload: Workload, kind: str) -> list[list[float]]:
    ours = ours_on(workload, kind)
    peer, drawn = TorchRec(workload, kind, de.full_state_dict(ours.model)), workload.draw()
    with torch.no_grad():
        batch = torchrec.KeyedJaggedTensor(workload.keys, drawn[0], lengths=drawn[1])
        # By key: TorchRec orders its columns by rank.
        torch.testing.assert_close(ours.model(batch).to_dict(), peer.model(batch).to_dict())
        forward = together([ours.lookup, peer.lookup], workload.draw)
    return forward + together([ours.step, peer.step], workload.draw)


def beside_torchrec() -> None:
    heading("Workload", "Placement", "Forward", "vs TorchRec", "Step", "vs TorchRec")
    for name in ("uniform", "zipf", "wide", "one-hot"):
        for kind in ("table_wise", "row_wise"):
            forward, peer_forward, step, peer_step = pooled(partial(forward_and_step, STANDARD[name], kind))
            forward_cells = milliseconds(forward), ratio(peer_forward, forward)
            row(name, kind, *forward_cells, milliseconds(step), ratio(peer_step, step))


def narrow_ids() -> None:
    heading("zipf, row-wise", "Id bytes sent per step", "Step")
    workload, dtypes = STANDARD["zipf"], (torch.int64, torch.int32)
    models = [ours_on(workload, "row_wise", index_dtype=dtype) for dtype in dtypes]
    drawn = workload.draw()
    torch.testing.assert_close(*(each.lookup(drawn) for each in models), atol=0, rtol=0)
    sent = [each.model.stats()["id_bytes_sent"] for each in models]
    for dtype, count, times in zip(
        dtypes, sent, together([each.step for each in models], workload.draw), strict=True
    ):
        row(dtype, f"{count:,}", milliseconds(times))


def variable_batch() -> None:
    heading("20-id bags that repeat 8 times", "Expanded step", "Variable-batch step", "Speed-up")
    for name, kind in (("zipf", "table_wise"), ("zipf", "row_wise"), ("uniform", "table_wise")):
        full = replace(STANDARD[name], batch=8192)
        distinct, keys = replace(full, batch=full.batch // 8), full.keys

        def draw(full: Workload = full, distinct: Workload = distinct, keys: list[str] = keys) -> list[Any]:
            ids, lengths, _ = distinct.draw()
            inverse = torch.stack([torch.randperm(full.batch) // 8 for _ in keys])
            expanded = (
                ids.view(len(keys), distinct.batch, -1).take_along_dim(inverse[:, :, None], 1).flatten()
            )
            variable = {
                "stride_per_key_per_rank": [[distinct.batch]] * len(keys),
                "inverse_indices": (keys, inverse),
            }
            return [
                de.KeyedJaggedTensor(keys, expanded, lengths=lengths.repeat(8)),
                de.KeyedJaggedTensor(keys, ids, lengths=lengths, **variable),
            ]

        models = ours_on(full, kind), ours_on(full, kind)
        torch.testing.assert_close(
            *(model.lookup(batch) for model, batch in zip(models, draw(), strict=True))
        )
        times = together(
            [lambda drawn, i=i, model=model: model.step(drawn[i]) for i, model in enumerate(models)], draw
        )
        row(f"{name}, {kind}, batch {full.batch}", *map(milliseconds, times), ratio(*times))


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere if dist.get_rank() else sys.stdout),
    ):
        for part in (beside_torchrec, narrow_ids, variable_batch):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
