"""A small language model over bytes, whose input adds hashed n-gram tables to the usual token embedding.

    python examples/ngram_language_model.py --text book.txt
    torchrun --nproc-per-node 2 examples/ngram_language_model.py --text book.txt

The n-gram tables hold nearly all the parameters, and are sharded. The transformer is small, and runs under
DDP. The losses do not depend on the number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import distembed as de

VOCABULARY, TOKENS, WIDTH = 256, 64, 32


def ngram_ids(tokens: Tensor, order: int, rows: int) -> Tensor:
    """For `[batch, tokens]`: a hash of each token and the `order - 1` before it, below `rows`."""
    padded = functional.pad(tokens, (order - 1, 0), value=VOCABULARY)
    ids = torch.zeros_like(tokens)
    for start in range(order):
        ids = (ids * 1_000_003 + padded[:, start : start + tokens.shape[1]]) % rows
    return ids


class LanguageModel(nn.Module):
    def __init__(self, orders: list[int], rows: int) -> None:
        super().__init__()
        self.orders = orders
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        # On the meta device a table takes no memory until `shard` gives each rank its part.
        self.ngrams = nn.ModuleList(
            de.Embedding(rows, WIDTH, name=f"{order}-grams", device="meta", weight_init_std=0.02)
            for order in orders
        )
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        count = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions.weight[:count]
        for order, table in zip(self.orders, self.ngrams, strict=True):
            hidden = hidden + table(ngram_ids(tokens, order, table.num_embeddings))
        mask = nn.Transformer.generate_square_subsequent_mask(count, tokens.device)
        return self.head(self.block(hidden, mask, is_causal=True))


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(text: bytes, orders: list[int], rows: int, steps: int, batch: int) -> float:
    """Trains on the first nine tenths of the text. Returns the loss on the rest, in nats a byte."""
    torch.manual_seed(0)
    model = LanguageModel(orders, rows)
    model = de.shard(model, de.plan(model, batch_size=batch * TOKENS))
    device = model.ngrams[0].device
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if batch % world:
        raise ValueError(f"the batch of {batch} cannot be split evenly over {world} ranks")
    model.to(device)
    runner = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer = de.optim.Combined(
        de.optim.RowWiseAdagrad(model, lr=0.3), torch.optim.AdamW(model.parameters(), lr=1e-2)
    )

    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().to(device)
    cut, generator = len(data) * 9 // 10, torch.Generator().manual_seed(0)
    windows, held_out = data[:cut].unfold(0, TOKENS + 1, 1), data[cut:].unfold(0, TOKENS + 1, TOKENS)
    for _ in range(steps):
        starts = torch.randint(len(windows), (batch,), generator=generator)
        loss_on(runner, windows[starts[rank::world]]).backward()
        de.optim.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # every rank takes part in a lookup, so each scores the same windows
        return loss_on(model.eval(), held_out[:256]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a language model with hashed n-gram tables.")
    parser.add_argument(
        "--text", type=Path, default=Path(argparse.__file__), help="by default some Python code"
    )
    parser.add_argument("--orders", type=int, nargs="+", default=[2, 3, 4], help="a table for each")
    parser.add_argument("--rows", type=int, default=200_003, help="of each table")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16, help="windows of 64 bytes, over all ranks")
    options = parser.parse_args()
    if len(text := options.text.read_bytes()) < (least := 10 * (TOKENS + 1)):
        parser.error(f"{options.text} has {len(text)} bytes, expected at least {least}")
    loss = train(text, options.orders, options.rows, options.steps, options.batch)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"held-out loss: {loss:.4f} nats a byte")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
