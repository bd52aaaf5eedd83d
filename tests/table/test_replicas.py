"""2D parallelism: groups of ranks that each hold a sharded copy give the results of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from benchmarks.replicas import Workload, bytes_between_nodes
from distembed.planning.placement import KINDS
from tests.support import dynamic_scenario
from tests.support.batches import bags, one_hot
from tests.support.dynamic_scenario import DynamicTable
from tests.support.oracle import OPTIMIZERS
from tests.support.pool import RankPool
from tests.support.scenario import Scenario, Table, check
from tests.support.simulated import simulate

CUT = de.Grid([128], [3], [[0, 1], [1, 1]])
MIXED = {"a": de.Grid([9], [3], [[0, 1], [1, 1]]), "b": "data_parallel", "c": "row_wise", "d": "table_wise"}


@pytest.fixture(scope="module")
def four_ranks():
    pool = RankPool(size=4)
    yield lambda *call: pool.run(4, *call)
    pool.close()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_every_placement_on_real_ranks(four_ranks):
    tables = tuple(Table(kind, 11, 8, (f"k{n}",), ("s",), mean=n % 2 == 0) for n, kind in enumerate(KINDS))
    plan = {
        "replicas": 2,
        "sharding": {kind: kind for kind in KINDS},
        "strategy": {"row_wise": "node_reduce"},
    }
    scenario = Scenario(tables, plan, 2, weighted=True, pipeline=True, micro_batches=2, clip=0.5)
    check(lambda _, *call: four_ranks(*call), 4, scenario)


@pytest.mark.slow
def test_dynamic_tables_on_real_ranks(four_ranks):
    tables = [DynamicTable(kind, 900, 8, (f"k{n}",), capacity=300) for n, kind in enumerate(KINDS)]
    plan = {"replicas": 2, "sharding": {kind: kind for kind in KINDS}}
    scenario = Scenario((*tables, Table("f", 9, 4, ("f",))), plan, clip=0.5, sizes=((30, 20, 25),) * 3)
    oracle = dynamic_scenario.check(lambda _, *call: four_ranks(*call), [(4, scenario)])
    assert all(table.counters["evicted"] for table in oracle.dynamic.values())


@pytest.mark.parametrize(
    "optimizer",
    [name if name == "LAMB" else pytest.param(name, marks=pytest.mark.slow) for name in OPTIMIZERS],
)
def test_every_optimizer_and_tier_with_loss_scaling(optimizer, tmp_path):
    storage = {"a": de.Host(23), "c": de.SSD(tmp_path, 20)}
    plan = {"replicas": 2, "sharding": MIXED, "storage": storage}
    check(simulate, 4, Scenario(plan=plan, optimizer=optimizer, loss_scale=1024, prefetch=True))


@pytest.mark.parametrize(("world", "node_size", "replicas"), [(12, 4, 2), (12, 8, 3), (8, 2, 2), (3, 2, 3)])
@pytest.mark.slow
def test_groups_need_not_match_the_nodes(world, node_size, replicas):
    plan = {"sharding": dict.fromkeys("abcd", "row_wise"), "strategy": dict.fromkeys("ac", "node_reduce")}
    check(simulate, world, Scenario(plan=plan | {"replicas": replicas}, node_size=node_size, sizes=((2, 3),)))


def build(group, sharding="row_wise", replicas=2, storage=None, optimizer=de.optim.Adam, seed=0, **config):
    tables = [de.EmbeddingBagConfig(256, 6, "t", **config)]
    model = de.EmbeddingBagCollection(tables, device="meta", seed=seed)
    placed = {"sharding": {"t": sharding}, "storage": {"t": storage}}
    plan = de.plan(model, de.Topology(group.size()), replicas=replicas, **placed)
    model = de.shard(model, plan, group=group, device="cpu")
    return model, optimizer(model, lr=0.1)


def backward(model, seed, size=5):
    generator = torch.Generator().manual_seed(seed)
    output = model(bags(t=torch.randint(200, (size, 2), generator=generator).tolist())).values()
    (output * torch.rand(output.shape, generator=generator)).sum().backward()


def train(group, model, optimizer, steps):
    for step in steps:
        backward(model, step * group.size() + group.rank())
        optimizer.step()
    return de.full_state_dict(model)


def own_rows(group, options):
    model, optimizer = build(group, CUT, 3, data_type=de.DataType.BF16, **options)
    train(group, model, optimizer, range(4))
    states = model.state_dict(), *optimizer.state_dict()["state"].values()
    entries = [each.clone() for state in states for each in state.values() if hasattr(each, "share")]
    return [[shard.storage.values for shard in each.share.shards] for each in entries]


@pytest.mark.parametrize(
    "options", [{}, {"storage": de.Host(60), "optimizer": de.optim.LAMB}, {"dynamic": de.Dynamic(ttl=2)}]
)
def test_the_copies_stay_equal_bit_for_bit(options):
    held = simulate(6, own_rows, options)
    assert len(held[0]) >= 3 and all(held[0])  # the weights and two moments
    same(held[2:4], held[:2])
    same(held[4:], held[:2])


def peers_by_phase(group):
    model, optimizer = build(group)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        backward(model, group.rank())
        before_step = spy.call_count
        optimizer.step()
    peers = [{rank for rank, size in enumerate(call.args[3]) if size} for call in spy.call_args_list]
    return peers[0], set().union(*peers[1:before_step]), set().union(*peers[before_step:])


def test_only_headers_and_summed_gradients_leave_a_group(four_ranks):
    for rank, (headers, lookups, step) in enumerate(four_ranks(peers_by_phase)):
        assert headers == {0, 1, 2, 3}
        assert lookups == ({0, 1} if rank < 2 else {2, 3})
        assert step == {rank % 2, rank % 2 + 2}


def clip_between_micro_batches(group, replicas):
    model, optimizer = build(group, CUT, replicas, optimizer=de.optim.SGD)
    norms = []
    for micro in range(3):
        backward(model, 10 * micro + group.rank())
        norms += [de.optim.clip_grad_norm_(model, 1.0), nn.utils.clip_grad_norm_(model.parameters(), 0.9)]
    optimizer.step()
    return norms, de.full_state_dict(model)


def test_a_sum_that_clipping_has_taken_enters_the_step_once():
    torch.testing.assert_close(*(simulate(4, clip_between_micro_batches, replicas) for replicas in (2, 1)))


def survive(group):
    """Only the last rank, in the second group, has anything wrong."""
    (model, optimizer), clean = build(group, storage=de.Host(40)), build(group)
    last, before = group.rank() == group.size() - 1, de.full_state_dict(model)
    negative = de.KeyedJaggedTensor(["t"], torch.tensor([1]), lengths=torch.tensor([2, -1]))
    for batch, message in (
        (one_hot(t=[3, 256]), "rank 3: .*id 256 is out of range"),
        (negative, "rank 3: .*has length 2"),
        (one_hot(other=[1]), "rank 3: .*is missing"),
    ):
        with pytest.raises(de.InputError, match=message):
            model(batch if last else one_hot(t=[1]))
    with pytest.raises(de.InputError, match=r"rank 2: .*cache"):  # that group's cache cannot hold its lookups
        model(one_hot(t=range(100) if last else [1]))

    # Each group's rows fit in a cache, but the step needs those of both.
    model(one_hot(t=range(15 * group.rank(), 15 * group.rank() + 15))).values().sum().backward()
    with pytest.raises(de.InputError, match="cache"):
        optimizer.step()
    optimizer.zero_grad()

    scaler = de.optim.GradScaler(init_scale=4)
    scaler.scale(model(one_hot(t=[1])).values().sum() * (torch.inf if last else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    assert scaler.get_scale() == 2

    same(de.full_state_dict(model), before)
    same(train(group, model, optimizer, range(2)), train(group, *clean, range(2)))


def test_a_fault_in_one_group_raises_on_every_rank_and_changes_no_row(four_ranks):
    four_ranks(survive)


def call_models_with_other_groups(group):
    """Each new model needs larger headers than the earlier ones, which go on working."""
    plans = ("table_wise", 2), (CUT, 2), ("row_wise", 1), (de.Grid([1, 2, 3], [], [[0]] * 4), 4)
    models, batch = [], one_hot(t=[3, 200])
    for sharding, replicas in plans:
        early = [model.prefetch(batch) for model in models[:1]]
        models.append(build(group, sharding, replicas)[0].requires_grad_(False))
        outputs = [model(each).values() for model, each in zip(models, early + [batch] * 4, strict=False)]
        same(outputs, outputs[:1] * len(models))
        for other in models[:-1]:
            with pytest.raises(de.InputError, match="disagree on the collection"):
                (other if group.rank() == 3 else models[-1])(batch)


def test_ranks_that_call_models_with_different_plans_raise():
    simulate(4, call_models_with_other_groups)


def skip_bad_ids(group, replicas):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 2, "t")], seed=0)
    plan = de.plan(model, de.Topology(4), replicas=replicas, sharding={"t": "row_wise"})
    model = de.shard(model, plan, group=group, out_of_range="skip")
    optimizer = de.optim.SGD(model, lr=1.0)
    model(bags(t=[[group.rank(), 10], [-1, 9]])).values().sum().backward()
    optimizer.step()
    return de.full_state_dict(model), model.stats()["skipped_ids"]


def test_skipped_ids_reach_no_copy():
    same(simulate(4, skip_bad_ids, 2), simulate(4, skip_bad_ids, 1))


def by_id(group, replicas, dynamic):
    model, optimizer = build(group, CUT, replicas, dynamic=dynamic)
    rank, ids = group.rank(), list(range(0, 200, 7))
    de.write_rows(model, "t", [7 * rank, 140], torch.full((2, 6), rank + 1.0))
    written = model(one_hot(t=[0, 7, 14, 21, 140])).values().detach()
    assert written[:, 0].tolist() == [1, 2, 3, 4, 1]  # in both groups
    whole = train(group, model, optimizer, range(2))
    other, _ = build(group, "column_wise", replicas, seed=1, dynamic=dynamic)
    de.load_full_state_dict(other, whole)
    twin, batch = copy.deepcopy(model).eval(), one_hot(t=ids)
    with torch.no_grad():
        outputs = [each(batch).values() for each in (other.eval(), twin)]
    listed = [torch.cat(each) for each in zip(*de.iter_rows(model, "t"), strict=True)]
    return (
        whole,
        outputs,
        de.read_rows(model, "t", ids[rank:]),
        [each[listed[0].argsort()] for each in listed],
        de.top_k(model, "t", torch.ones(rank, 6), 3),
        de.quantize(model)(batch).values(),
    )


@pytest.mark.parametrize("dynamic", [None, de.Dynamic()])
def test_rows_by_id_whole_tables_and_quantising(dynamic):
    torch.testing.assert_close(*(simulate(4, by_id, replicas, dynamic) for replicas in (2, 1)))


def save_twice(group, replicas, options, folder):
    model, optimizer = build(group, CUT, replicas, **options)
    train(group, model, optimizer, range(6))
    de.save(folder / "full", model, optimizer)
    train(group, model, optimizer, [6])
    de.save(folder / "later", model, optimizer, since=folder / "full")
    return train(group, model, optimizer, [7])


def resume(group, sharding, replicas, options, path):
    model, optimizer = build(group, sharding, replicas, seed=1, **options)
    de.load(path, model, optimizer)
    return train(group, model, optimizer, [7])


@pytest.mark.parametrize("options", [{}, {"storage": de.Host(60)}, {"dynamic": de.Dynamic(admit_after=2)}])
def test_checkpoints_hold_one_copy_and_load_under_other_plans(options, tmp_path):
    finals = [simulate(4, save_twice, replicas, options, tmp_path / str(replicas)) for replicas in (1, 2)]
    torch.testing.assert_close(*finals)
    for name in ("full", "later"):
        once, with_copies = (
            sum(len(data) - int.from_bytes(data[:8], "little") - 8 for data in contents)  # less the headers
            for contents in (
                [f.read_bytes() for f in (tmp_path / n / name).rglob("*.safetensors")] for n in "12"
            )
        )
        assert with_copies == once > 0
    for saved, sharding, replicas in ("2", "row_wise", 1), ("2", "table_wise", 4), ("1", "column_wise", 2):
        resumed = simulate(4, resume, sharding, replicas, options, tmp_path / saved / "later")
        torch.testing.assert_close(resumed, finals[0])


def through_state_dicts(group, folder):
    import torch.distributed.checkpoint as dcp

    first = build(group, CUT)
    train(group, *first, range(2))
    dcp.save({"model": first[0], "tables": first[1]}, checkpoint_id=folder, process_group=group)
    alike, other = build(group, CUT, seed=1), build(group, "row_wise", 1, seed=2)
    for each, source in zip(alike, first, strict=True):
        each.load_state_dict(source.state_dict())
    dcp.load({"model": other[0], "tables": other[1]}, checkpoint_id=folder, process_group=group)
    expected = train(group, *first, [2])
    same(train(group, *alike, [2]), expected)
    torch.testing.assert_close(train(group, *other, [2]), expected)


@pytest.mark.slow
def test_state_dicts_and_torchs_distributed_checkpoint(four_ranks, tmp_path):
    four_ranks(through_state_dicts, tmp_path)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 4, "t")], seed=0)
        self.head = nn.Linear(4, 1)

    def forward(self, batch):
        return self.head(self.tables(batch).values()).square().mean()


def follow_the_advice(group):
    batch, pairs = one_hot(t=[group.rank(), 9]), [dist.new_group(each) for each in ([0, 1], [2, 3])]
    model = de.shard(Model(), group=pairs[group.rank() // 2], device="cpu")
    de.optim.SGD(model, lr=1.0)
    with pytest.raises(de.PlanError, match=r"drift apart.*distembed.plan\(model, replicas=2\)"):
        DistributedDataParallel(model)(batch).backward()

    model = Model()
    model = de.shard(model, de.plan(model, replicas=2), device="cpu")
    optimizer = de.optim.Combined(
        de.optim.SGD(model, lr=1.0), torch.optim.SGD(model.head.parameters(), lr=1.0)
    )
    model = DistributedDataParallel(model)
    model(batch).backward()
    optimizer.step()
    return de.full_state_dict(model)


def test_the_advice_for_tables_under_a_wider_ddp_works(four_ranks):
    alone = Model()
    alone(one_hot(t=[0, 1, 2, 3, 9, 9, 9, 9])).backward()
    torch.optim.SGD(alone.parameters(), lr=1.0).step()
    for state in four_ranks(follow_the_advice):
        torch.testing.assert_close(state, dict(alone.state_dict()))


@pytest.mark.parametrize(("kind", "ids", "power"), [("table_wise", 1, 1.05), ("row_wise", 4, 0.0)])
def test_the_planner_predicts_the_bytes_between_nodes(four_ranks, kind, ids, power):
    workload = Workload(kind, ids, power, batch=512, rows=20_000, width=16)
    one, two = (torch.tensor(four_ranks(bytes_between_nodes, workload, n)).sum(0) for n in (1, 2))
    for measured, predicted in (one.tolist(), two.tolist(), (two / one).tolist()):
        assert predicted == pytest.approx(measured, rel=0.1)


def torch_table(group, replicas, folder):
    model = nn.Sequential(de.Embedding(12, 4, name="t", seed=0))
    plan = de.plan(model, de.Topology(4), replicas=replicas, sharding={"t": "row_wise"})
    model = de.shard(model, plan, group=group)
    optimizer = de.optim.Adagrad(model, lr=0.1)
    model(torch.tensor([[group.rank(), 11], [7, 7]])).square().sum().backward()
    optimizer.step()
    de.save(folder / str(replicas), model, optimizer)
    return de.full_state_dict(model), list(de.iter_rows(folder / str(replicas), "t"))


def test_a_table_that_is_called_like_torchs(tmp_path):
    torch.testing.assert_close(*(simulate(4, torch_table, replicas, tmp_path) for replicas in (2, 1)))
