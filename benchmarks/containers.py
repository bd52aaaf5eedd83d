"""The containers' methods beside TorchRec's, on one thread: `python benchmarks/containers.py`."""

import time
import timeit
from collections.abc import Callable
from types import ModuleType

import torch
import torchrec

import distembed as de

BATCH, BAG, WIDTH = 2048, 10, 64


def calls(library: ModuleType, count: int) -> dict[str, Callable[[], object]]:
    """Every call builds its container, as each training step does."""
    torch.manual_seed(0)
    keys = [f"feature{index}" for index in range(count)]
    lengths = torch.randint(2 * BAG, (count * BATCH,), dtype=torch.int32)
    values, order = torch.arange(int(lengths.sum())), torch.randperm(count).tolist()
    pooled, rows = torch.rand(BATCH, count * WIDTH), torch.rand(int(lengths[:BATCH].sum()), WIDTH)

    def batch() -> de.KeyedJaggedTensor:
        return library.KeyedJaggedTensor(keys, values, lengths=lengths)

    def result() -> de.KeyedTensor:
        return library.KeyedTensor(keys, [WIDTH] * count, pooled)

    return {
        "KeyedJaggedTensor()": batch,
        "KeyedJaggedTensor.to": lambda: batch().to(torch.device("cpu")),
        "KeyedJaggedTensor.sync": lambda: batch().sync(),
        "KeyedJaggedTensor[every key]": lambda: list(map(batch().__getitem__, keys)),
        "KeyedJaggedTensor.to_dict": lambda: batch().to_dict(),
        "KeyedJaggedTensor.split": lambda: batch().split([2] * (count // 2)),
        "KeyedJaggedTensor.permute": lambda: batch().permute(order),
        "KeyedTensor[every key]": lambda: list(map(result().__getitem__, keys)),
        "KeyedTensor.to_dict": lambda: result().to_dict(),
        "KeyedTensor.regroup": lambda: library.KeyedTensor.regroup([result()], [keys[::2], keys[1::2]]),
        "JaggedTensor.to_padded_dense": lambda: library.JaggedTensor(
            rows, lengths=lengths[:BATCH]
        ).to_padded_dense(),
    }


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'batch ' + str(BATCH):32}{'keys':>5}{'ours µs':>12}{'TorchRec µs':>13}{'speed':>8}")
    for count in (26, 200):
        sides = calls(de, count), calls(torchrec, count)
        for name in sides[0]:
            rounds = [
                [timeit.timeit(side[name], timer=time.thread_time, number=1) for side in sides]
                for _ in range(9)
            ]
            ours, theirs = (min(seconds) * 1e6 for seconds in zip(*rounds, strict=True))
            print(f"{name:32}{count:5}{ours:12.1f}{theirs:13.1f}{theirs / ours:7.2f}×")


if __name__ == "__main__":
    main()
