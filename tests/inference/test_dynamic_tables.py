"""Served copies of dynamic tables, against dictionaries from id to row."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import distembed as de
from distembed.inference import sharding
from distembed.table import transfer
from tests.support.dynamic_serving import (
    HELD,
    POOL,
    TABLES,
    batch_of,
    collection,
    dictionaries,
    draw,
    every_id,
    expected,
    trained,
)
from tests.support.serving import WITH_TORCH_ALONE, exported, plain, rounded, tensors
from tests.support.simulated import simulate

TYPES = de.DataType
MIXED = {
    "users": TYPES.INT4,
    "items": TYPES.INT2,
    "tags": TYPES.NFP8,
    "tastes": TYPES.BF16,
    "empty": TYPES.INT8,
}
KINDS = ["sum", "weighted", "sequence"]
CASES = [every_id(), draw(7), draw(1), draw(3, longest=0), draw(0)]


def quantised(types=MIXED, held=HELD):
    return {
        table: {id_: rounded(row[None], types[table])[0] for id_, row in rows.items()}
        for table, rows in dictionaries(held).items()
    }


def assert_serves(model, rows, kind="sum", cases=CASES):
    for bags in cases:
        result = tensors(model(batch_of(bags, kind == "weighted").to(model.device)))
        torch.testing.assert_close(result, expected(rows, bags, kind), check_device=False)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def spread(model):
    grids = {
        "users": de.Grid([100], [3], [[0, 1], [1, 0]]),
        "items": de.Grid([100, 300], [], [[1], [0], [1]]),
        "empty": "row_wise",
    }
    return de.shard_for_inference(model, ["cpu", "cpu"], de.plan(model, de.Topology(2), sharding=grids))


def bad_batch(weighted=False, tag=3):
    return batch_of({key: [[tag if key == "tag" else -5]] for key in HELD}, weighted)


@pytest.fixture(scope="module")
def models():
    return {kind: trained(kind) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_known_ids_give_their_rows_and_all_others_zero(models, kind):
    small = de.quantize(models[kind], MIXED)
    for model in small, spread(small):
        assert_serves(model, quantised(), kind)
        with pytest.raises(de.InputError, match="id 3 is out of range for table 'tags'"):
            model(bad_batch(kind == "weighted"))
    assert_serves(spread(models[kind]), dictionaries(), kind)


def test_every_backend_takes_any_id_and_int32_ones(models, backend):
    small = de.quantize(models["sum"], TYPES.FP32).to(backend)
    assert_serves(small, dictionaries(), cases=[every_id()])
    bags = draw(4, pool=[id_ for id_ in POOL if abs(id_) < 2**31])
    wide = batch_of(bags)
    narrow = de.KeyedJaggedTensor(wide.keys(), wide.values().int(), lengths=wide.lengths().int())
    torch.testing.assert_close(small(narrow.to(backend)).values().cpu(), expected(dictionaries(), bags))


@pytest.mark.parametrize("kind", ["sum", "sequence"])
def test_a_variable_batch(models, kind):
    sizes = dict(zip(HELD, [1, 3, 2, 3, 2], strict=True))
    distinct = {key: each[: sizes[key]] for key, each in draw(3, seed=1).items()}
    given = batch_of(distinct)
    variable = de.KeyedJaggedTensor(
        list(HELD),
        given.values(),
        lengths=given.lengths(),
        stride_per_key_per_rank=[[size] for size in sizes.values()],
        inverse_indices=(list(HELD), torch.stack([torch.arange(5) % size for size in sizes.values()])),
    )
    bags = {key: [each[n % len(each)] for n in range(5)] for key, each in distinct.items()}
    result = tensors(de.quantize(models[kind], MIXED)(variable))
    torch.testing.assert_close(result, expected(quantised(), bags, kind))


def test_only_the_ids_that_hold_rows_are_stored(models):
    small, rows = de.quantize(models["sum"], TYPES.FP32), dictionaries()
    for table, (_, width, _, rule) in TABLES.items():
        assert [id_ for ids, _ in de.iter_rows(small, table) for id_ in ids.tolist()] == sorted(rows[table])
        if rule:
            wanted = torch.stack([rows[table].get(id_, torch.zeros(width)) for id_ in POOL])
            assert_identical(de.read_rows(small, table, POOL), wanted)
    needed = sum(len(rows[table]) * (8 + 4 * width) for table, (_, width, _, _) in TABLES.items())
    padding = 3 * 256 + 5 * 64
    assert sum(each.nbytes for each in small.state_dict().values()) <= needed + padding


def train_and_quantise(group, kind, path):
    model = trained(group=group, sharding={table: kind for table in TABLES if table != "tags"})
    de.save(path, model)
    return de.quantize(model, MIXED).state_dict()


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_every_plan_and_its_checkpoint_give_the_same_copy(models, kind, tmp_path, monkeypatch):
    wanted = de.quantize(models["sum"], MIXED).state_dict()
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 8192)
    for state in simulate(2, train_and_quantise, kind, tmp_path / "saved"):
        assert_identical(state, wanted)
    restored = de.quantize(collection(), MIXED, checkpoint=tmp_path / "saved")
    assert_identical(restored.state_dict(), wanted)
    assert_serves(restored, quantised(), cases=[every_id()])


def test_a_checkpoint_whose_table_is_of_the_other_kind_is_refused(tmp_path):
    def one(dynamic):
        return de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, "t", dynamic=dynamic)], device="meta")

    for saved, built, message in (None, de.Dynamic(), "is fixed in"), (de.Dynamic(), None, "is dynamic in"):
        de.save(tmp_path / message, de.shard(one(saved)))
        with pytest.raises(de.CheckpointError, match=message):
            de.quantize(one(built), checkpoint=tmp_path / message)


def test_a_table_too_large_for_its_share_is_cut_evenly(models, monkeypatch):
    monkeypatch.setattr(sharding, "_SMALL_BYTES", 0)
    model = de.shard_for_inference(models["sum"], ["cpu"] * 4)
    packed = next(each for each in model.banks if "users" in each.tables)
    ((_, index, shards),) = packed.blocks_of("users")
    assert [len(shard.read(index, 0, 20)[0]) for shard in shards] == [5] * 4
    assert_serves(model, dictionaries())


def test_a_tied_table_is_stored_once_and_serves_both_collections():
    settings = {"dynamic": de.Dynamic(), "weight_init_min": 0.0, "weight_init_max": 0.0}
    pooled = de.EmbeddingBagCollection([de.EmbeddingBagConfig(50, 2, "t", **settings)])
    sequence = de.EmbeddingCollection([de.EmbeddingConfig(50, 2, "t", **settings)])
    de.share_tables(pooled, sequence)
    model = de.shard(nn.ModuleList([pooled, sequence]))
    optimizer = de.optim.SGD(model, lr=1.0)
    model[1](batch_of({"t": [[9, -9]]}))["t"].values().backward(-torch.tensor([[1.0, 2], [3, 4]]))
    optimizer.step()
    small, features = de.quantize(model, TYPES.FP16), batch_of({"t": [[-9, 0, 9]]})
    assert small[0].banks[0] is small[1].banks[0]
    assert small[0](features).values().tolist() == [[4, 6]]
    assert small[1](features)["t"].values().tolist() == [[3, 4], [0, 0], [1, 2]]


def test_a_state_brings_its_own_ids_and_survives_pickling(models):
    other = {key: ids if key == "tag" else [id_ ^ 1 for id_ in ids] for key, ids in HELD.items()}
    small, file = de.quantize(trained(held=other), MIXED), io.BytesIO()
    assert_serves(small, quantised(held=other), cases=[every_id()])
    state = de.quantize(models["sum"], MIXED).state_dict()
    small.load_state_dict(state)
    torch.save(small, file)
    file.seek(0)
    hollow = copy.deepcopy(small).to("meta")
    hollow.load_state_dict(state, assign=True)
    assert_identical(dict(hollow.banks.named_buffers()), dict(small.banks.named_buffers()))
    for model in small, torch.load(file, weights_only=False), copy.deepcopy(small).half():
        assert_serves(model, quantised(), cases=[every_id()])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ids: ids.flip(0), "'users' that are repeated or not ascending"),
        (lambda ids: torch.cat([ids[:1], ids[:-1]]), "repeated or not ascending"),
        (lambda ids: ids[1:], r"int64 \[44\].* 20 in 'users', 25 in 'items'"),
        (lambda ids: ids[None], r"int64 \[1, 45\]"),
        (lambda ids: ids.double(), "float64"),
        (lambda ids: None, "no tensor banks.0.remap.ids"),
    ],
)
def test_damaged_ids_are_refused_and_nothing_changes(models, damage, message):
    small = de.quantize(models["sum"], MIXED)
    state = copy.deepcopy(small.state_dict())
    state["banks.0.shards.0.data"][:64] = 0
    state["banks.0.remap.ids"] = damage(state["banks.0.remap.ids"])
    with pytest.raises(de.CheckpointError, match=message):
        small.load_state_dict({key: value for key, value in state.items() if value is not None}, strict=False)
    assert_serves(small, quantised(), cases=[every_id()])


def test_a_state_with_other_numbers_of_ids_is_refused(models):
    small = de.quantize(models["sum"], MIXED)
    for held, message in (
        (HELD | {"history": []}, "20 in 'users', 25 in 'items'"),
        (HELD | {"history": [], "user": [*HELD["user"], 99]}, "expected the state of a model"),
    ):
        with pytest.raises(de.CheckpointError, match=message):
            small.load_state_dict(de.quantize(trained(held=held), MIXED).state_dict())
    assert_serves(small, quantised(), cases=[every_id()])


def test_only_the_fixed_tables_can_be_pruned(models):
    model = models["sum"]
    with pytest.raises(ValueError, match="'users' is dynamic and cannot be pruned"):
        de.keep_masks(model, 0.5)
    with pytest.raises(ValueError, match="'items' is dynamic and cannot be pruned"):
        de.quantize(model, keep={"items": torch.ones(400, dtype=torch.bool)})
    rows = dictionaries()
    longest = max(rows["tags"], key=lambda id_: rows["tags"][id_].norm())
    small = de.quantize(model, TYPES.FP32, keep=de.keep_masks(model, {"tags": 0.3}), remap="hash")
    assert_serves(small, rows | {"tags": {longest: rows["tags"][longest]}})
    with pytest.raises(de.InputError, match="id -1 is out of range for table 'tags'"):
        small(bad_batch(tag=-1))


def test_an_unsharded_table_and_a_value_too_large_are_named():
    with pytest.raises(ValueError, match="'users' is dynamic, and has no rows until it is sharded"):
        de.quantize(collection(device="cpu"))
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, "t", dynamic=de.Dynamic())]))
    optimizer = de.optim.SGD(model, lr=1e9)
    model(batch_of({"t": [[-(2**40)]]})).values().sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match=f"'t': id {-(2**40)} reaches"):
        de.quantize(model)


@pytest.mark.parametrize(
    ("kind", "portable", "quantise"),
    [
        ("weighted", True, True),
        ("sum", False, False),
        pytest.param("sequence", True, False, marks=pytest.mark.slow),
        pytest.param("sequence", False, True, marks=pytest.mark.slow),
        pytest.param("sum", True, False, marks=pytest.mark.slow),
        pytest.param("weighted", False, True, marks=pytest.mark.slow),
    ],
)
def test_an_export_takes_raw_ids(models, tmp_path, kind, portable, quantise):
    model = spread(de.quantize(models[kind], MIXED)) if quantise else models[kind]
    rows, weighted = quantised() if quantise else dictionaries(), kind == "weighted"
    module = exported(model, (batch_of(draw(2), weighted),), tmp_path, portable).module()
    for bags in CASES:
        torch.testing.assert_close(module(plain(batch_of(bags, weighted))), expected(rows, bags, kind))
    with pytest.raises(RuntimeError, match=r"outside .*table"):
        module(plain(bad_batch(weighted)))


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_that_has_seen_no_id_gives_zeros(tmp_path, portable):
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, "t", dynamic=de.Dynamic())]))
    small, features = de.quantize(model), batch_of({"t": [POOL, []]})
    small.load_state_dict(small.state_dict())
    module = exported(small, (features,), tmp_path, portable).module()
    assert small(features).values().tolist() == module(plain(features)).tolist() == [[0] * 4] * 2


@pytest.mark.slow
def test_a_portable_export_compiles_with_torch_alone(models, tmp_path):
    de.export(de.quantize(models["sum"], MIXED), (batch_of(draw(2)),), tmp_path / "model.pt2")
    good = [((plain(batch_of(bags)),), expected(quantised(), bags)) for bags in [*CASES, draw(1000)]]
    torch.save((good, [(plain(bad_batch()),)]), tmp_path / "cases.pt")
    done = subprocess.run(
        [sys.executable, "-c", WITH_TORCH_ALONE], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_a_quantised_copy_compiles(models):
    compiled = torch.compile(de.quantize(models["sum"], MIXED), backend="aot_eager", fullgraph=True)
    assert_serves(compiled, quantised(), cases=[every_id()])
