"""Training of dynamic and fixed tables together, on ranks and on the oracles, in one or more legs."""

import random
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

import distembed as de
from distembed.table.initial import Initial
from tests.support.dynamic_oracle import DynamicOracle, initial_row
from tests.support.optimizers import table_optimizer
from tests.support.oracle import Oracle
from tests.support.scenario import Draw, Table, by_table, loss_of

EDGE_IDS = [0, -1, 2**63 - 1, -(2**63)]


def id_pool(size):
    """The ends of int64, consecutive ids, multiples of 2**32, and random ones."""
    rng = random.Random(size)
    kinds = (lambda n: n + 1, lambda n: (n + 1) << 32, lambda n: rng.getrandbits(64) - 2**63)
    return [*EDGE_IDS, *(kinds[n % 3](n // 3) for n in range(size))][:size]


@dataclass
class DynamicTable(Table):
    """`rows` is the number of different ids that batches draw from."""

    capacity: int = 8
    rule: de.Dynamic = field(default_factory=de.Dynamic)


class RawDraw(Draw):
    def __init__(self, scenario, *place):
        super().__init__(scenario, *place)
        for table in scenario.tables:
            if hasattr(table, "capacity"):
                pool = id_pool(table.rows)
                for key in {*table.bags, *table.sequences}:
                    self.bags[key] = [[pool[each] for each in bag] for bag in self.bags[key]]

    def batch(self):
        return super().batch(torch.int64)


def config_of(table, kind, keys, **more):
    dynamic = hasattr(table, "capacity")
    rows, rule = (table.capacity, table.rule) if dynamic else (table.rows, None)
    return kind(rows, table.width, table.name, feature_names=list(keys), dynamic=rule, **more)


def build(scenario, device="meta"):
    model, tables = nn.ModuleDict(), scenario.tables
    pooled = [
        config_of(t, de.EmbeddingBagConfig, t.bags, pooling="MEAN" if t.mean else "SUM")
        for t in tables
        if t.bags
    ]
    model["bags"] = de.EmbeddingBagCollection(pooled, scenario.weighted, device, seed=scenario.seed)
    if sequences := [config_of(t, de.EmbeddingConfig, t.sequences) for t in tables if t.sequences]:
        model["sequences"] = de.EmbeddingCollection(sequences, device, seed=scenario.seed)
    if any(t.bags and t.sequences for t in tables):
        de.share_tables(*model.values())
    return model


def outputs_of(model, batch):
    outputs = list(model["bags"](batch).to_dict().values())
    return outputs + [
        each.values() for each in (model["sequences"](batch) if "sequences" in model else {}).values()
    ]


def train(group, scenario, resume=None, save=None):
    """Returns what this rank saw, the whole tables, and the pooled collection's counters."""
    rank, model, kind = group.rank(), build(scenario), table_optimizer(scenario.optimizer)
    plan = de.plan(model, de.Topology(group.size(), scenario.node_size), optimizer=kind, **scenario.plan)
    model = de.shard(
        model, de.Plan.from_json(plan.to_json()), group=group, device=scenario.device, **scenario.options
    )
    optimizer, seen = kind(model, **scenario.settings), []
    if resume:
        de.load(resume, model, optimizer)
    micros = range(scenario.micro_batches)
    batches = [
        RawDraw(scenario, step, micro, rank).batch()
        for step in range(len(scenario.sizes))
        for micro in micros
    ]
    for number, batch in enumerate(de.pipeline(model, batches) if scenario.pipeline else batches):
        outputs = outputs_of(model, batch)
        loss_of(outputs, rank).backward()
        seen += [output.detach() for output in outputs] + [
            batches[number].weights_or_none()
        ] * scenario.weighted
        if (number + 1) % len(micros) == 0:
            if scenario.clip:
                seen.append(de.optim.clip_grad_norm_(model, scenario.clip))
            optimizer.step()
    with torch.no_grad():
        seen += outputs_of(model.eval(), RawDraw(scenario, 0, "evaluation", rank).batch())
    if save:
        de.save(save, model, optimizer)
    seen = [(each.grad if each.requires_grad else each).cpu() for each in seen]
    return seen, de.full_state_dict(model), model["bags"].stats()


class MixedOracle(Oracle):
    def __init__(self, scenario):
        model = build(scenario, "cpu")
        super().__init__(by_table(dict(model.named_parameters())))
        self.dynamic, self.training = {}, True
        for config in (config for each in model.values() for config in each.configs if config.dynamic):
            key, low, high = Initial.of(config, scenario.seed)[:3]
            initial = partial(initial_row, key, width=config.embedding_dim, low=low, high=high)
            self.dynamic[config.name] = DynamicOracle(config.num_embeddings, config.dynamic, initial)

    def rows(self, table, ids):
        if table not in self.dynamic:
            return super().rows(table, ids) if self.training else self.weights[table][ids]
        nothing = self.weights[table]
        read = [self.dynamic[table].read(id_, nothing.shape[1], self.training)[None] for id_ in ids]
        return torch.cat([nothing, *read])

    def norm(self):
        squares = [
            each.square().sum() for table in self.dynamic.values() for each in table.gradients().values()
        ]
        return (super().norm() ** 2 + sum(squares)) ** 0.5

    def run(self, world, scenario):
        """What each rank should see."""
        seen = [[] for _ in range(world)]
        for step in range(len(scenario.sizes)):
            for micro, rank in (
                (micro, rank) for micro in range(scenario.micro_batches) for rank in range(world)
            ):
                outputs, weights = RawDraw(scenario, step, micro, rank).expected(self)
                (loss_of(outputs, rank) + 0 * weights.sum()).backward()
                seen[rank] += [output.detach() for output in outputs] + [weights.grad] * scenario.weighted
            factor = 1 / world
            if scenario.clip:
                norm = self.norm() / world
                factor *= min(1, scenario.clip / (float(norm) + 1e-6))
                seen = [[*each, norm] for each in seen]
            self.step(scenario.optimizer, factor, **scenario.settings)
            for table in self.dynamic.values():
                table.step(scenario.optimizer, factor, **scenario.settings)
        self.training = False
        for rank in range(world):
            seen[rank] += [
                each.detach() for each in RawDraw(scenario, 0, "evaluation", rank).expected(self)[0]
            ]
        self.training = True
        return seen


def check(run, legs, folder=None):
    """`legs` are (world, scenario) pairs; each goes on from the last one's checkpoint. Returns the oracle."""
    oracle, resume = MixedOracle(legs[0][1]), None
    for number, (world, scenario) in enumerate(legs):
        save = folder / f"leg-{number}" if number + 1 < len(legs) else None
        for table in oracle.dynamic.values():
            table.counters = dict.fromkeys(table.counters, 0)
        results, resume = run(world, train, scenario, resume, save), save
        for (seen, state, _), expected in zip(results, oracle.run(world, scenario), strict=True):
            assert_close(seen, expected)
            for key, weight in ((key, value) for key, value in state.items() if key.endswith(".weight")):
                if (table := oracle.dynamic.get(name := key.split(".")[-2])) is None:
                    assert_close(weight, oracle.weights[name].detach())
                    continue
                assert state[key.removesuffix("weight") + "ids"].tolist() == sorted(table.rows)
                assert_close(list(weight), [table.rows[id_].values for id_ in sorted(table.rows)])
        pooled = [oracle.dynamic[t.name] for t in scenario.tables if t.bags and t.name in oracle.dynamic]
        for name in ("rows_held", "admitted", "evicted", "dropped"):
            expected = sum(table.counters.get(name, len(table.rows)) for table in pooled)
            assert sum(stats[name] for *_, stats in results) == expected, name
    return oracle


assert_close = partial(torch.testing.assert_close, check_dtype=False, atol=2e-4, rtol=2e-4)
