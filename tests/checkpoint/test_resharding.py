"""A run that is saved and loaded elsewhere goes on as an unbroken one."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distembed as de
from distembed.checkpoint.reader import CheckpointReader
from distembed.modules.state import read_range
from distembed.table.storage import media
from tests.checkpoint.training import Net, Run, Setup, close, first_half, same, second_half, unbroken
from tests.support.simulated import simulate

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
MIXED = {"a": de.Grid([5], [3], [[1, 0], [1, 1]]), "b": "data_parallel", "c": "column_wise", "d": "row_wise"}
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("RowWiseAdagrad", {}),
    ("AdamW", {"betas": (0.8, 0.9)}),
    ("PartialRowWiseAdam", {}),
    ("LAMB", {}),
    ("PartialRowWiseLAMB", {}),
    ("LARS", {}),
    ("RMSprop", {"momentum": 0.5, "alpha": 0.9}),
    ("FTRL", {"l1": 0.01, "beta": 0.1}),
    ("Custom", {"weight_decay": 0.1}),
]


def test_saved_on_two_ranks_and_loaded_on_one_and_three(ranks, tmp_path):
    path, expected = tmp_path / "saved", unbroken(Setup())
    ranks(2, first_half, Setup(MIXED), path)
    close(second_half(None, Setup("table_wise", seed=1), path), expected)
    for state in ranks(3, second_half, Setup("column_wise", de.SSD(tmp_path / "ssd", 40), seed=2), path):
        close(state, expected)


@pytest.mark.parametrize(("optimizer", "settings"), OPTIMIZERS)
def test_every_optimizer_goes_on_with_its_saved_settings(optimizer, settings, tmp_path, small_chunks):
    setup = Setup(MIXED, None, optimizer, settings)
    simulate(2, first_half, setup, tmp_path)
    for state in simulate(3, second_half, Setup("row_wise", None, optimizer, seed=1), tmp_path):
        close(state, unbroken(setup))


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, "ssd"), ("ssd", None), ("ssd", "host"), ("host", "ssd")],
)
@pytest.mark.parametrize("kinds", [("column_wise", "row_wise"), ("row_wise", "column_wise")])
def test_between_tiers(before, after, kinds, tmp_path, small_chunks):
    tiers = {None: None, "host": de.Host(40), "ssd": de.SSD(tmp_path / "ssd", 40)}
    simulate(2, first_half, Setup(kinds[0], tiers[before], "PartialRowWiseAdam"), tmp_path / "saved")
    setup = Setup(kinds[1], tiers[after], "PartialRowWiseAdam", seed=1)
    for state in simulate(3, second_half, setup, tmp_path / "saved"):
        close(state, unbroken(setup))


def one_table(rows, seed, storage=None, data_type=de.DataType.FP32, width=8):
    table = de.EmbeddingBagConfig(rows, width, "t", data_type, ["f"])
    model = de.EmbeddingBagCollection([table], device="meta", seed=seed)
    model = de.shard(model, de.plan(model, storage=storage and {"t": storage}), device="cpu")
    return model, de.optim.RowWiseAdagrad(model, lr=0.01)


def step(model, optimizer, ids):
    batch = de.KeyedJaggedTensor(["f"], torch.tensor(ids), lengths=torch.ones(len(ids), dtype=torch.int64))
    output = model(batch).values()
    (output - 1).square().sum().backward()
    optimizer.step()
    return output.detach()


def test_half_precision_rounding_goes_on_bit_for_bit_under_another_seed(tmp_path):
    first, second = (one_table(50, seed, data_type=de.DataType.BF16) for seed in (0, 1))
    step(*first, list(range(50)))
    de.save(tmp_path, *first)
    de.load(tmp_path, *second)
    for run in first, second:
        step(*run, list(range(50)))
    same(de.full_state_dict(second[0]), de.full_state_dict(first[0]))


def test_a_billion_rows_cost_only_those_touched(tmp_path):
    first, second = (one_table(10**9, n, de.SSD(tmp_path / f"ssd{n}", 8), width=64) for n in (0, 1))
    for ids in [0, 7, 10**9 - 1], [123_456_789, 7], list(range(500, 508)):
        step(*first, ids)
    step(*second, [99])
    de.save(tmp_path / "saved", *first)
    assert sum(each.stat().st_size for each in (tmp_path / "saved").rglob("*.*")) < 6000
    de.load(tmp_path / "saved", *second)
    assert len(second[0].tables["t"].table.shards[0].storage.written()) == 12
    for _ in range(2):
        ids = [7, 99, 500, 123_456_789, 10**9 - 2, 10**9 - 1]
        same(step(*second, ids), step(*first, ids))


@pytest.mark.parametrize("storage", [None, de.Host(8)])
def test_an_optimizer_that_is_not_loaded_keeps_its_state(storage, tmp_path):
    source, (model, optimizer) = one_table(20, 0, storage), one_table(20, 1, storage)
    step(*source, [1, 2])
    step(model, optimizer, [2, 3])
    moment = read_range(model, "t", 0, 20, "second")
    assert moment.count_nonzero() == 2
    de.save(tmp_path, *source)
    with torch.inference_mode():
        assert de.load(tmp_path, model) is None
    same(de.full_state_dict(model), de.full_state_dict(source[0]))
    same(read_range(model, "t", 0, 20, "second"), moment)
    same(step(model, optimizer, [1, 5]), step(*source, [1, 5]))


def test_sharded_and_unsharded_models_open_each_others_checkpoints(tmp_path):
    (state, _), model = simulate(2, first_half, Setup(MIXED), tmp_path), Net(1, "cpu")
    dense = torch.optim.Adam(model.dense.parameters())
    de.load(tmp_path, model, dense)
    same(dict(model.state_dict()), state)
    assert [float(each["step"]) for each in dense.state.values()] == [3] * 4
    de.save(tmp_path, model, dense)
    run = Run(None, Setup(seed=2))
    de.load(tmp_path, run.model, run.dense)
    same(de.full_state_dict(run.model), state)
    same(run.dense.state[run.model.dense[0].weight], dense.state[model.dense[0].weight])


def test_a_torch_optimizer_keeps_its_state_for_unsharded_tables(tmp_path):
    models = [Net(seed, "cpu") for seed in (0, 1)]
    first, second = (torch.optim.Adagrad(model.parameters()) for model in models)
    sum(each.square().sum() for each in models[0].parameters()).backward()
    first.step()
    de.save(tmp_path, models[0], first)
    de.load(tmp_path, models[1], second)
    same(second.state_dict()["state"], first.state_dict()["state"])
    sharded = de.shard(Net(1))
    with pytest.raises(de.CheckpointError, match="has state for tables/a"):
        de.load(tmp_path, sharded, torch.optim.Adagrad(sharded.parameters()))


def test_a_scheduler_gets_the_state_saved_for_its_optimizer(tmp_path):
    first, second = Run(None, Setup()), Run(None, Setup())
    saved = [torch.optim.lr_scheduler.StepLR(*each) for each in [(first.tables, 3), (first.dense, 4)]]
    de.save(tmp_path, first.model, *saved)
    de.load(tmp_path, second.model, loaded := torch.optim.lr_scheduler.StepLR(second.dense, 1))
    assert loaded.step_size == 4


class Odd(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.second.weight = self.first.weight
        for name in "bool", "bfloat16", "complex128", "float8_e4m3fn":
            self.register_buffer(f"_{name}", torch.randn(2, 3, 2).round().to(getattr(torch, name)).mT)
        self.register_buffer("scalar", torch.randn((), dtype=torch.complex64))
        self.register_buffer("nothing", torch.empty(3, 0))
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


def test_any_dtype_extra_state_and_scalers(tmp_path):
    value = {1: (float("inf"), b"\0", {"x"}), "t": [torch.arange(3).tolist(), None]}
    source, target = Odd(value), Odd(None)
    scalers = [kind("cpu", init_scale=8.0) for kind in (de.optim.GradScaler, torch.amp.GradScaler)]
    de.save(tmp_path, source, *scalers, extra=["é", 1.5])
    scalers = [kind("cpu") for kind in (de.optim.GradScaler, torch.amp.GradScaler)]
    assert de.load(tmp_path, target, *scalers) == ["é", 1.5]
    assert target.value == value
    assert [scaler.get_scale() for scaler in scalers] == [8, 8]
    states = [
        {k: v for k, v in each.state_dict().items() if k != "_extra_state"} for each in (target, source)
    ]
    same(*states)


def saved_with_moments(group, storage, path):
    run = Run(group, Setup(MIXED | {"b": "table_wise"}, storage, "PartialRowWiseAdam"))
    run.train([0])
    de.save(path, *run.state)
    return {
        part: read_range(run.model.sparse["bags"], "a", 0, 23, part) for part in ("weight", "first", "second")
    }


@pytest.mark.parametrize("storage", [None, de.Host(80)])
def test_the_reader_gives_any_rows_of_any_part(storage, tmp_path, small_chunks):
    parts, reader = simulate(3, saved_with_moments, storage, tmp_path)[2], CheckpointReader(tmp_path)
    alone = Run(None, Setup("table_wise", None, "PartialRowWiseAdam"))
    weight = alone.train([0])["sparse.bags.embedding_bags.a.weight"]
    close(parts, {"weight": weight, **alone.tables.state_dict()["state"][0]})
    for part, whole in parts.items():
        for start, stop in (0, 23), (4, 6), (22, 23), (9, 9):
            same(reader.rows("a", start, stop, part), whole[start:stop])
    assert sorted(reader.dense()) == [
        "calls",
        *(f"dense.{n}.{p}" for n in (0, 2) for p in ("bias", "weight")),
    ]


def test_version_1_opens_and_trains_on(tmp_path):
    """Saved on two ranks after three steps, with `b` replicated and the rest on a cached tier."""
    assert json.loads((FIXTURE / "manifest.json").read_text())["version"] == 1
    path, setup = shutil.copytree(FIXTURE, tmp_path / "saved"), Setup(optimizer="PartialRowWiseAdam", seed=1)
    run = Run(None, setup)
    assert de.load(path, *run.state) == {"step": 3}
    same(de.full_state_dict(run.model), load_file(f"{FIXTURE}-weights.safetensors"))
    close(run.train(range(3, 6)), unbroken(setup))


def test_a_host_table_far_larger_than_memory_trains_saves_and_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(media, "_SEGMENT_BYTES", 1000)

    def build(storage):
        model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(2**33, 64, "a")], device="meta", seed=0)
        model = de.shard(model, de.plan(model, storage={"a": storage}), device="cpu")
        return model, de.optim.Adam(model)

    def batch(ids):
        return de.KeyedJaggedTensor(["a"], ids, lengths=torch.ones_like(ids))

    ids = 2**33 - 1 - torch.arange(40) * 2**27
    (on_host, optimizer), (on_ssd, other) = build(de.Host(8)), build(de.SSD(tmp_path / "rows", 40))
    for some in ids.repeat(2).split(5):
        for model, each in (on_host, optimizer), (on_ssd, other):
            model(batch(some)).values().square().sum().backward()
            each.step()
    de.save(tmp_path / "saved", on_host, optimizer)
    de.load(tmp_path / "saved", *(loaded := build(de.Host(40))))
    same(loaded[0](batch(ids)).values(), on_ssd(batch(ids)).values())


def lines_run(function, *args):
    """How many lines of Python this thread runs, in any package."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("collections", ["one", "one per table"])
def test_the_work_of_a_save_is_linear_in_the_tables(collections, tmp_path):
    counts = []
    for tables in 2, 20, 200:  # the first only warms up
        configs = [de.EmbeddingBagConfig(4, 4, f"table{n}") for n in range(tables)]
        groups = [configs] if collections == "one" else [[config] for config in configs]
        model = de.shard(nn.ModuleList(map(de.EmbeddingBagCollection, groups)))
        optimizers = de.optim.Adam(model), torch.optim.Adam(model.parameters())
        schedules = [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]
        counts.append(lines_run(de.save, tmp_path / str(tables), model, *optimizers, *schedules))
    assert counts[2] <= 10 * counts[1]


def test_a_gpu_jobs_backend_flag_does_not_stop_work_on_the_host(tmp_path, monkeypatch):
    """Rows that were never written are recomputed on the CPU, where Triton cannot run."""
    saved = first_half(None, Setup(storage=de.Host(40)), tmp_path)
    expected = de.quantize(Net(0), keep=de.keep_masks(Net(0), 0.5, checkpoint=tmp_path), checkpoint=tmp_path)
    resident = Run(None, Setup(seed=1))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with de.flags.override(backend="triton"):
        for model in resident.model, Net(1, "cpu"):
            de.load(tmp_path, model)
            same(de.full_state_dict(model), saved)
        small = de.quantize(Net(0), keep=de.keep_masks(Net(0), 0.5, checkpoint=tmp_path), checkpoint=tmp_path)
        de.shard_for_inference(small, ["cpu", "cpu"])
    same(small.state_dict(), expected.state_dict())
