"""A dynamic table as a plain dictionary, written from the manual with Python integers.

It shares no code with the package: the hashes are spelled out again, since stored tables depend on them.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from tests.support.oracle import STEPS

_64, _32 = 2**64, 2**32


def _splitmix(key, number):
    z = (key + number * 0x9E3779B97F4A7C15) % _64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % _64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % _64
    return z ^ z >> 31


def _signed(z):
    return z - _64 * (z >= _64 // 2)


def _mix32(x):
    x = (x ^ x >> 16) * 0x7FEB352D % _32
    x = (x ^ x >> 15) * 0x846CA68B % _32
    return x ^ x >> 16


def id_hash(id_):
    return _splitmix(0x5851F42D4C957F2D, id_)


def bucket_of(id_, capacity):
    return (id_hash(id_) >> 32) * -(-capacity // 128) >> 32


def initial_row(key, id_, width, low, high):
    z, low, span = _splitmix(key, id_), float(np.float32(low)), float(np.float32(high - low))
    bits = [_mix32(_mix32((z + column * 0x9E3779B9) % _32) ^ z >> 32) for column in range(width)]
    return torch.tensor([low + (each >> 8) / 2**24 * span for each in bits], dtype=torch.float64).float()


@dataclass
class Row:
    last: int = 0
    updates: int = 0
    values: torch.Tensor | None = None
    state: dict = field(default_factory=lambda: {"m": 0.0, "v": 0.0})


class DynamicOracle:
    def __init__(self, capacity, rule, initial=lambda id_: None):
        self.capacity, self.rule, self.initial = capacity, rule, initial
        self.rows, self.clock, self.leaves = {}, 0, {}
        self.counters = dict.fromkeys(("admitted", "evicted", "dropped"), 0)
        count = -(-capacity // 128)
        self.sizes = [capacity // count + (bucket < capacity % count) for bucket in range(count)]
        self.waiting = [[None] * size for size in self.sizes]  # of [id, last step, count]

    def read(self, id_, width, training=True):
        """A float64 leaf, whose gradient the next step uses."""
        if id_ in self.rows:
            values = self.rows[id_].values
        else:
            values = self.initial(id_) if training and self.rule.admit_after == 1 else torch.zeros(width)
        leaf = values.double().clone().requires_grad_()
        if training:
            self.leaves.setdefault(id_, []).append(leaf)
        return leaf

    def gradients(self):
        return {
            id_: sum(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)
            for id_, leaves in self.leaves.items()
        }

    def admit(self, ids):
        """The bookkeeping of a step that has gradients for these ids. Returns those that found no room."""
        self.clock, rule, dropped = self.clock + 1, self.rule, []
        for id_ in [each for each, row in self.rows.items() if each not in ids]:
            if rule.ttl is not None and self.clock - self.rows[id_].last >= rule.ttl:
                self._evict(id_)
        new = sorted(set(ids) - set(self.rows), key=lambda id_: _signed(_splitmix(self.clock, id_)))
        for entry in (entry for bucket in self.waiting for entry in bucket if entry and entry[0] in ids):
            entry[1:] = self.clock, entry[2] + 1
        for id_ in new:
            bucket = bucket_of(id_, self.capacity)
            if rule.admit_after > 1 and not self._has_waited(self.waiting[bucket], id_):
                continue
            mates = [each for each in self.rows if bucket_of(each, self.capacity) == bucket]
            if len(mates) == self.sizes[bucket]:
                spare = [each for each in mates if each not in ids]
                if rule.evict is None or not spare:
                    dropped.append(id_)
                    continue
                worth = "last" if rule.evict == "lru" else "updates"
                self._evict(
                    min(spare, key=lambda each: (getattr(self.rows[each], worth), _signed(id_hash(each))))
                )
            self.rows[id_] = Row(values=self.initial(id_))
            self.waiting[bucket] = [None if e and e[0] == id_ else e for e in self.waiting[bucket]]
            self.counters["admitted"] += 1
        for id_ in self.rows.keys() & ids:
            self.rows[id_].last, self.rows[id_].updates = self.clock, self.rows[id_].updates + 1
        self.counters["dropped"] += len(dropped)
        return dropped

    def step(self, optimizer, factor, **settings):
        gradients, self.leaves = self.gradients(), {}
        dropped = self.admit(set(gradients))
        for id_ in self.rows.keys() & gradients.keys():
            row = self.rows[id_]
            values = row.values.double()
            row.values = values - STEPS[optimizer](
                values, gradients[id_] * factor, row.state, self.clock, **settings
            )
        return dropped

    def _evict(self, id_):
        del self.rows[id_]
        self.counters["evicted"] += 1

    def _has_waited(self, entries, id_):
        for entry in entries:
            if entry and entry[0] == id_:
                return entry[2] >= self.rule.admit_after
        place = min(range(len(entries)), key=lambda place: (entries[place] or [0, 0, 0])[1:])
        if entries[place] is None or entries[place][1] < self.clock:
            entries[place] = [id_, self.clock, 1]
        return False
