"""The collections as modules, and what `shard` does with them."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import distembed as de
from distembed.planning.placement import KINDS
from tests.support.batches import bags, one_hot
from tests.support.oracle import Oracle
from tests.support.scenario import Draw, Scenario, Table, build, by_table, check, loss_of
from tests.support.simulated import simulate


def collection(rows=10, width=4, name="t", device=None, seed=0, **config):
    return de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(rows, width, name, **config)], device=device, seed=seed
    )


@pytest.mark.parametrize("variable", [False, True])
def test_unsharded_outputs_and_gradients(backend, variable):
    scenario = Scenario(weighted=True, variable=variable, frozen=("b",), device=str(backend))
    model, draw = build(scenario, backend), Draw(scenario, 0, 0, 0)
    batch, oracle = draw.batch(), Oracle(by_table(de.full_state_dict(model)))
    outputs = [
        *model["bags"](batch).to_dict().values(),
        *(j.values() for j in model["sequences"](batch).values()),
    ]
    expected, weights = draw.expected(oracle)
    loss_of(outputs, 0).backward()
    loss_of(expected, 0).backward()
    grads = by_table({name: parameter.grad for name, parameter in model.named_parameters()})
    wanted = {name: None if name == "b" else weight.grad for name, weight in oracle.weights.items()}
    found = outputs, grads, batch.weights().grad
    torch.testing.assert_close(found, (expected, wanted, weights.grad), check_dtype=False, check_device=False)


def test_sequences_carry_lengths_and_ids_and_can_be_changed_in_place():
    model = de.EmbeddingCollection(
        [de.EmbeddingConfig(9, 2, "a"), de.EmbeddingConfig(9, 3, "b")], need_indices=True
    )
    inverse = ["b", "a"], torch.tensor([[0, 0, 0], [1, 0, 1]])
    ids, lengths = torch.tensor([5, 6, 7, 8]), torch.tensor([1, 2, 1])
    out = model(
        de.KeyedJaggedTensor(["a", "b"], ids, None, lengths, None, None, [[2], [1]], inverse_indices=inverse)
    )
    assert (out["a"].lengths().tolist(), out["a"].weights().tolist()) == ([2, 1, 2], [6, 7, 5, 6, 7])
    assert (out["b"].lengths().tolist(), out["b"].weights().tolist()) == ([1, 1, 1], [8, 8, 8])
    (out["a"].values().mul_(2).sum() + out["b"].values().sum()).backward()
    assert model.embeddings["a"].weight.grad[5:8, 0].tolist() == [2, 4, 4]
    assert model.embeddings["b"].weight.grad[8].tolist() == [3, 3, 3]


def test_any_dimension():
    tables = tuple(Table(f"t{width}", 5, width, (f"k{width}",)) for width in (1, 10, 1025, 4097))
    plan = {
        "sharding": {"t1": "column_wise", "t10": "row_wise", "t1025": "table_wise", "t4097": "grid_shard"}
    }
    check(simulate, 4, Scenario(tables, plan, node_size=2, sizes=((2, 1), (1, 2))))


def test_bfloat16_of_any_dimension():
    widths = (1, 10, 1025, 4097)
    dense = de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(5, width, f"t{width}", "BF16") for width in widths]
    )
    model, batch = de.shard(dense, device="cpu"), one_hot(**{f"t{width}": [3] for width in widths})
    optimizer, before = (
        de.optim.SGD(model, lr=0.5),
        torch.cat([w[3] for w in dense.parameters()]).float()[None],
    )
    model(batch).values().sum().backward()
    optimizer.step()
    torch.testing.assert_close(model(batch).values(), before - 0.5, atol=2**-8, rtol=0)


def initial(group, kind):
    model = collection(50, 8, device="meta", seed=group.rank())  # rank 0's seed is adopted
    model = de.shard(
        model, de.plan(model, de.Topology(4, 2), sharding={"t": kind}), group=group, device="cpu"
    )
    held = sum(shard.storage.parts["weight"].numel() for shard in model.embedding_bags["t"].table.shards)
    return de.full_state_dict(model)["embedding_bags.t.weight"], held


@pytest.mark.parametrize("kind", KINDS)
def test_initial_values_do_not_depend_on_the_plan_and_each_is_held_once(kind):
    expected = collection(50, 8).embedding_bags["t"].weight
    tables, held = zip(*simulate(4, initial, kind), strict=True)
    assert all(torch.equal(table, expected) for table in tables)
    assert sum(held) == 400 * (4 if kind == "data_parallel" else 1)


def test_initial_values_are_uniform_and_follow_seed_and_name():
    def values(**options):
        return next(collection(400, 50, **options).parameters()).detach()

    assert len(values().unique()) > 19_900
    assert torch.histc(values(), 10, -0.05, 0.05).sub(2000).abs().max() < 200
    for other in (values(seed=1), values(name="u")):
        assert torch.corrcoef(torch.stack([values().flatten(), other.flatten()]))[0, 1].abs() < 0.03
    torch.manual_seed(5)
    first, second = values(seed=None), values(seed=None)
    torch.manual_seed(5)
    assert torch.equal(values(seed=None), first) and not torch.equal(first, second)


def adopted(group):
    model = nn.Sequential(
        collection(init_fn=lambda weight: weight.copy_(torch.arange(40).view(10, 4) + group.rank()))
    )
    plan = de.plan(model, de.Topology(3), sharding={"t": "row_wise"})
    assert de.shard(model, plan, group=group, device="cpu") is model
    return de.full_state_dict(model)["0.embedding_bags.t.weight"]


def test_rank_zeros_weights_are_adopted(ranks):
    torch.testing.assert_close(ranks(3, adopted), [torch.arange(40.0).view(10, 4)] * 3)


def disagree(group):
    def attempt(message, model, plan=None, **options):
        with pytest.raises((de.PlanError, ValueError), match=message):
            de.shard(model, plan, group=group, device="cpu", **options)

    mine = group.rank()
    attempt("table 't'.* rank 0 has 10 × 4.* rank 1 has 11 × 4", collection(10 + mine))
    attempt("collection ''", collection(name="tu"[mine]))
    plan = de.plan(collection(), de.Topology(2), sharding={"t": ["row_wise", "table_wise"][mine]})
    attempt("the plan for table 't'", collection(), plan)
    attempt("rank 1: the plan is for 3 ranks", collection(), de.plan(collection(), de.Topology(2 + mine)))
    attempt("comm_dtype", collection(), comm_dtype=[None, torch.float16][mine])
    attempt("rank 1: out_of_range is 'clamp'", collection(), out_of_range=["skip", "clamp"][mine])
    return de.shard(collection(), group=group, device="cpu")(one_hot(t=[1])).values().shape


def test_ranks_that_disagree_raise_in_shard(ranks):
    assert ranks(2, disagree) == [(1, 4)] * 2


def test_mistakes_in_building_a_model():
    with pytest.raises(ValueError, match="init_fn cannot run on the meta device"):
        collection(device="meta", init_fn=nn.init.orthogonal_)
    with pytest.raises(ValueError, match="2 tables are named 't'"):
        de.EmbeddingBagCollection([de.EmbeddingBagConfig(3, 4, "t")] * 2)
    with pytest.raises(RuntimeError, match="meta device; call"):
        collection(device="meta")(one_hot(t=[1]))
    with pytest.raises(de.PlanError, match="share_tables"):
        de.shard(nn.Sequential(collection(), collection()))
    with pytest.raises(ValueError, match="cannot be shared"):
        de.share_tables(collection(), collection(11))
    with pytest.raises(de.PlanError, match=r"\(11, 4\) in the model but \(10, 4\) in the plan"):
        de.shard(collection(11), de.plan(collection()))
    model = de.shard(collection(), device="cpu")
    with pytest.raises(de.PlanError, match="already sharded"):
        de.shard(model)
    with pytest.raises(RuntimeError, match="cannot move"):
        model.to("meta")
    with pytest.raises(de.InputError, match="another collection"):
        model(collection().prefetch(one_hot(t=[1])))


class Doubled(de.EmbeddingBagCollection):
    def forward(self, features):
        return 2 * super().forward(features).values()


def test_subclasses_copies_and_awkward_names_survive_sharding():
    dense, batch = (
        Doubled([de.EmbeddingBagConfig(5, 2, name) for name in ("type", "items")]),
        bags(type=[[1]], items=[[2]]),
    )
    model = de.shard(dense, device="cpu")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(dense))
    optimizer = de.optim.SGD(model, lr=1)
    model(batch).sum().backward()
    optimizer.step()
    torch.testing.assert_close([model(batch) + 4, *(twin(batch) for twin in twins)], [dense(batch)] * 3)


def test_the_profiler_sees_each_phase():
    scenario = Scenario(plan={"sharding": {"a": de.Grid([5], [], [[0], [0]])}}, sizes=((2,),))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check(lambda world, function, each: [function(None, each)], 1, scenario)
    names = {event.name for event in profile.events()}
    phases = (
        "route",
        "send_sizes",
        "send_ids",
        "lookup",
        "return",
        "merge",
        "spread",
        "send_gradients",
        "update",
    )
    assert names >= {f"distembed.{phase}" for phase in phases}


def pooled_exchange(group):
    widths, batches, rank = [2, 0, 3], [1, 3, 0], group.rank()
    whole = torch.arange(20.0).view(4, 5)
    local = whole.split(widths, 1)[rank].clone().requires_grad_()
    out = de.ops.all_to_all_pooled(local, widths, batches, group)
    assert torch.equal(out, whole.split(batches)[rank])
    (out.square().sum() / 2).backward()
    assert torch.equal(local.grad, local)
    with pytest.raises(de.InputError, match=r"rank 2: torch.float32 \(3, 3\)"):
        de.ops.all_to_all_pooled(local[: 3 if rank == 2 else 4], widths, batches, group)


def test_the_pooled_exchange_by_itself(ranks):
    ranks(3, pooled_exchange)


LEAVER = """
import os, sys, torch, distembed as de
rank, store = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", "file://" + store, rank=rank, world_size=2)
model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 4, "t")], device="meta")
model = de.shard(model, de.plan(model, sharding={"t": "row_wise"}), device="cpu")
optimizer = de.optim.SGD(model)
out = model(de.KeyedJaggedTensor(["t"], torch.tensor([1, 9]), lengths=torch.tensor([2])))
assert not {"fbgemm_gpu", "torchrec", "triton", "pyarrow", "omegaconf", "torch._dynamo"} & set(sys.modules)
if rank:
    os._exit(0)
try:
    out.values().sum().backward()
    optimizer.step()
except RuntimeError:
    os._exit(7)
"""


def test_when_a_rank_exits_mid_step_the_other_raises(tmp_path):
    commands = [[sys.executable, "-c", LEAVER, str(rank), str(tmp_path / "store")] for rank in range(2)]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(240) for process in processes] == [7, 0]
    finally:
        for process in processes:
            process.kill()
