"""Times the shared embedding's modules against the float32 layers they replace.

python benchmarks/shared_embedding.py [--threads 1 2] [--device cuda]
"""

import argparse
import copy
from functools import partial

import torch
from timing import heading, milliseconds, race, ratio, row
from torch import Tensor, nn

import distembed as de

ROWS, WIDTH = 50_000, 768
LOGITS = [(4, 1), (8, 1), (3, 1), (2, 1), (4, 4), (4, 32), (4, 512)]  # bits, tokens
LOOKUPS = [(4, 1), (4, 512)]


def finish(module: nn.Module, inputs: Tensor) -> None:
    module(inputs)
    torch.get_device_module(inputs.device).synchronize(inputs.device)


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
    parser.add_argument("--rounds", type=int, default=30, help="a sixth as many for long prompts")
    options = parser.parse_args()
    device = options.device

    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(ROWS, WIDTH), "head": nn.Linear(WIDTH, ROWS, bias=False)})
    model.head.weight = model.embed.weight
    model.to(device)
    models = {bits: quantized(model, bits, device) for bits in {bits for bits, _ in LOGITS + LOOKUPS}}

    def evict() -> float:
        """A real model's other layers would push the packed matrix out of the cache between calls."""
        return float(model.head.weight.sum())

    def compare(layer: str, bits: int, tokens: int) -> list[list[float]]:
        pair = [partial(finish, each[layer]) for each in (models[bits], model)]
        if layer == "embed":
            return race(pair, partial(torch.randint, ROWS, (tokens,), device=device), options.rounds)
        rounds = options.rounds if tokens < 100 else max(options.rounds // 6, 2)
        return race(pair, partial(torch.randn, tokens, WIDTH, device=device), rounds, evict)

    print(f"{ROWS} × {WIDTH}, groups of 32, on {device}")
    heading("Call", "Threads", "Bits", "Tokens", "distembed", "float32", "Speed-up (quartiles)")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for call, layer, shapes in ("logits", "head", LOGITS), ("lookup", "embed", LOOKUPS):
            for bits, tokens in shapes:
                ours, peer = compare(layer, bits, tokens)
                row(call, threads, bits, tokens, milliseconds(ours), milliseconds(peer), ratio(peer, ours))


if __name__ == "__main__":
    main()
