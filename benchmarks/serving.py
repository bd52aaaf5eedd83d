"""Exported files beside the quantised copy that they came from: `python benchmarks/serving.py`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from timing import heading, milliseconds, race, row
from torch import Tensor, nn

import distembed as de

ROWS, BAG = 100_000, 5


def write_and_load(model: nn.Module, example: de.KeyedJaggedTensor, folder: Path) -> dict[str, Callable]:
    """Times each kind of file twice, after a first time that pays for torch's imports."""
    heading("File", "Nodes", "Write, s", "Load, s")
    loaded = {}
    for name, portable in ("portable=False", False), ("portable", True):
        path, writes, loads = folder / f"{portable}.pt2", [], []
        for _ in range(3):
            start = time.perf_counter()
            de.export(model, (example,), path, portable=portable)
            writes.append(time.perf_counter() - start)
            loaded[name] = torch.export.load(path).module()
            loads.append(time.perf_counter() - start - writes[-1])
        times = (f"{statistics.median(each[1:]):.2f}" for each in (writes, loads))
        row(name, len(loaded[name].graph.nodes), *times)
    return loaded


def mixed_copy(keys: list[str], dim: int) -> nn.Module:
    """Neighbouring tables differ, so neither the ids nor the results lie in the order of their formats."""
    tables = [
        de.EmbeddingBagConfig(ROWS, dim >> number // 2 % 2, key, pooling="SUM" if number % 3 else "MEAN")
        for number, key in enumerate(keys)
    ]
    types = {key: de.DataType.INT4 if number % 2 else de.DataType.INT8 for number, key in enumerate(keys)}
    return de.quantize(de.EmbeddingBagCollection(tables), types)


def onnx_runtime(path: Path) -> Callable:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda bags: torch.from_numpy(
        session.run(None, {name: each.numpy() for name, each in zip(names, bags, strict=True)})[0]
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=26)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--dtype", default="INT8", choices=[each.name for each in de.DataType])
    parser.add_argument(
        "--mixed", action="store_true", help="31 tables: INT8 and INT4, --dim and half of it, sums and means"
    )
    parser.add_argument("--uneven", action="store_true", help="geometric bag lengths, with the same mean")
    parser.add_argument("--also", nargs="*", default=["aoti", "onnx"], choices=["aoti", "onnx"])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    keys = [f"t{number}" for number in range(options.tables)]
    if options.mixed:
        keys = [f"t{number}" for number in range(31)]
        copy = mixed_copy(keys, options.dim)
    else:
        tables = [de.EmbeddingBagConfig(ROWS, options.dim, key) for key in keys]
        copy = de.quantize(de.EmbeddingBagCollection(tables), de.DataType[options.dtype])

    def draw(batch: int) -> tuple[Tensor, Tensor]:
        lengths = torch.full((len(keys) * batch,), BAG)
        if options.uneven:
            lengths = lengths.geometric_(1 / (BAG + 1)) - 1
        return torch.randint(ROWS, (int(lengths.sum()),)), lengths

    def keyed(bags: tuple[Tensor, Tensor]) -> de.KeyedJaggedTensor:
        return de.KeyedJaggedTensor(keys, bags[0], lengths=bags[1])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        served = {"Copy": lambda bags: copy(keyed(bags)).values()}
        served |= write_and_load(copy, keyed(draw(4)), folder)
        if "aoti" in options.also:
            package = torch._inductor.aoti_compile_and_package(torch.export.load(folder / "True.pt2"))
            served["portable, AOTInductor"] = torch._inductor.aoti_load_package(package)
        if "onnx" in options.also:
            de.export(copy, (keyed(draw(4)),), folder / "model.onnx")
            served["ONNX Runtime"] = onnx_runtime(folder / "model.onnx")
    print()
    heading("Batch", *served)
    for batch in 1, 64, 2048:
        bags = draw(batch)
        for each in served.values():
            torch.testing.assert_close(each(bags), served["Copy"](bags))
        first, *others = race(list(served.values()), lambda batch=batch: draw(batch), 20 + 2000 // batch)
        ratios = (
            f"{milliseconds(t)}, {statistics.median(t) / statistics.median(first):.1f}×" for t in others
        )
        row(batch, milliseconds(first), *ratios)


if __name__ == "__main__":
    main()
