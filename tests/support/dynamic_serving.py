"""Dynamic and fixed tables trained to known rows, and the lookups of a dictionary of those rows."""

import random
from collections import Counter

import torch

import distembed as de

ENDS = [0, -1, 2**63 - 1, -(2**63)]
HELD = {
    "user": [*ENDS, *range(1, 9), *(n << 32 for n in range(1, 9))],
    "taste": [77, -(2**40)],
    "item": [5, 2**32 + 5, -7, 2**62, *range(1000, 1020)],
    "history": [-2],
    "tag": [0, 1, 2],
}
EXPIRED = [6, 2**50]  # items that had rows
POOL = [*HELD["user"], *HELD["taste"], *HELD["item"][:8], -2, *EXPIRED, 2**63 - 2, 1 - 2**63, 123456]
# Capacity, width, keys and rule. Two dynamic tables share a key; one shares a fixed table's and stays empty.
TABLES = {
    "users": (300, 16, ["user"], de.Dynamic()),
    "items": (400, 13, ["item", "history"], de.Dynamic(ttl=1)),
    "tags": (3, 9, ["tag"], None),
    "tastes": (300, 10, ["user", "taste"], de.Dynamic(evict="lfu")),
    "empty": (300, 8, ["tag"], de.Dynamic(admit_after=9)),
}
READERS = Counter(key for _, _, keys, _ in TABLES.values() for key in keys)
FEATURES = [(table, key) for table, (_, _, keys, _) in TABLES.items() for key in keys]


def row(table, id_):
    rng = random.Random(f"{table} {id_}")
    return torch.tensor([rng.randint(-64, 64) / 32 for _ in range(TABLES[table][1])])


def dictionaries(held=HELD):
    rows = {
        table: {id_: row(table, id_) for key in keys for id_ in held[key]}
        for table, (_, _, keys, _) in TABLES.items()
    }
    return rows | {"empty": {}}


def collection(kind="sum", device="meta"):
    """`kind` is sum, weighted or sequence; in the first two, `items` takes means."""
    configs = []
    for name, (rows, width, keys, rule) in TABLES.items():
        settings = {"feature_names": keys, "dynamic": rule, "weight_init_min": 0.0, "weight_init_max": 0.0}
        if kind == "sequence":
            configs.append(de.EmbeddingConfig(rows, width, name, **settings))
        else:
            pooling = de.PoolingType.MEAN if name == "items" else de.PoolingType.SUM
            configs.append(de.EmbeddingBagConfig(rows, width, name, pooling=pooling, **settings))
    if kind == "sequence":
        return de.EmbeddingCollection(configs, device=device)
    return de.EmbeddingBagCollection(configs, is_weighted=kind == "weighted", device=device)


def batch_of(bags, weighted=False, weight=None):
    """`bags` maps a key to a list of ids per sample."""
    ids = torch.tensor([id_ for each in bags.values() for bag in each for id_ in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for each in bags.values() for bag in each], dtype=torch.int64)
    weights = torch.arange(len(ids)) % 5 - 1.5 if weight is None else torch.full((len(ids),), weight)
    return de.KeyedJaggedTensor(list(bags), ids, weights if weighted else None, lengths)


def draw(size, longest=6, seed=0, pool=POOL):
    rng = random.Random(seed)
    return {
        key: [
            rng.choices(HELD[key] if key == "tag" else pool, k=rng.randint(0, longest)) for _ in range(size)
        ]
        for key in HELD
    }


def every_id():
    return {key: [[id_ % 3 if key == "tag" else id_] for id_ in POOL] for key in HELD}


def trained(kind="sum", held=HELD, group=None, sharding=None, device="cpu"):
    """Rows start at 0, so one step of SGD with rate 1 and gradient `-row` sets them exactly."""
    model = collection(kind)
    world = 1 if group is None else group.size()
    plan = de.plan(model, de.Topology(world), sharding=sharding)
    model = de.shard(model, plan, group=group, device=device)
    optimizer = de.optim.SGD(model, lr=1.0)
    for ids in {key: EXPIRED * (key == "item") for key in held}, held:
        size = max(map(len, ids.values()))
        bags = {key: [each[n : n + 1] for n in range(size)] for key, each in ids.items()}
        output, loss = model(batch_of(bags, kind == "weighted", 1.0).to(device)), 0
        for table, key in FEATURES:
            values = output[_name(table, key)]
            values = values.values() if kind == "sequence" else values[: len(ids[key])]
            if ids[key]:
                loss = loss - (values * torch.stack([row(table, id_) for id_ in ids[key]]).to(device)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _name(table, key):
    return key if READERS[key] == 1 else f"{key}@{table}"


def expected(rows, bags, kind="sum"):
    """What a collection of these dictionaries gives, as `serving.tensors` spells it."""
    weights = iter(batch_of(bags, True).weights().tolist())
    factors = {key: [[next(weights) for _ in bag] for bag in each] for key, each in bags.items()}
    result = {}
    for table, key in FEATURES:
        zero = torch.zeros(TABLES[table][1])
        found = [[rows[table].get(id_, zero) for id_ in bag] for bag in bags[key]]
        if kind == "sequence":
            lengths = torch.tensor([len(bag) for bag in found], dtype=torch.int64)
            result[_name(table, key)] = torch.stack([zero, *(r for bag in found for r in bag)])[1:], lengths
            continue
        pooled = []
        for bag, scales in zip(found, factors[key], strict=True):
            terms = [r * w if kind == "weighted" else r for r, w in zip(bag, scales, strict=True)]
            pooled.append(sum(terms, zero) / (max(len(bag), 1) if table == "items" else 1))
        result[_name(table, key)] = torch.stack([zero, *pooled])[1:]
    return result if kind == "sequence" else torch.cat(list(result.values()), 1)
