"""A few training steps of a pooled and a sequence collection, run on ranks and on the dense oracle."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn

import distembed as de
from tests.support.optimizers import table_optimizer
from tests.support.oracle import Oracle


@dataclass
class Table:
    name: str
    rows: int
    width: int
    bags: tuple = ()  # keys that are pooled
    sequences: tuple = ()
    mean: bool = False
    calls: tuple = ()  # keys whose ids a `de.Embedding` is called with
    padding: int | None = None  # its `padding_idx`


TABLES = (
    Table("a", 23, 8, bags=("a0", "a1")),
    Table("b", 3, 5, bags=("b0", "a0"), mean=True),
    Table("c", 40, 17, bags=("c0",), sequences=("c1",), mean=True),
    Table("d", 11, 1, sequences=("d0", "c1")),
)


@dataclass
class Scenario:
    tables: tuple = TABLES
    plan: dict = field(default_factory=dict)  # arguments of `de.plan`
    node_size: int | None = None
    options: dict = field(default_factory=dict)  # arguments of `de.shard`
    optimizer: str = "RowWiseAdagrad"
    settings: dict = field(default_factory=lambda: {"lr": 0.1})
    weighted: bool = False
    variable: bool = False
    prefetch: bool = False
    pipeline: bool = False
    in_backward: bool = False
    loss_scale: float | None = None
    clip: float | None = None
    frozen: tuple = ()
    micro_batches: int = 1
    sizes: tuple = ((4, 3, 5), (4, 0, 1), (0, 0, 0), (0, 2, 2))  # per step; ranks take them in turn
    seed: int = 0
    device: str = "cpu"
    host_batches: bool = False  # left for the collections to move


def build(scenario, device="meta"):
    def configs(kind, keys, **extra):
        return [
            kind(t.rows, t.width, t.name, feature_names=list(keys(t)), **{k: v(t) for k, v in extra.items()})
            for t in scenario.tables
            if keys(t)
        ]

    model = nn.ModuleDict()
    if pooled := configs(
        de.EmbeddingBagConfig, lambda t: t.bags, pooling=lambda t: "MEAN" if t.mean else "SUM"
    ):
        model["bags"] = de.EmbeddingBagCollection(pooled, scenario.weighted, device, seed=scenario.seed)
    if sequences := configs(de.EmbeddingConfig, lambda t: t.sequences):
        model["sequences"] = de.EmbeddingCollection(sequences, device, seed=scenario.seed)
    collections, singles = list(model.values()), [t for t in scenario.tables if t.calls]
    if singles:
        settings = {"device": device, "seed": scenario.seed, "weight_init_std": 0.25}
        model["singles"] = nn.ModuleDict(
            {t.name: de.Embedding(t.rows, t.width, t.padding, name=t.name, **settings) for t in singles}
        )
        collections += model["singles"].values()
    if any(sum(map(bool, (t.bags, t.sequences, t.calls))) > 1 for t in scenario.tables):
        de.share_tables(*collections)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.split(".")[-2] not in scenario.frozen)
    return model


def by_table(state):
    return {key.split(".")[-2]: value for key, value in state.items()}


class Draw:
    """One rank's micro-batch, as lists. A key's `inverse` names the bag of each sample."""

    def __init__(self, scenario, step, micro, rank):
        self.scenario = scenario
        self.random = rng = random.Random(f"{scenario.seed}/{step}/{micro}/{rank}")
        self.size = scenario.sizes[step][rank % len(scenario.sizes[step])]
        limits = {"unused": 1000}
        for table in scenario.tables:
            for key in table.bags + table.sequences + table.calls:
                limits[key] = min(table.rows, limits.get(key, table.rows))
        self.keys = rng.sample(list(limits), len(limits))
        self.bags, self.inverse, self.weights = {}, {}, {}
        for key in self.keys:
            count = rng.randint(self.size > 0, self.size + 1) if scenario.variable else self.size
            self.bags[key] = [
                [rng.randrange(limits[key]) for _ in range(rng.choice((0, 1, 2, 5)))] for _ in range(count)
            ]
            self.inverse[key] = [rng.randrange(count) if scenario.variable else i for i in range(self.size)]
            self.weights[key] = [[rng.randint(1, 16) / 8 for _ in bag] for bag in self.bags[key]]

    def batch(self, dtype=None):
        device = "cpu" if self.scenario.host_batches else self.scenario.device
        dtype = dtype or self.random.choice((torch.int32, torch.int64))
        bags = [bag for key in self.keys for bag in self.bags[key]]
        weights = [weight for key in self.keys for bag in self.weights[key] for weight in bag]
        lengths = torch.tensor([len(bag) for bag in bags], dtype=dtype, device=device)
        arguments = {"lengths": lengths}
        if self.random.random() < 0.3:
            arguments = {"offsets": torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=dtype)])}
        if self.scenario.variable:
            inverse = torch.tensor(
                [self.inverse[key] for key in sorted(self.keys)], dtype=dtype, device=device
            )
            arguments["stride_per_key_per_rank"] = [[len(self.bags[key])] for key in self.keys]
            arguments["inverse_indices"] = sorted(self.keys), inverse
        ids = torch.tensor([each for bag in bags for each in bag], dtype=dtype, device=device)
        weights = torch.tensor(weights, device=device, requires_grad=True) if self.scenario.weighted else None
        return de.KeyedJaggedTensor(self.keys, ids, weights, **arguments)

    def expected(self, oracle):
        """The outputs, and the per-id weights as one leaf."""
        flat = [weight for key in self.keys for bag in self.weights[key] for weight in bag]
        leaf = torch.tensor(flat, dtype=torch.float64, requires_grad=True)
        parts = iter(leaf.split([len(bag) for key in self.keys for bag in self.bags[key]]))
        weights = {key: [next(parts) for _ in self.bags[key]] for key in self.keys}
        outputs = []
        for table in self.scenario.tables:
            for key in table.bags:
                given = weights[key] if self.scenario.weighted else None
                outputs.append(
                    oracle.pooled(table.name, self.bags[key], given, table.mean)[self.inverse[key]]
                )
        for table in self.scenario.tables:
            for key in table.sequences:
                oracle.rows(
                    table.name, [each for bag in self.bags[key] for each in bag]
                )  # unused bags count too
                outputs.append(
                    oracle.rows(table.name, [each for i in self.inverse[key] for each in self.bags[key][i]])
                )
        for table in self.scenario.tables:
            for key in table.calls:
                rows = oracle.rows(table.name, ids := [each for bag in self.bags[key] for each in bag])
                is_padding = torch.tensor([each == table.padding for each in ids], dtype=torch.bool)
                rows = torch.where(is_padding[:, None], rows.detach(), rows)
                outputs.append(rows.view(*call_shape(len(ids)), table.width))
        return outputs, leaf


def call_shape(count):
    return (2, count // 2) if count % 2 == 0 else (count,)


def call_singles(model, scenario, batch):
    outputs = []
    for table in scenario.tables:
        for key in table.calls:
            module, ids = model["singles"][table.name], batch[key].values()
            ids = ids.view(call_shape(len(ids)))
            outputs.append(module(module.prefetch(ids) if scenario.prefetch else ids))
    return outputs


def loss_of(outputs, rank):
    """Linear, with exact coefficients of one sign: no gradient cancels to noise for Adam to amplify."""
    total = 0
    for position, output in enumerate(outputs):
        coefficients = (torch.arange(output.numel(), device=output.device) * 7 + position + rank) % 8 + 1
        total = total + (output * coefficients.view(output.shape) / 8).sum()
    return total


def train(group, scenario):
    """Runs on each rank. Returns its outputs, weight gradients and norms, and the final tables."""
    rank, world = (group.rank(), group.size()) if group else (0, 1)
    model = build(scenario)
    kind = table_optimizer(scenario.optimizer)
    plan = de.plan(model, de.Topology(world, scenario.node_size), optimizer=kind, **scenario.plan)
    model = de.shard(model, plan, group=group, device=scenario.device, **scenario.options)
    optimizer = kind(model, in_backward=scenario.in_backward, **scenario.settings)
    steps, micros = range(len(scenario.sizes)), range(scenario.micro_batches)
    batches = [Draw(scenario, step, micro, rank).batch() for step in steps for micro in micros]

    def prepare(batch):
        names = [name for name in model if name != "singles"]
        return {name: model[name].prefetch(batch) if scenario.prefetch else batch for name in names}

    def feed():
        upcoming = prepare(batches[0])
        for following in [*batches[1:], batches[0]]:
            inputs, upcoming = upcoming, prepare(following)
            yield inputs

    seen, scaler = (
        [],
        de.optim.GradScaler(init_scale=scenario.loss_scale or 1, enabled=bool(scenario.loss_scale)),
    )
    fed = map(prepare, de.pipeline(model, batches)) if scenario.pipeline else feed()
    for number, (inputs, batch) in enumerate(zip(fed, batches, strict=True)):
        outputs = []
        if "bags" in model:
            outputs += model["bags"](inputs["bags"]).to_dict().values()
        if "sequences" in model:
            outputs += [jagged.values() for jagged in model["sequences"](inputs["sequences"]).values()]
        outputs += call_singles(model, scenario, batch)
        scaler.scale(loss_of(outputs, rank)).backward()
        seen += [output.detach() for output in outputs]
        if scenario.weighted and "bags" in model:
            seen.append(batch.weights().grad / scaler.get_scale())
        if (number + 1) % scenario.micro_batches == 0:
            scaler.unscale_(optimizer)
            if scenario.clip:
                seen.append(de.optim.clip_grad_norm_(model, scenario.clip))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    # Only now: each copy to the host orders the streams, which would hide a race between them.
    return [each.cpu() for each in seen], by_table(de.full_state_dict(model))


def check(run, world, scenario, tolerance=1e-4):
    """`run` is the `ranks` fixture or `simulate`. Returns the ranks' results."""
    results = run(world, train, scenario)
    oracle = Oracle(by_table(build(scenario, "cpu").state_dict()))
    seen = [[] for _ in range(world)]
    for step in range(len(scenario.sizes)):
        for micro in range(scenario.micro_batches):
            for rank in range(world):
                outputs, weights = Draw(scenario, step, micro, rank).expected(oracle)
                (loss_of(outputs, rank) + 0 * weights.sum()).backward()
                seen[rank] += [output.detach() for output in outputs]
                if scenario.weighted and any(table.bags for table in scenario.tables):
                    seen[rank].append(weights.grad)
        for name in scenario.frozen:
            oracle.weights[name].grad = None
        factor = 1 / world
        if scenario.clip:
            norm = oracle.norm() / world
            factor *= min(1, scenario.clip / (float(norm) + 1e-6))
            seen = [[*each, norm] for each in seen]
        oracle.step(scenario.optimizer, factor, scenario.frozen, **scenario.settings)
    final = {name: weight.detach() for name, weight in oracle.weights.items()}
    for rank, result in enumerate(results):
        torch.testing.assert_close(
            result, (seen[rank], final), check_dtype=False, atol=tolerance, rtol=tolerance
        )
    return results
