"""`de.top_k` beside `matmul` with `topk`, on one thread: `python benchmarks/top_k.py`."""

from functools import partial

import torch
from timing import heading, milliseconds, peak_growth, race, ratio, row

import distembed as de

ROWS, WIDTH, ROUNDS, SEEN = 1_000_000, 64, 5, 100


def measure(model: torch.nn.Module, weight: torch.Tensor, count: int, k: int, excluding: bool) -> None:
    seen = torch.randint(ROWS, (count, SEEN))
    exclude = de.JaggedTensor(seen.flatten(), lengths=torch.full((count,), SEEN)) if excluding else None

    def ours(queries: torch.Tensor) -> torch.Tensor:
        return de.top_k(model, "item", queries, k, exclude=exclude)[0]

    def dense(queries: torch.Tensor) -> torch.Tensor:
        scores = queries @ weight.T
        return (scores.scatter_(1, seen, -torch.inf) if excluding else scores).topk(k).values

    queries = torch.randn(count, WIDTH)
    memory = [peak_growth(partial(call, queries)) for call in (ours, dense)]
    torch.testing.assert_close(ours(queries), dense(queries))
    times, peer = race([ours, dense], lambda: torch.randn(count, WIDTH), ROUNDS)
    row(count, k, SEEN * excluding, milliseconds(times), ratio(peer, times), *memory)


def main() -> None:
    torch.set_num_threads(1)
    model = de.shard(de.EmbeddingCollection([de.EmbeddingConfig(ROWS, WIDTH, "item")], device="meta"))
    weight = torch.randn(ROWS, WIDTH)
    de.write_rows(model, "item", torch.arange(ROWS), weight)
    heading("Queries", "k", "Excluded", "Time", "vs dense", "Memory", "Dense memory")
    for case in (
        (256, 100, False),
        (256, 10, False),
        (256, 10, True),
        (256, 1000, False),
        (1, 10, False),
        (1, 1000, False),
        (4, 10, False),
    ):
        measure(model, weight, *case)


if __name__ == "__main__":
    main()
