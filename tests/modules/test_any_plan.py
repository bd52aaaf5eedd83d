"""The central promise: any plan, batch form and optimizer gives the result of one dense process."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distembed as de
from distembed.planning.placement import KINDS, STRATEGIES
from tests.support.oracle import OPTIMIZERS
from tests.support.scenario import TABLES, Scenario, Table, check, train
from tests.support.simulated import simulate

VARIANTS = {
    "SGD": [{"momentum": 0.9, "dampening": 0.25}, {"momentum": 0.5, "nesterov": True}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5}],
    "RowWiseAdagrad": [{"decoupled_weight_decay": True}],
    "LARS": [{"eta": 0.5, "momentum": 0.5}],
    "RMSprop": [{"alpha": 0.5, "eps": 1e-3}, {"momentum": 0.5}],
    "FTRL": [{"l1": 0.5, "l2": 3.0, "beta": 0.25}],
    "Custom": [{"moments": 0}, {"moments": 1}],
}


def everywhere(value):
    return {table.name: value for table in TABLES}


@st.composite
def grids(draw, table, world):
    def cuts(size):
        return sorted(draw(st.sets(st.integers(1, size - 1), max_size=4))) if size > 1 else []

    rows, columns = cuts(table.rows), cuts(table.width)
    owners = [
        [draw(st.integers(0, world - 1)) for _ in range(len(columns) + 1)] for _ in range(len(rows) + 1)
    ]
    return de.Grid(rows, columns, owners)


@st.composite
def worlds_and_scenarios(draw):
    world = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 16]))
    node_size = draw(st.sampled_from([size for size in (1, 2, 3, 4, 8, 16) if world % size == 0]))
    replicas = draw(st.sampled_from([1, *(count for count in range(1, world + 1) if world % count == 0)]))
    keys = st.lists(st.sampled_from("uvwxyz"), max_size=2, unique=True).map(tuple)
    tables, sharding, strategy = [], {}, {}
    for name in "abcd"[: draw(st.integers(1, 4))]:
        bags, sequences, calls = draw(st.tuples(keys, keys, st.just(()) | keys).filter(any))
        shape = draw(st.integers(1, 40)), draw(st.sampled_from([1, 2, 5, 8, 19, 70]))
        padding = draw(st.none() | st.integers(0, shape[0] - 1)) if calls else None
        tables.append(Table(name, *shape, bags, sequences, draw(st.booleans()), calls, padding))
        sharding[name] = draw(st.sampled_from(KINDS) | grids(tables[-1], world // replicas))
        if bags and sharding[name] != "data_parallel" and draw(st.integers(0, 3)):  # or each batch picks
            strategy[name] = draw(st.sampled_from(STRATEGIES))
    optimizer, in_backward = draw(st.sampled_from(OPTIMIZERS)), draw(st.integers(0, 3)) == 3
    ahead = draw(st.sampled_from([None, "prefetch", "pipeline"]))
    extra = draw(st.sampled_from([{}, *VARIANTS.get(optimizer, [{"betas": (0.5, 0.75), "eps": 1e-3}])]))
    return world, Scenario(
        tuple(tables),
        {"sharding": sharding, "strategy": strategy, "replicas": replicas},
        node_size,
        {"index_dtype": draw(st.sampled_from([torch.int64, torch.int32]))},
        optimizer,
        {"lr": 0.05, "weight_decay": draw(st.sampled_from([0, 0.01])), **extra},
        weighted=draw(st.booleans()),
        variable=draw(st.booleans()),
        prefetch=ahead == "prefetch",
        pipeline=ahead == "pipeline",
        in_backward=in_backward,
        clip=None if in_backward else draw(st.sampled_from([None, 0.5])),
        frozen=tuple(table.name for table in tables[1:] if draw(st.integers(0, 4)) == 4),
        micro_batches=1 if in_backward else draw(st.integers(1, 2)),
        sizes=tuple(tuple(draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))) for _ in range(3)),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.parametrize("examples", [20, pytest.param(240, marks=pytest.mark.slow)])
def test_drawn_tables_grids_batches_and_optimizers(examples):
    @settings(max_examples=examples)
    @given(worlds_and_scenarios())
    def holds(drawn):
        check(simulate, *drawn)

    holds()


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variable", [False, True])
def test_each_placement_on_real_ranks(ranks, world, kind, variable):
    check(ranks, world, Scenario(plan={"sharding": everywhere(kind)}, weighted=True, variable=variable))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_on_real_ranks(ranks, strategy):
    plan = {"sharding": everywhere("row_wise"), "strategy": dict.fromkeys("abc", strategy)}
    options = {"index_dtype": torch.int32}
    check(ranks, 3, Scenario(plan=plan, node_size=1, options=options, weighted=True, prefetch=True, clip=1.0))


MIXED = {
    "sharding": {
        "a": de.Grid([5], [3], [[0, 1], [1, 1]]),
        "b": "data_parallel",
        "c": de.Grid([9, 10], [16], [[1, 0], [0, 1], [1, 0]]),
        "d": "row_wise",
    },
    "strategy": {"a": "node_reduce", "c": "gather"},
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_on_each_backend(backend, optimizer):
    tables = (Table("a", 23, 8, bags=("a0", "a1")), Table("b", 3, 8, bags=("b0",), mean=True))
    plan = {"sharding": {"a": de.Grid([], [3], [[0, 0]]), "b": "table_wise"}}
    tuned = {"lr": 0.05, "weight_decay": 0.01}
    check(
        simulate,
        1,
        Scenario(tables, plan, None, {}, optimizer, tuned, sizes=((3,), (2,)), device=str(backend)),
    )


@pytest.mark.parametrize("optimizer", ["RowWiseAdagrad", "LAMB"])
@pytest.mark.parametrize("world", [1, 2])
def test_a_replica_before_a_table_cut_by_columns(world, optimizer):
    """One rank updates both in one launch, where the replica has a shard but no grid of owners."""
    tables = (Table("a", 3, 8, bags=("a0",)), Table("b", 23, 8, bags=("b0", "b1")))
    plan = {"sharding": {"a": "data_parallel", "b": de.Grid([9], [3], [[0, world - 1], [0, 0]])}}
    check(simulate, world, Scenario(tables, plan, optimizer=optimizer))


def test_the_whole_exchange_on_each_backend(backend):
    options = {"index_dtype": torch.int32}
    scenario = Scenario(plan=MIXED, options=options, weighted=True, variable=True, prefetch=True, clip=0.5)
    check(simulate, 2, replace(scenario, sizes=((3, 2), (0, 2)), device=str(backend)))


@pytest.mark.parametrize("optimizer", ["RowWiseAdagrad", "Adam"])
def test_replicas_too_large_for_a_dense_gradient(optimizer):
    tables = (
        Table("a", 5000, 8, ("a0", "a1"), ("a2",)),
        Table("b", 3, 4, ("b0", "a3")),
        Table("c", 9000, 3, ("c0", "b0"), mean=True),
    )
    plan = {"sharding": dict.fromkeys("abc", "data_parallel")}
    check(simulate, 3, Scenario(tables, plan, optimizer=optimizer, weighted=True, micro_batches=2, clip=0.5))


def test_two_runs_are_bit_identical(ranks):
    scenario = Scenario(plan=MIXED, optimizer="LAMB", weighted=True, variable=True, micro_batches=2, clip=0.5)
    torch.testing.assert_close(ranks(2, train, scenario), ranks(2, train, scenario), atol=0, rtol=0)


@pytest.mark.parametrize("ahead", ["prefetch", "pipeline"])
def test_starting_ahead_changes_no_bit(ahead):
    scenario = Scenario(plan=MIXED, weighted=True)
    early = simulate(2, train, replace(scenario, **{ahead: True}))
    torch.testing.assert_close(early, simulate(2, train, scenario), atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
def test_half_precision_traffic_is_close(ranks, dtype, tolerance):
    scenario = Scenario(plan=MIXED, options={"comm_dtype": dtype})
    narrow = check(ranks, 2, scenario, tolerance)
    assert not torch.equal(narrow[0][0][0], ranks(2, train, replace(scenario, options={}))[0][0][0])


@pytest.mark.parametrize("narrow", ["forward", "backward"])
def test_each_direction_has_a_comm_dtype_of_its_own(narrow):
    """The loss is linear, so narrow outputs leave the tables exact, and narrow gradients the outputs."""
    scenario = Scenario(plan=MIXED, sizes=((4, 3),))
    pair = (torch.bfloat16, torch.float32) if narrow == "forward" else (torch.float32, torch.bfloat16)
    exact = simulate(2, train, replace(scenario, optimizer="SGD"))[0]
    found = check(simulate, 2, replace(scenario, optimizer="SGD", options={"comm_dtype": pair}), 6e-2)[0]
    assert all(map(torch.equal, found[0], exact[0])) == (narrow == "backward")
    assert all(map(torch.equal, found[1].values(), exact[1].values())) == (narrow == "forward")
