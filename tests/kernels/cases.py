"""Inputs for the training kernels."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from distembed_kernels.lookup import lookup
from distembed_kernels.memory import Constants
from distembed_kernels.registry import backend
from distembed_kernels.segments import BAD_IDS, MALFORMED, Bags, Segments
from distembed_kernels.tables import Table, Tables, TableShapes
from distembed_kernels.update import RowSums, StepState, update
from distembed_kernels.update.rules import ACCUMULATE, NEEDS, Hyper
from distembed_kernels.weight_grad import weight_grad

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def ints(lines, columns):
    return torch.tensor(lines, dtype=torch.int64).view(-1, columns)


def no_faults(device):
    return torch.zeros(MALFORMED + 1, dtype=torch.int64, device=device)


def state_with(hypers, device):
    """A state whose hyper-parameters are these, whatever the step."""
    state = StepState(1, len(hypers), device)
    state.hyper.copy_(torch.tensor(hypers))
    return state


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

    def bags(self, device):
        ids, offsets, weights = copied([self.ids, self.offsets, self.weights], device)
        return Bags(
            ids, offsets, weights, Segments(self.segments.numpy(), len(self.grad)), backend(ids.device)
        )

    def shapes(self):
        return TableShapes(*([table.shape[axis] for table in self.tables] for axis in (0, 1)))

    def described(self, device):
        return Tables([Table(each) for each in copied(self.tables, device)], torch.device(device))

    def lookup(self, device):
        out, faults = torch.empty_like(self.grad, device=device), no_faults(device)
        return lookup(self.described(device), self.bags(device), out, faults).cpu(), faults[BAD_IDS].item()

    def weight_grad(self, device):
        return weight_grad(self.described(device), self.bags(device), self.grad.to(device)).cpu()

    def update(self, device, rule, hyper, state=None, places=None, row_ids=(), sums=None, measure=0):
        """Returns the new tables, firsts and seconds. `sums` is on `device`, and is written in place.

        A place is a noise key, first row, first column and full width, and perhaps a first row of `sums`.
        """
        changed, device = copied([self.tables, *(state or self.state(rule))], device), torch.device(device)
        places = places or [(7 + t, 0, 0, table.shape[1]) for t, table in enumerate(self.tables)]
        parts = [each or [None] * len(places) for each in (*changed, copied(list(row_ids), device))]
        tables = [Table(*own, None, *place[:4]) for *own, place in zip(*parts, places, strict=True)]
        hypers = [hyper] * len(self.tables) if isinstance(hyper, Hyper) else hyper
        steps = None if rule == ACCUMULATE else state_with(hypers, device)
        sums = (
            None if sums is None else RowSums(sums, Constants(np.array([(*each, 0)[4] for each in places])))
        )
        arguments = Tables(tables, device), self.bags(device), self.grad.to(device), rule, steps
        update(*arguments, sums=sums, measure=measure)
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


def is_defined(name, device):
    """Only `lookup` defines its result for bad offsets. The others must stay in bounds, which the sanitizer
    checks on Triton; the reference and Numba happen to treat such bags as empty too."""
    return "bad" not in name or "offsets" not in name or backend(device) != "triton"
