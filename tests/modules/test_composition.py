"""Sharded tables inside DDP, FSDP2 and `torch.compile`."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import distembed as de
from distembed.lookup.inputs import Inputs
from tests.support.batches import bags
from tests.support.scenario import Draw, Scenario, build


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, name) for name in "ab"])
        self.top = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, batch):
        return self.top(self.tables(batch).values()).square().mean()


def batch_of(rank, step):
    return bags(a=[[rank, step], [8]], b=[[step + 3] * (rank + 1), []])


def wrapped(group, how):
    plain, model, world = Model(), Model(), group.size()
    plan = de.plan(model, de.Topology(world), sharding={"a": "row_wise", "b": "table_wise"})
    runner = model = de.shard(model, plan, group=group, device="cpu")
    if how == "fsdp":
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    else:
        if how == "compiled":
            model.compile(backend="aot_eager")
        if how == "checkpointed":
            model.forward = lambda batch: checkpoint(Model.forward, model, batch, use_reentrant=False)
        options = {how: True} if how in ("find_unused_parameters", "static_graph") else {}
        runner = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
    optimizers = torch.optim.Adagrad(model.parameters(), 0.1), de.optim.Adagrad(runner, 0.1)
    plain_optimizer = torch.optim.Adagrad(plain.parameters(), 0.1)
    for step in range(3):
        runner(batch_of(group.rank(), step)).backward()
        (sum(plain(batch_of(rank, step)) for rank in range(world)) / world).backward()
        norm = de.optim.clip_grad_norm_(runner, 0.1)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        for optimizer in (*optimizers, plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(de.full_state_dict(runner), dict(plain.state_dict()))


@pytest.mark.parametrize(
    "how", ["ddp", "find_unused_parameters", "static_graph", "fsdp", "compiled", "checkpointed"]
)
def test_the_dense_part_wrapped(ranks, how):
    ranks(2, wrapped, how)


class Block(Model):
    """Pooled and sequence lookups between dense layers."""

    def __init__(self):
        super().__init__()
        self.rows = de.EmbeddingCollection([de.EmbeddingConfig(9, 8, "c", feature_names=["b", "a"])])

    def forward(self, batch):
        rows = self.rows(batch)
        return self.top(self.tables(batch).values() + rows["a"].values() + rows["b"].values().sum(0)).sum()


def compiled_and_checkpointed(group, compiler):
    def backend(graph, inputs):
        parts = [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
        linears.extend(node for each in parts for node in each.graph.nodes if "linear" in str(node.target))
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch._dynamo.reset()
    plain, model, linears = Block(), de.shard(Block(), group=group, device="cpu"), []
    runner = torch.compile(lambda batch: checkpoint(model, batch, use_reentrant=False), backend=backend)
    optimizers = de.optim.SGD(model, 0.1), torch.optim.SGD(plain.parameters(), 0.1)
    plain.top.requires_grad_(False)
    for step in range(2):
        batches = [bags(a=[[rank], [8]], b=[[step + 3] * (rank + 1), []]) for rank in range(2)]
        runner(batches[group.rank()]).backward()
        (sum(map(plain, batches)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(de.full_state_dict(model), dict(plain.state_dict()))
    return len(linears)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_the_dense_layers_of_a_checkpointed_block_are_compiled(ranks, compiler):
    assert ranks(2, compiled_and_checkpointed, compiler) == [2, 2]


def train_compiled(scenario, sharded, backend):
    """Trains a compiled model beside an eager one, and returns the number of graphs compiled."""

    def loss(model, batch):
        outputs = [model["bags"](batch).values()]
        if "sequences" in model:
            outputs += [jagged.values() for jagged in model["sequences"](batch).values()]
        return sum((output - 1).square().sum() for output in outputs)

    torch._dynamo.reset()
    counter, results = CompileCounterWithBackend(backend), []
    for function in (loss, torch.compile(loss, backend=counter, fullgraph=True)):
        model = build(scenario, "cpu")
        if sharded:
            model = copy.deepcopy(de.shard(model, de.plan(model, **scenario.plan), device="cpu"))
        optimizer = de.optim.SGD(model, 0.01) if sharded else torch.optim.SGD(model.parameters(), 0.01)
        seen = []
        for step in range(6):
            draw = Draw(scenario, 0, step, 0)
            draw.keys.sort()
            draw.random.seed(0)  # the same dtype and form at every step
            batch = draw.batch()
            seen.append(function(model, batch))
            seen[-1].backward()
            seen.append(batch.weights().grad)
            optimizer.step()
            optimizer.zero_grad()
        results.append((seen, de.full_state_dict(model)))
    torch.testing.assert_close(*results)
    return counter.frame_count


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("variable", [False, True])
def test_one_graph_serves_every_id_count(sharded, variable):
    plan = {"sharding": {"a": de.Grid([5], [3], [[0, 0], [0, 0]])}} if variable else {}
    graphs = train_compiled(Scenario(plan=plan, weighted=True, variable=variable), sharded, "aot_eager")
    assert graphs <= (
        6 if variable else 2
    )  # static, then dynamic; each key's batch size turns dynamic by itself


def test_inductor_keeps_the_gradient_of_sharded_tables():
    assert train_compiled(Scenario(Scenario.tables[:2], weighted=True), True, "inductor") <= 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_table_used_twice_in_one_graph_gets_both_gradients(backend):
    def loss(tables, batch):
        return (tables(batch).values() * tables(batch).values()).sum()

    results = []
    for function in (loss, torch.compile(loss, backend=backend, fullgraph=True)):
        tables = de.shard(Model().tables, device="cpu")
        optimizer = de.optim.SGD(tables, 0.1)
        function(tables, batch_of(1, 2)).backward()
        torch.compile(optimizer.step, backend="eager")()
        results.append(de.full_state_dict(tables))
    torch.testing.assert_close(*results)


def test_a_bad_batch_raises_in_a_compiled_model():
    model = torch.compile(de.shard(Model(), device="cpu"), backend="aot_eager", fullgraph=True)
    with pytest.raises(de.InputError, match="id 9 "):
        model(batch_of(9, 0))


@pytest.mark.parametrize("name", ["bags", "sequences"])
def test_opcheck(name):
    scenario = Scenario(weighted=True, variable=True)
    module = build(scenario, "cpu")[name]
    x = Inputs.of(Draw(scenario, 0, 0, 0).batch(), module.weighted)
    keys = "\x1f".join(x.keys), "\x1f".join(x.inverse_keys), module._lookup_name
    arguments = (
        list(module.parameters()),
        x.weights,
        x.values,
        x.lengths,
        x.offsets,
        x.inverse,
        x.strides,
        *keys,
    )
    torch.library.opcheck(torch.ops.distembed.collection, arguments)
    with torch.no_grad():
        grad = torch.ops.distembed.collection(*arguments)[0]
        wanted = [module.weighted, *(True for _ in arguments[0])]
        checks = "test_schema", "test_faketensor"  # it is itself a gradient, and has none
        torch.library.opcheck(
            torch.ops.distembed.collection_backward,
            (torch.empty(0), grad, wanted, *arguments),
            test_utils=checks,
        )
