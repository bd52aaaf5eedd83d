"""Dynamic tables hold a dictionary's ids and values, under any plan and at any world size."""

import random
from dataclasses import replace

import pytest
import torch

import distembed as de
from distembed.planning.placement import KINDS, STRATEGIES
from tests.support.batches import bags, one_hot
from tests.support.dynamic_oracle import bucket_of
from tests.support.dynamic_scenario import EDGE_IDS, DynamicTable, check
from tests.support.oracle import OPTIMIZERS
from tests.support.scenario import Scenario, Table
from tests.support.simulated import simulate


def draw_plan(rng, world, tables, folder):
    replicas = rng.choice([1, *(count for count in range(1, world + 1) if world % count == 0)])
    plan = {"sharding": {}, "strategy": {}, "storage": {}, "replicas": replicas}
    for table in tables:
        rows = getattr(table, "capacity", table.rows)
        row_cuts, column_cuts = (
            sorted(rng.sample(range(1, size), min(size - 1, rng.randrange(3))))
            for size in (rows, table.width)
        )
        owners = [
            [rng.randrange(world // replicas) for _ in range(len(column_cuts) + 1)]
            for _ in range(len(row_cuts) + 1)
        ]
        plan["sharding"][table.name] = rng.choice([*KINDS, *[de.Grid(row_cuts, column_cuts, owners)] * 3])
        if rng.random() < 0.7:
            plan["strategy"][table.name] = rng.choice(STRATEGIES)
        if rng.random() < 0.25:
            plan["storage"][table.name] = rng.choice([de.Host(rows), de.SSD(folder, rows)])
    return plan


def draw_legs(seed, folder):
    rng = random.Random(seed)

    def dynamic(name, **keys):
        capacity = rng.choice([1, 6, 20, 130, 300])
        rule = de.Dynamic(
            admit_after=rng.choice([1, 1, 2, 3]),
            evict=rng.choice(["lru", "lfu"]),
            ttl=rng.choice([None, None, 1, 3]),
        )
        ids = rng.choice([capacity // 2, capacity, 4 * capacity]) + 4
        return DynamicTable(
            name, ids, rng.choice([1, 4, 9]), mean=rng.random() < 0.3, capacity=capacity, rule=rule, **keys
        )

    tables = (
        dynamic("a", bags=("a0", "a1")),
        Table("f", 9, 4, ("f0",)),
        dynamic("b", bags=("b0",), sequences=("b0", "b1")),
    )
    common = Scenario(
        tables,
        optimizer=rng.choice(OPTIMIZERS),
        weighted=rng.random() < 0.4,
        variable=rng.random() < 0.3,
        clip=rng.choice([None, 0.5]),
        seed=seed,
    )
    legs = []
    for leg, world in enumerate((rng.choice([1, 2, 3, 5, 16]), rng.choice([1, 2, 4]))):
        most = max(2, rng.choice([12, 60]) // world)
        scenario = replace(
            common,
            plan=draw_plan(rng, world, tables, folder / f"rows-{leg}"),
            node_size=rng.choice([None, 2]) if world > 2 else None,
            options={"index_dtype": rng.choice([torch.int32, torch.int64])},
            pipeline=rng.random() < 0.4,
            micro_batches=rng.choice([1, 1, 2]),
            sizes=tuple((rng.randint(0, most), most, rng.randint(0, 1)) for _ in range(3)),
        )
        legs.append((world, scenario))
    return legs


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 200))]
)
def test_drawn_streams_rules_capacities_and_plans(tmp_path, seed):
    check(simulate, draw_legs(seed, tmp_path), tmp_path)


def test_each_placement_on_real_ranks(ranks):
    tables = [DynamicTable(kind, 900, 8, (f"k{n}",), capacity=300) for n, kind in enumerate(KINDS)]
    scenario = Scenario(
        tuple(tables), {"sharding": {kind: kind for kind in KINDS}}, sizes=((30, 20, 25),) * 4
    )
    oracle = check(ranks, [(3, scenario)])
    assert all(table.counters["evicted"] for table in oracle.dynamic.values())


def test_more_new_ids_than_there_is_room_for():
    scenario = Scenario(
        (DynamicTable("a", 5000, 4, ("a",), capacity=130),),
        {"sharding": {"a": "row_wise"}},
        sizes=((80,),) * 2,
    )
    assert check(simulate, [(2, scenario)]).dynamic["a"].counters["dropped"] > 100


def build(capacity=4, group=None, kind="row_wise", optimizer=de.optim.Adagrad, options=(), **rule):
    config = de.EmbeddingBagConfig(capacity, 2, "t", dynamic=de.Dynamic(**rule), **dict(options))
    model = de.EmbeddingBagCollection([config], seed=0)
    plan = de.plan(model, de.Topology(group.size() if group else 1), sharding={"t": kind})
    model = de.shard(model, plan, group=group)
    return model, optimizer(model, lr=0.1)


def step(model, optimizer, ids):
    model(one_hot(t=ids)).values().sum().backward()
    optimizer.step()


def held(model):
    state = de.full_state_dict(model)
    return dict(
        zip(state["embedding_bags.t.ids"].tolist(), state["embedding_bags.t.weight"].tolist(), strict=True)
    )


def test_a_new_id_inherits_no_row_state_or_count():
    (crowded, optimizer), (fresh, fresh_optimizer) = build(1, evict="lfu"), build(1)
    for ids in [5], [5], [5], [-9], [5]:
        step(crowded, optimizer, ids)
    step(fresh, fresh_optimizer, [5])
    assert held(crowded) == held(fresh)

    model, optimizer = build(2, evict="lfu")
    for ids in [1, 2], [1, 2], [1, 2], [2], [3], [4]:  # 3 takes the row of 1, but not its three updates
        step(model, optimizer, ids)
    assert list(held(model)) == [2, 4]


def test_unknown_ids_share_no_row_and_lookups_change_nothing():
    model, optimizer = build()
    step(model, optimizer, [1])
    before, unknown = held(model), one_hot(t=EDGE_IDS)
    initial = model(unknown).values()
    assert len(initial.unique(dim=0)) == 4 and not model.eval()(unknown).values().any()
    model.train()(unknown).values().sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert held(model) == before
    step(model, optimizer, EDGE_IDS)
    torch.testing.assert_close(model.eval()(unknown).values(), initial.detach() - 0.1)


@pytest.mark.parametrize("capacity", [64, 1024])
def test_small_ids_fill_a_table_alike_at_any_world_size(capacity):
    def run(group):
        model, optimizer = build(capacity, group, optimizer=de.optim.SGD)
        step(model, optimizer, range(min(capacity, 700)))
        return held(model), model.stats()["rows_held"]

    (alone, count), *two = simulate(1, run) + simulate(2, run)
    assert count == len(alone) == min(capacity, 700) and all(table == alone for table, _ in two)
    assert capacity == 64 or min(count for _, count in two) > 300


@pytest.mark.parametrize("data_type", ["FP16", "BF16"])
def test_half_precision_gives_the_same_bits_under_any_plan(data_type):
    def run(group, kind):
        model, optimizer = build(300, group, kind, options={"data_type": data_type})
        for first in range(0, 600, 100):
            step(model, optimizer, range(first, first + 200))
        return held(model)

    (expected,) = simulate(1, run, "table_wise")
    assert all(simulate(2, run, kind)[1] == expected for kind in ("row_wise", "column_wise", "data_parallel"))


@pytest.mark.parametrize(("world", "kind"), [(1, "row_wise"), (2, "row_wise"), (2, "data_parallel")])
def test_a_table_that_never_evicts_raises_with_nothing_changed(world, kind):
    def run(group):
        model, optimizer = build(4, group, kind, evict=None)
        step(model, optimizer, [1, 2, 3])
        before = held(model)
        with pytest.raises(de.InputError, match=r"1 new id\(s\) find no room.*zero_grad"):
            step(model, optimizer, [1, 4, 5] if group.rank() == 0 else [])
        assert held(model) == before
        optimizer.zero_grad()
        step(model, optimizer, [5])
        assert list(held(model)) == [1, 2, 3, 5]

    simulate(world, run)


def test_a_cache_that_is_too_small_leaves_the_index_unchanged():
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(50, 2, "t", dynamic=de.Dynamic())])
    model = de.shard(model, de.plan(model, de.Topology(1), storage={"t": de.Host(3)}))
    with pytest.raises(de.InputError, match="cache_rows"):
        step(model, de.optim.SGD(model, lr=1), range(4))
    assert held(model) == {}


def test_no_id_enters_early_and_a_frequent_one_enters_on_time_amid_rare_ones():
    model, optimizer = build(2000, admit_after=3)
    for number in range(20):
        step(model, optimizer, [*range(-20, 0), *range(1000 * number, 1000 * number + 1000)] * 2)
        assert list(held(model)) == (list(range(-20, 0)) if number >= 2 else [])


@pytest.mark.parametrize("frozen", [False, True])
def test_steps_with_no_gradient_age_a_table_unless_it_is_frozen(frozen):
    model, optimizer = build(ttl=2)
    step(model, optimizer, [7])
    model.requires_grad_(not frozen)
    for expected in (True, frozen):
        optimizer.step()
        assert (7 in held(model)) == expected


def test_training_says_once_that_it_evicts_from_a_table_that_is_not_full(recwarn):
    (model, optimizer), full = build(1280), build(4)
    crowd = [id_ for id_ in range(2000) if bucket_of(id_, 1280) == 0]
    step(model, optimizer, crowd[:128])
    with pytest.warns(UserWarning, match="only 128 of its 1280 rows"):
        step(model, optimizer, crowd[128:140])
    step(model, optimizer, crowd[140:150])
    for ids in [1, 2, 3, 4], [5, 6]:
        step(*full, ids)
    assert (model.stats()["evicted"], full[0].stats()["evicted"]) == (22, 2) and not recwarn


def mixed(**options):
    tables = [de.EmbeddingBagConfig(300, 2, "t", dynamic=de.Dynamic()), de.EmbeddingBagConfig(300, 2, "f")]
    return de.EmbeddingBagCollection(tables, seed=0, **options)


def test_raw_ids_keep_their_bits_while_fixed_ones_are_narrowed():
    def run(group, dtype):
        sharding = dict.fromkeys("tf", de.Grid([], [], [[1]]))
        plan = de.plan(mixed(), de.Topology(2), sharding=sharding, strategy=dict.fromkeys("tf", "direct"))
        model = de.shard(mixed(), plan, group=group, index_dtype=dtype)
        output = model(bags(t=[[n << 32 for n in range(10)]], f=[range(100)])).values()
        return output.tolist(), model.stats()["id_bytes_sent"]

    (narrow, narrow_bytes), (wide, wide_bytes) = (
        simulate(2, run, each)[0] for each in (torch.int32, torch.int64)
    )
    assert narrow == wide and (narrow_bytes, wide_bytes) == (8 * 10 + 4 * 102, 8 * 112)


@pytest.mark.parametrize("world", [1, 2])
def test_fixed_tables_beside_them_are_still_checked(world):
    def run(group):
        with pytest.raises(de.InputError, match="id 300 is out of range for table 'f'"):
            de.shard(mixed(), group=group)(one_hot(t=[-1], f=[300]))
        skipping = de.shard(mixed(), group=group, out_of_range="skip")
        skipping(one_hot(t=[-1, 7], f=[300, 1]))
        assert skipping.stats()["skipped_ids"] == 1

    simulate(world, run)


def test_a_compiled_model_trains_as_an_eager_one():
    results = []
    for compiled in (False, True):
        model = de.shard(mixed(is_weighted=True))
        optimizer = de.optim.Adam(model, lr=0.1)
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        weights = torch.ones(4, requires_grad=True)
        for ids in EDGE_IDS[:2], EDGE_IDS[1:3]:
            call(bags(weights, t=[ids], f=[[1, 2]])).values().square().sum().backward()
            optimizer.step()
        model.eval()
        results.append(
            (de.full_state_dict(model), weights.grad, call(bags(weights, t=[[8, 0]], f=[[1, 2]])).values())
        )
    torch.testing.assert_close(*results)


def test_the_planner_counts_the_index_and_cuts_between_buckets():
    def plan(dynamic, **options):
        model = de.EmbeddingBagCollection(
            [de.EmbeddingBagConfig(12800, 4, "t", dynamic=dynamic)], device="meta"
        )
        return de.plan(model, de.Topology(3), **options)

    for rule, size in (None, 0), (de.Dynamic(), 18), (de.Dynamic(admit_after=2), 34):
        assert plan(rule, sharding={"t": "row_wise"}).estimate.memory["index"].sum() == size * 12800
    grid = de.Grid([10, 200, 12790], [], [[0], [1], [2], [0]])
    assert plan(de.Dynamic(), sharding={"t": grid}).shards("t") == [
        (1, range(256), range(4)),
        (2, range(256, 12800), range(4)),
    ]
    assert plan(de.Dynamic(), samples=[one_hot(t=EDGE_IDS)]).workload.tables["t"].skew is None


def test_mistakes_raise():
    for settings in {"admit_after": 0}, {"admit_after": 1.5}, {"evict": "LRU"}, {"ttl": 0}, {"ttl": True}:
        with pytest.raises(ValueError, match=next(iter(settings))):
            de.Dynamic(**settings)
    with pytest.raises(ValueError, match=r"distembed\.Dynamic"):
        de.EmbeddingConfig(4, 2, "t", dynamic=True)
    with pytest.raises(ValueError, match="write_rows"):
        de.EmbeddingConfig(4, 2, "t", init_fn=torch.nn.init.normal_, dynamic=de.Dynamic())
    with pytest.raises(RuntimeError, match=r"once it is sharded"):
        mixed()(one_hot(t=[1], f=[1]))
    fixed = de.EmbeddingBagCollection([de.EmbeddingBagConfig(300, 2, name) for name in "tf"])
    with pytest.raises(de.PlanError, match="dynamic in the model but fixed in the plan"):
        de.shard(mixed(), de.plan(fixed))
    with pytest.raises(ValueError, match="cannot be shared"):
        de.share_tables(mixed(), fixed)
