"""The containers' methods beside TorchRec's, on one thread: `python benchmarks/containers.py`."""

from collections.abc import Callable
from types import ModuleType

import torch
import torchrec
from timing import heading, milliseconds, race, ratio, row

import distembed as de

BATCH, BAG, WIDTH, ROUNDS = 2048, 10, 64, 15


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
    heading(f"Call, at batch {BATCH}", "Keys", "distembed", "TorchRec", "Speed-up (quartiles)")
    for count in (26, 200):
        sides = calls(de, count), calls(torchrec, count)
        for name in sides[0]:
            ours, peer = race([lambda _, call=side[name]: call() for side in sides], lambda: None, ROUNDS)
            row(name, count, milliseconds(ours), milliseconds(peer), ratio(peer, ours))


if __name__ == "__main__":
    main()
