"""Quantised lookups and id remapping on the CPU, beside FBGEMM: `python benchmarks/inference.py`.

Ours runs through the public module with its checks on, on a new `KeyedJaggedTensor` of lengths each time.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from timing import heading, milliseconds, race, ratio, row
from torch import Tensor

import distembed as de

BATCH, BAG = 2048, 20
TABLES, ROWS, DIM = 8, 500_000, 64
MAPS, MAP_IDS, MAP_KEPT = 100, 1_000_000, 0.1
Case = tuple[str, Callable[[], Tensor], Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def peer_module(weights: list[Tensor], bits: int, keep: Tensor | None, remap: str) -> Callable:
    kept = [table if keep is None else table[keep] for table in weights]
    rows = None if keep is None else torch.where(keep, keep.cumsum(0) - 1, -1).int()
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", len(table), DIM, SparseType(f"int{bits}"), EmbeddingLocation.HOST) for table in kept],
        index_remapping=None if rows is None else [rows] * TABLES,
        use_array_for_index_remapping=remap == "array",
        output_dtype=SparseType.FP32,
        device="cpu",
    )
    module.initialize_weights()
    for table, (codes, scales) in zip(kept, module.split_embedding_weights(), strict=True):
        packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(table, bits)
        codes.copy_(packed[:, :-4])
        scales.copy_(packed[:, -4:])
    return module


def lookups() -> Iterator[Case]:
    keys = [f"t{number}" for number in range(TABLES)]
    model = de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(ROWS, DIM, key, feature_names=[key]) for key in keys]
    )
    weights = [table.detach() for table in model.parameters()]
    lengths = torch.full((TABLES * BATCH,), BAG, dtype=torch.int32)
    offsets = torch.arange(TABLES * BATCH + 1, dtype=torch.int32) * BAG
    odds, scattered = (
        torch.arange(1.0, ROWS + 1, dtype=torch.float64).pow(-1.05).cumsum(0),
        torch.randperm(ROWS),
    )

    def zipf() -> Tensor:
        draws = torch.rand(TABLES * BATCH * BAG, dtype=torch.float64) * odds[-1]
        return scattered[torch.searchsorted(odds, draws)].int()

    half = torch.rand(ROWS) < 0.5
    for bits in 8, 4:
        for keep, remap in (None, "array"), (half, "array"), (half, "hash"):
            masks = None if keep is None else dict.fromkeys(keys, keep)
            ours = de.quantize(model, de.DataType[f"INT{bits}"], keep=masks, remap=remap)
            peer = peer_module(weights, bits, keep, remap)
            yield (
                f"int{bits}" + ("" if keep is None else f", half pruned, {remap}"),
                zipf,
                lambda ids, ours=ours: ours(de.KeyedJaggedTensor(keys, ids, lengths=lengths)).values(),
                lambda ids, peer=peer: peer(ids, offsets),
            )


def remaps() -> Iterator[Case]:
    offsets = torch.arange(MAPS * BATCH + 1, dtype=torch.int32) * BAG
    keep = torch.rand(MAP_IDS) < MAP_KEPT
    kept, steps = keep.nonzero()[:, 0].int(), torch.arange(MAPS + 1)

    def uniform() -> Tensor:
        return torch.randint(MAP_IDS, (MAPS * BATCH * BAG,), dtype=torch.int32)

    array = offsets, torch.where(keep, keep.cumsum(0) - 1, -1).int().repeat(MAPS), steps * MAP_IDS
    yield (
        "array remap",
        uniform,
        lambda ids: de.ops.pruned_array_lookup(ids, *array),
        lambda ids: torch.ops.fbgemm.pruned_array_lookup(ids, *array),
    )
    slots, tables = 2 * len(kept), []
    for library in de.ops, torch.ops.fbgemm:
        table, rows = torch.full((slots, 2), -1, dtype=torch.int32), torch.arange(len(kept)).int()
        library.pruned_hashmap_insert(kept, rows, steps[:2].int() * len(kept), table, steps[:2] * slots)
        tables.append((offsets, table.repeat(MAPS, 1), steps * slots))
    yield (
        "hash remap",
        uniform,
        lambda ids: de.ops.pruned_hashmap_lookup(ids, *tables[0]),
        lambda ids: torch.ops.fbgemm.pruned_hashmap_lookup(ids, *tables[1]),
    )


def compare(case: Case, threads: int, rounds: int) -> None:
    name, draw, *functions = case
    torch.set_num_threads(threads)
    ids = draw()
    torch.testing.assert_close(*(function(ids) for function in functions))
    ours, peer = race(functions, draw, rounds)
    cells = (f"{milliseconds(t)}, {len(ids) / statistics.median(t) / 1e6:.0f}M ids/s" for t in (ours, peer))
    row(name, threads, *cells, ratio(peer, ours))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["lookups", "remaps"])
    options = parser.parse_args()
    torch.manual_seed(0)
    heading("Workload", "Threads", "distembed", "FBGEMM", "Speed-up (quartiles)")
    for cases in lookups, remaps:
        for case in cases() if options.only in (None, cases.__name__) else ():
            for threads in options.threads:
                compare(case, threads, options.rounds)


if __name__ == "__main__":
    main()
