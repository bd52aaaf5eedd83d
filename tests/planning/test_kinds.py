"""The seven kinds, grids by hand, and the other constraints."""

import enum

import pytest
import torch

import distembed as de
from tests.planning.models import KINDS, assert_covers, bags, owners

SHAPES = {"one": (1, 1), "short": (3, 10), "thin": (1000, 1), "odd": (17, 1025), "usual": (10**6, 64)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("world", "local"), [(1, 1), (2, 1), (3, 2), (4, 4), (6, 2), (8, 4), (128, 8)])
def test_every_kind_suits_every_world_and_shape(kind, world, local):
    plan = de.plan(bags(**SHAPES), de.Topology(world, local), sharding=dict.fromkeys(SHAPES, kind))
    for name, (rows, columns) in SHAPES.items():
        assert_covers(plan, name, rows, columns)
        shards = plan.shards(name)
        high, across = len({s.rows for s in shards}), len({s.columns for s in shards})
        nodes = {shard.rank // local for shard in shards}
        assert len(set(owners(plan, name))) == len(shards)
        assert plan.placements[name].replicated == (kind == "data_parallel")
        assert high == min(
            rows, {"row_wise": world, "table_row_wise": local, "grid_shard": local}.get(kind, 1)
        )
        if kind == "column_wise":
            assert min(columns, world, 8) <= across <= min(columns, world)
        elif kind == "grid_shard":
            assert len(nodes) == across >= min(columns, world // local, 8)
            assert len({(shard.columns, shard.rank // local) for shard in shards}) == across
        else:
            assert across == (min(columns, local) if kind == "table_column_wise" else 1)
        if kind.startswith("table_"):
            assert len(nodes) == 1


def test_row_wise_is_even_and_in_rank_order():
    plan = de.plan(bags(a=(10, 4)), de.Topology(4), sharding={"a": "row_wise"})
    assert [(s.rank, s.rows) for s in plan.shards("a")] == list(
        enumerate(map(range, (0, 3, 6, 8), (3, 6, 8, 10)))
    )


def test_a_grid_is_kept_as_given():
    plan = de.plan(
        bags(a=(10, 6)), de.Topology(4), sharding={"a": de.Grid([1], [2, 3], [[3, 3, 0], [1, 0, 3]])}
    )
    rows, columns = (range(1), range(1, 10)), (range(2), range(2, 3), range(3, 6))
    assert owners(plan, "a") == [3, 3, 0, 1, 0, 3]
    assert [(s.rows, s.columns) for s in plan.shards("a")] == [(r, c) for r in rows for c in columns]


def test_one_rank_holds_tables_whole():
    plan = de.plan(bags(**SHAPES), de.Topology(1))
    assert all(plan.shards(name) == [(0, range(r), range(c))] for name, (r, c) in SHAPES.items())
    assert not any(placement.replicated for placement in plan.placements.values())


def test_torchrec_style_enum_members_name_kinds():
    kind = enum.Enum("ShardingType", {"ROW_WISE": "row_wise"}).ROW_WISE
    assert len(de.plan(bags(a=(9, 4)), de.Topology(3), sharding={"a": kind}).shards("a")) == 3


@pytest.mark.parametrize("kind", [None, *KINDS[:-1]])
def test_ranks_limit_a_table(kind):
    model, allowed = bags(a=(10**6, 64), b=(10, 4)), [1, 4, 5, 7]
    plan = de.plan(
        model, de.Topology(8, 4), ids_per_sample={"a": 200}, sharding={"a": kind}, ranks={"a": allowed}
    )
    assert_covers(plan, "a", 10**6, 64)
    assert set(owners(plan, "a")) <= set(allowed)
    assert len(plan.shards("a")) > 1 or kind == "table_wise"


@pytest.mark.parametrize("kind", [None, "table_wise", "table_row_wise"])
def test_tables_kept_together_share_their_ranks(kind):
    model = bags(**dict.fromkeys("abcd", (10**6, 64)))
    plan = de.plan(
        model, de.Topology(4, 2), sharding={"b": kind}, ranks={"c": [2, 3]}, together=[["a", "b"], ["c", "b"]]
    )
    assert owners(plan, "a") == owners(plan, "b") == owners(plan, "c")
    assert set(owners(plan, "a")) <= {2, 3}
    assert "kept with" in plan.placements["a"].reason


def test_a_tied_table_has_the_features_of_all_its_collections():
    sequences = de.EmbeddingCollection(
        [de.EmbeddingConfig(10**6, 8, "a", feature_names=["past"])], device="meta"
    )
    model = torch.nn.ModuleList([bags(a=(10**6, 8)), sequences])
    plan = de.plan(model, de.Topology(1), batch_size=10, ids_per_sample={"a": 2, "past": 5})
    assert list(plan.placements) == ["a"]
    assert plan.estimate.counters["ids_looked_up"][0] == pytest.approx(70, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sharding": {"itme": "row_wise"}}, "unknown table 'itme'; did you mean 'item'"),
        ({"sharding": {"item": "rowwise"}}, "table 'item'.*did you mean 'row_wise'"),
        ({"sharding": {"item": 3}}, "unknown kind '3'"),
        ({"sharding": "row_wise"}, "expected a mapping"),
        ({"sharding": {"item": de.Grid([10], [], [[0], [1]])}}, "table 'item': a row cut is 10"),
        ({"sharding": {"item": de.Grid([], [4], [[0, 1]])}}, "a column cut is 4"),
        ({"sharding": {"item": de.Grid([], [], [[2]])}}, "on rank 2, expected one of 0 to 1"),
        ({"sharding": {"item": de.Grid([], [], [[0]])}, "ranks": {"item": [1]}}, "allows only"),
        ({"sharding": {"item": "data_parallel"}, "ranks": {"item": [1]}}, "a copy on every rank"),
        ({"ranks": {"item": []}}, "expected some of 0 to 1"),
        ({"ranks": {"item": [2]}}, "expected some of 0 to 1"),
        ({"ranks": {"item": 1}}, "expected a list"),
        ({"strategy": {"item": "ring"}}, "table 'item': the strategy is 'ring'"),
        ({"storage": {"item": "ssd"}}, "expected distembed.SSD or distembed.Host"),
        ({"together": ["item", "user"]}, "expected a list"),
        ({"together": [["item", "nobody"]]}, "unknown table 'nobody'"),
        ({"together": [["item", "user"]], "ranks": {"item": [0], "user": [1]}}, "no rank is allowed"),
        ({"together": [["item", "user"]], "sharding": {"item": "row_wise", "user": "table_wise"}}, "kinds"),
        ({"ids_per_sample": {"itme": 3}}, "unknown feature 'itme'"),
        ({"ids_per_sample": {"item": -1}}, "at least 0"),
        ({"ids_per_sample": {"item": float("nan")}}, "nan"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"optimizer": torch.optim.Adam}, "expected a class from distembed.optim"),
        ({"index_dtype": torch.int16}, "index_dtype"),
        ({"comm_dtype": torch.int8}, "comm_dtype"),
        ({"samples": [torch.ones(3)]}, "expected a KeyedJaggedTensor"),
        ({"samples": []}, "hold no bag"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(de.PlanError, match=message):
        de.plan(bags(item=(10, 4), user=(10, 4)), de.Topology(2), **arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: de.Grid([0], [], [[0], [1]]), "interior cut points"),
        (lambda: de.Grid([5, 5], [], [[0], [1], [0]]), "interior cut points"),
        (lambda: de.Grid([1.5], [], [[0], [1]]), "expected an integer"),
        (lambda: de.Grid([5], [], [[0, 1]]), "a rank for each cell"),
        (lambda: de.Grid([5], [], [0, 1]), "expected a list"),
        (lambda: de.Grid([], [], [[-1]]), "at least 0"),
        (lambda: de.Host(cache_rows=0), "cache_rows is 0"),
        (lambda: de.SSD(None, cache_rows=1), "expected a path"),
        (lambda: de.plan(torch.nn.Linear(1, 1)), "holds no distembed"),
        (lambda: de.plan(bags(a=(1, 1)), 8), "expected a distembed.Topology"),
        (lambda: de.plan(torch.nn.ModuleList([bags(a=(1, 1)), bags(a=(2, 1))])), "named 'a' but differ"),
        (lambda: de.plan(bags(a=(1, 1))).shards("b"), "unknown table 'b'"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(de.PlanError, match=message):
        make()
