"""Times the shared embedding's modules against the float32 layers they replace.

python benchmarks/shared_embedding.py [--threads 1 2] [--device cuda]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import distembed as de

ROWS, WIDTH = 50_000, 768
TARGET = 3.0  # 4 bits, logits for one token, on a CPU
LOGITS = [(4, 1), (8, 1), (3, 1), (2, 1), (4, 4), (4, 32), (4, 512)]  # bits, tokens
LOOKUPS = [(4, 1), (4, 512)]


def compare(
    ours: nn.Module, peer: nn.Module, batch: Callable[[], Tensor], clock: Callable[[], float], seconds: float
) -> tuple[float, float, list[float]]:
    """Median milliseconds of each, and the quartiles of the ratio, from interleaved calls on fresh inputs."""
    samples: list[tuple[float, float]] = []
    start = clock()
    while len(samples) < 7 or clock() - start < seconds:
        inputs, marks = batch(), []
        for module in (ours, peer):
            before = clock()
            module(inputs)
            if inputs.is_cuda:
                torch.cuda.synchronize(inputs.device)
            marks.append(clock() - before)
        samples.append((marks[0], marks[1]))
    samples = samples[2:]  # warm-ups
    ours_ms, peer_ms = (1e3 * statistics.median(column) for column in zip(*samples, strict=True))
    return ours_ms, peer_ms, statistics.quantiles([theirs / mine for mine, theirs in samples])


def quantized(model: nn.ModuleDict, bits: int, device: str) -> nn.ModuleDict:
    """A quantised copy, checked against the float model first."""
    result = de.quantize_shared_embeddings(copy.deepcopy(model), bits)
    rows, weight = result.embed(torch.arange(ROWS, device=device)), model.embed.weight
    assert (rows - weight).abs().max() <= 2 * weight.abs().max() / (2**bits - 1)
    for tokens in (1, 9):
        x = torch.randn(tokens, WIDTH, device=device)
        torch.testing.assert_close(result.head(x), x @ rows.T, rtol=1e-4, atol=1e-3)
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each line")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    device, clock = options.device, time.thread_time if options.cpu_time else time.perf_counter

    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(ROWS, WIDTH), "head": nn.Linear(WIDTH, ROWS, bias=False)})
    model.head.weight = model.embed.weight
    model.to(device)
    models = {bits: quantized(model, bits, device) for bits in {bits for bits, _ in LOGITS + LOOKUPS}}
    cases = [
        *(
            ("logits", "head", bits, n, lambda n=n: torch.randn(n, WIDTH, device=device))
            for bits, n in LOGITS
        ),
        *(
            ("lookup", "embed", bits, n, lambda n=n: torch.randint(ROWS, (n,), device=device))
            for bits, n in LOOKUPS
        ),
    ]

    print(f"{ROWS} × {WIDTH}, groups of 32, on {device}; the ratio is float32's time over ours")
    print("threads  call    bits  tokens    ours ms  float32 ms  ratio (quartiles)")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for call, layer, bits, tokens, batch in cases:
            ours, peer, (low, ratio, high) = compare(
                models[bits][layer], model[layer], batch, clock, options.seconds
            )
            line = f"{threads:7}  {call}  {bits:4}  {tokens:6}  {ours:9.3f}  {peer:10.3f}"
            line += f"  {ratio:.2f}× ({low:.2f}–{high:.2f})"
            if (call, bits, tokens, device) == ("logits", 4, 1, "cpu"):
                line += f"  target {TARGET:g}×: {'met' if ratio >= TARGET else 'MISSED'}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
