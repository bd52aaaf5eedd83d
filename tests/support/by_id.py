"""One table that is trained, written to, saved and read by id; and a dictionary that follows it."""

import hashlib
import random
from dataclasses import dataclass, field, replace

import torch

import distembed as de
from tests.support.batches import one_hot
from tests.support.dynamic_oracle import DynamicOracle, initial_row

WIDTH, LR, EPS = 6, 0.25, 0.5
KEY = "embedding_bags.t"
RAW_IDS = [0, -1, 2**63 - 1, -(2**63), *range(1, 200), *(n << 32 for n in range(1, 200))]
CUT = de.Grid([100, 200], [2], [[1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class Setup:
    sharding: object = "table_wise"
    storage: object = None
    dynamic: de.Dynamic | None = field(default_factory=de.Dynamic)
    data_type: str = "FP32"
    rows: int = 300
    seed: int = 0

    def collection(self, device="meta"):
        bounds = {"weight_init_min": -1.0, "weight_init_max": 1.0}
        config = de.EmbeddingBagConfig(self.rows, WIDTH, "t", self.data_type, **bounds, dynamic=self.dynamic)
        return de.EmbeddingBagCollection([config], device=device, seed=self.seed)

    def ids(self, seed, count):
        """Distinct."""
        return random.Random(seed).sample(RAW_IDS if self.dynamic else range(self.rows), count)


def values(ids, seed):
    """Rows that every number format holds exactly."""
    lines = [[(id_ % 61 + 7 * seed + column) % 32 / 8 - 2 for column in range(WIDTH)] for id_ in ids]
    return torch.tensor(lines).view(-1, WIDTH)


class Job:
    """The steps are the same at any world size: each rank takes a share of a step's ids."""

    def __init__(self, group, setup, device="cpu"):
        self.setup, self.device = setup, device
        self.rank, self.world = (0, 1) if group is None else (group.rank(), group.size())
        model = setup.collection()
        plan = de.plan(
            model,
            de.Topology(self.world),
            batch_size=16,
            sharding={"t": setup.sharding},
            storage={"t": setup.storage},
            optimizer=de.optim.Adagrad,
        )
        self.model = de.shard(model, plan, group=group, device=device)
        self.optimizer = de.optim.Adagrad(self.model, lr=LR, eps=EPS)

    def train(self, steps):
        """Returns the rows that the lookups gave."""
        seen = []
        for step in steps:
            ids = self.setup.ids(step, 120)[self.rank :: self.world]
            out = self.model(one_hot(t=ids).to(self.device)).values()
            (out * values(ids, step).to(self.device) * self.world).sum().backward()
            self.optimizer.step()
            seen.append(dict(zip(ids, out.detach().cpu().tolist(), strict=True)))
        return seen

    def rows(self):
        return rows_of(self.model)


def rows_of(source):
    found = {}
    for ids, rows in de.iter_rows(source, "t"):
        assert (ids.dtype, rows.dtype) == (torch.int64, torch.float32) and ids.is_cpu and rows.is_cpu
        assert len(ids.unique()) == len(ids) and not found.keys() & ids.tolist()
        found |= dict(zip(ids.tolist(), rows.tolist(), strict=True))
    return found


class Oracle:
    """A fixed table is a dynamic one with all its ids, and room to spare."""

    def __init__(self, setup):
        self.setup = setup
        digest = hashlib.blake2b(f"{setup.seed}/t".encode(), digest_size=8).digest()
        key = int.from_bytes(digest, "little")
        self.table = DynamicOracle(
            setup.rows * (1 if setup.dynamic else 8),
            setup.dynamic or de.Dynamic(),
            lambda id_: initial_row(key, id_, WIDTH, -1.0, 1.0),
        )
        if not setup.dynamic:
            self.table.admit(set(range(setup.rows)))

    def train(self, steps):
        for step in steps:
            ids = self.setup.ids(step, 120)
            self.table.admit(set(ids))
            for id_, grad in zip(ids, values(ids, step).double(), strict=True):
                if row := self.table.rows.get(id_):
                    row.state["v"] = row.state["v"] + grad**2
                    row.values = row.values - LR * grad / (row.state["v"].sqrt() + EPS)

    def write(self, ids, rows):
        """It counts as one more update in the last step, for which no id waits."""
        table, rule = self.table, self.table.rule
        table.clock, table.rule = table.clock - 1, replace(rule, admit_after=1)
        assert not table.admit(set(ids))
        table.rule = rule
        for id_, row in reversed(list(zip(ids, rows, strict=True))):
            table.rows[id_].values, table.rows[id_].state["v"] = row, 0.0

    def rows(self):
        return {id_: row.values.tolist() for id_, row in self.table.rows.items()}

    def read(self, ids):
        rows = self.rows()
        return torch.tensor([rows.get(id_, [0.0] * WIDTH) for id_ in ids]).view(-1, WIDTH)


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    found, expected = (torch.tensor([each[id_] for id_ in expected]) for each in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def written_by(setup, rank):
    """Ids that repeat on a rank and between ranks, each time with other values. Rank 2 has none."""
    ids = [] if rank == 2 else setup.ids(100, 80)[10 * rank : 10 * rank + 50]
    return ids + ids[:5], torch.cat([values(ids, rank), values(ids[:5], 9)])


def asked_by(setup, rank):
    ids = setup.ids(200 + rank, 70 * (rank != 1))
    return ids + ids[:3]


def write_and_read(group, setup, device="cpu"):
    job = Job(group, setup, device)
    job.train(range(4))
    ids, rows = written_by(setup, job.rank)
    de.write_rows(job.model, "t", torch.tensor(ids, dtype=torch.int64).to(device), rows.to(device))
    written = job.rows()
    job.train(range(4, 6))
    read = de.read_rows(job.model, "t", asked_by(setup, job.rank))
    assert read.dtype == torch.float32 and read.device == job.model.device and not read.requires_grad
    return written, job.rows(), read


def check_write_and_read(results, setup):
    oracle, tolerance = Oracle(setup), {"FP32": 1e-5, "FP16": 0.01, "BF16": 0.08}[setup.data_type]
    oracle.train(range(4))
    given = [written_by(setup, rank) for rank in range(len(results))]
    oracle.write([id_ for ids, _ in given for id_ in ids], torch.cat([rows for _, rows in given]))
    after_write = oracle.rows()
    oracle.train(range(4, 6))
    for rank, (written, trained, read) in enumerate(results):
        assert_close(written, after_write, tolerance)
        assert all(written[id_] == after_write[id_] for ids, _ in given for id_ in ids)
        assert_close(trained, oracle.rows(), tolerance)
        torch.testing.assert_close(read, oracle.read(asked_by(setup, rank)), atol=tolerance, rtol=0)


def first_half(group, setup, path, asynchronous=False, device="cpu"):
    """Saves, and returns the rows then, and the rest of the unbroken run."""
    job = Job(group, setup, device)
    job.train(range(6))
    saved, saving = job.rows(), de.save(path, job.model, job.optimizer, asynchronous=asynchronous)
    seen = job.train(range(6, 10))
    if saving:
        saving.result()
    return saved, seen, job.rows()


def second_half(group, setup, path, device="cpu"):
    """In a model of another seed, which has other ids already."""
    job = Job(group, replace(setup, seed=1), device)
    job.train(range(50, 52))
    before = job.model.stats()
    de.load(path, job.model, job.optimizer)
    loaded, after = job.rows(), job.model.stats()
    assert (after["admitted"], after["evicted"]) == (before["admitted"], before["evicted"])
    return loaded, job.train(range(6, 10)), job.rows()


def joined(results):
    """What `first_half` or `second_half` returned, whatever the world size."""
    assert all((each[0], each[2]) == (results[0][0], results[0][2]) for each in results)
    steps = zip(*(each[1] for each in results), strict=True)
    seen = [{id_: row for share in shares for id_, row in share.items()} for shares in steps]
    return results[0][0], seen, results[0][2]
