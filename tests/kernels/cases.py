"""Inputs for the training kernels."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from distembed_kernels.blocks import sum_blocks
from distembed_kernels.check_batch import check_batch
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.header import write_header
from distembed_kernels.initial import initialise
from distembed_kernels.lookup import lookup
from distembed_kernels.route import route
from distembed_kernels.unique import unique
from distembed_kernels.update import update
from distembed_kernels.update.rules import NEEDS, ROWWISE_ADAM, Hyper
from distembed_kernels.weight_grad import weight_grad

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def ints(lines, columns):
    return torch.tensor(lines, dtype=torch.int64).view(-1, columns)


def copied(value, device):
    if isinstance(value, list):
        return [copied(item, device) for item in value]
    return None if value is None else value.to(device, copy=True)


@dataclass
class Case:
    """On the CPU. Each op runs on copies on `device`, and returns its results to the CPU."""

    tables: list
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    segments: torch.Tensor
    grad: torch.Tensor

    def lookup(self, device):
        inputs = copied([self.tables, self.ids, self.offsets, self.weights], device)
        out, faults = lookup(*inputs, self.segments, len(self.grad))
        return out.cpu(), faults.item()

    def weight_grad(self, device):
        inputs = copied([self.tables, self.ids, self.offsets], device)
        return weight_grad(*inputs, self.segments, self.grad.to(device)).cpu()

    def update(self, device, rule, hyper, state=None, places=None, row_ids=(), sums=None, measure=0):
        """Returns the new tables, firsts and seconds. `sums` is on `device`, and is written in place."""
        changed = copied([self.tables, *(state or self.state(rule))], device)
        inputs = copied([self.ids, self.offsets, self.weights], device)
        hyper = torch.tensor([hyper] * len(self.tables) if isinstance(hyper, Hyper) else hyper)
        places = places or [(7 + t, 0, 0, table.shape[1]) for t, table in enumerate(self.tables)]
        places = ints([(*place, -1 if sums is None else 0)[:5] for place in places], 5)
        rest = (self.grad.to(device), rule, hyper, places, copied(list(row_ids), device), sums, measure)
        update(*changed, *inputs, self.segments, *rest, [])
        return copied(changed, "cpu")

    def state(self, rule):
        """Firsts and seconds as if from earlier steps."""
        needs, random = NEEDS[rule], torch.Generator().manual_seed(1)
        firsts = [torch.randn(table.shape, generator=random) for table in self.tables if needs.first]
        shapes = [table.shape[: 1 if needs.row_second else 2] for table in self.tables]
        kept = needs.second or needs.row_second
        return firsts, [torch.rand(shape, generator=random) for shape in shapes if kept]

    def but(self, **changes):
        return replace(self, **changes)


def make(shapes, features=None, batch=5, longest=4, weighted=False, dtype=torch.int64, lengths=None, seed=0):
    """`shapes` gives (rows, width, dtype) by table, and `features` (table, mean) by segment.

    Pooled rows lie side by side, a line per sample.
    """
    random = np.random.default_rng(seed)
    features = [(t, 0) for t in range(len(shapes))] if features is None else features
    lengths = (
        random.integers(0, longest + 1, (len(features), batch)) if lengths is None else np.array(lengths)
    )
    batch = lengths.shape[1]
    ids = [
        random.integers(0, shapes[t][0], mine.sum()) for (t, _), mine in zip(features, lengths, strict=True)
    ]
    starts = np.cumsum([0, *(shapes[t][1] for t, _ in features)]).tolist()

    def normal(*shape):
        return torch.tensor(random.normal(size=shape), dtype=F32)

    return Case(
        [normal(rows, width).to(kind) for rows, width, kind in shapes],
        torch.tensor(np.concatenate([[], *ids]), dtype=dtype),
        torch.tensor(np.cumsum([0, *lengths.ravel()]), dtype=dtype),
        normal(lengths.sum()) if weighted else None,
        ints([(t, f * batch, batch, starts[f], starts[-1], mean) for f, (t, mean) in enumerate(features)], 6),
        normal(batch * starts[-1]),
    )


def mixed(**options):
    """Three dtypes, sums and means, a table with two features, and a table with none."""
    shapes = [(9, 8, F32), (5, 16, F16), (4, 8, F32), (7, 8, BF16), (30, 8, F32)]
    return make(shapes, [(0, 0), (1, 1), (4, 0), (3, 0), (0, 1)], **options)


def odd_widths(**options):
    return make([(3, width, F32) for width in (1, 10, 1025, 4097)], batch=2, lengths=[[2, 1]] * 4, **options)


def with_bad_ids(case):
    """Every third id is just outside its table, far outside it, or a good id once cut to 32 bits."""
    info = torch.iinfo(case.ids.dtype)
    bad = [-1, info.min, info.max, *([2**32 + 2] if info.bits == 64 else [])]
    ids = case.ids.clone()
    for table, first, count, *_ in case.segments.tolist():
        choices = [len(case.tables[table]), *bad]
        for n, position in enumerate(range(case.offsets[first], case.offsets[first + count], 3)):
            ids[position] = choices[(n + n // 2 * first) % len(choices)]
    return case.but(ids=ids)


def with_bad_offsets(case):
    """Offsets below zero and past the ids, each of which spoils the two bags around it."""
    offsets, info = case.offsets.clone(), torch.iinfo(case.offsets.dtype)
    offsets[1], offsets[4], offsets[7], offsets[-1] = -1, info.max, info.min, len(case.ids) + 1
    return case.but(offsets=offsets)


CASES = {
    "mixed": mixed,
    "weighted int32": lambda: mixed(weighted=True, dtype=torch.int32),
    "int32 ids with int64 offsets": lambda: mixed().but(ids=mixed().ids.int()),
    "odd widths": lambda: odd_widths(weighted=True),
    "one id to a bag": lambda: make([(50, 16, F32)], lengths=[[1] * 70]),
    "several tiles": lambda: make([(12, 128, F32), (9, 100, F32)], batch=6, longest=6),
    "long bags": lambda: make(
        [(9, 20, F32), (9, 8, F16)], [(0, 0), (1, 1)], lengths=[[256, 0, 257], [3, 2300, 1]], weighted=True
    ),
    "bad ids": lambda: with_bad_ids(mixed(weighted=True)),
    "bad int32 ids": lambda: with_bad_ids(mixed(dtype=torch.int32)),
    "bad ids in a long bag": lambda: with_bad_ids(make([(9, 4, F32)], [(0, 1)], lengths=[[2, 600]])),
    "bad offsets": lambda: with_bad_offsets(mixed()),
    "bad int32 offsets": lambda: with_bad_offsets(mixed(dtype=torch.int32)),
    "segments out of order, with gaps": lambda: mixed().but(segments=mixed().segments[[4, 1, 0]]),
    "an empty segment": lambda: mixed().but(segments=ints([(1, 3, 0, 0, 0, 0), (0, 0, 5, 0, 8, 0)], 6)),
    "a table without rows": lambda: mixed().but(tables=[torch.empty(0, 8), *mixed().tables[1:]]),
    "empty bags": lambda: mixed(longest=0, weighted=True),
    "no bags": lambda: mixed(batch=0),
    "no segments": lambda: mixed().but(segments=ints([], 6)),
}


def calls(case, device="cpu"):
    """Arguments for each op, from a case of two tables."""
    tables, weights, grad, *bags = copied(
        [case.tables, case.weights, case.grad, case.ids, case.offsets], device
    )
    size = len(grad)
    batch, rows = case.segments[0, 2].item(), [len(table) for table in tables]
    hyper = torch.tensor([Hyper(lr=0.1, eps=1e-3, keep1=0.9)] * 2)
    steering = (
        ROWWISE_ADAM,
        hyper,
        ints([(t, 0, 0, tables[t].shape[1], -1) for t in (0, 1)], 5),
        [],
        None,
        0,
        [],
    )
    features = ints([(0, batch, 0, 2), (batch, batch, 2, 1)], 4)
    pieces = ints([(0, rows[0] // 2, 2 * batch), (rows[0] // 2, rows[0], 0), (0, rows[1], batch)], 3)
    blocks = ints([(0, 4, 0, 4, batch, 4, 0), (4 * batch, 4, 0, 4, batch, 4, 0)], 7)
    row_blocks = torch.tensor([0, rows[0] // 2, rows[0], sum(rows)])
    faults, words = torch.zeros(2, dtype=torch.int64, device=device), ints([(s, 0, 1) for s in range(5)], 3)
    state = copied(list(case.state(ROWWISE_ADAM)), device)
    return {
        lookup: (tables, *bags, weights, case.segments, size),
        weight_grad: (tables, *bags, case.segments, grad),
        update: (tables, *state, *bags, weights, case.segments, grad, *steering),
        gradient_norm: (*bags, weights, case.segments, rows, [t.shape[1] for t in tables], grad, 2.0, []),
        check_batch: (bags[0], bags[1].diff(), None, torch.int32),
        unique: (*bags, weights, case.segments, rows, row_blocks, torch.int32, faults.clone()),
        route: (*bags, features, pieces, 3 * batch, torch.int32, True, faults.clone()),
        write_header: (words.to(device), faults, bags[1], bags[1].clone(), None),
        sum_blocks: (grad, torch.zeros_like(grad), blocks, bags[1]),
        initialise: (tables[0], 3, 0, None, 0, -1.0, 1.0),
    }


OPS = [
    lookup,
    weight_grad,
    update,
    gradient_norm,
    check_batch,
    unique,
    route,
    write_header,
    sum_blocks,
    initialise,
]
