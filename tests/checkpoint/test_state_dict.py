"""`state_dict`, torch.distributed.checkpoint, and wrapped models."""

import copy
import io
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from tests.checkpoint.training import Net, Run, Setup, close, first_half, same, second_half, unbroken
from tests.support.simulated import simulate

KEY = "sparse.bags.embedding_bags.a.weight"
CUT = {"a": de.Grid([5], [3], [[1, 0], [1, 1]]), "b": "data_parallel", "c": "column_wise", "d": "table_wise"}
LAYOUTS = [Setup(CUT, None, "PartialRowWiseAdam"), Setup("row_wise", de.Host(40), "PartialRowWiseAdam")]


def round_trip(group, setup):
    run, other = Run(group, setup), Run(group, replace(setup, seed=1))
    run.train(range(3))
    shapes = [{k: v.shape for k, v in each.state_dict().items()} for each in (run.model, Net(0, "cpu"))]
    assert list(shapes[0].items()) == list(shapes[1].items())
    states = copy.deepcopy([each.state_dict() for each in run.state])
    expected = run.train(range(3, 6))
    for each, state in zip(other.state, states, strict=True):
        each.load_state_dict(state)
    same(other.train(range(3, 6)), expected)
    whole = Net(2, "cpu").state_dict()
    run.model.load_state_dict(whole)
    same(de.full_state_dict(run.model), dict(whole))


@pytest.mark.parametrize("setup", LAYOUTS)
def test_state_dicts_round_trip_and_take_whole_tensors(setup, small_chunks):
    simulate(2, round_trip, setup)


def never_silent(group):
    run, other = Run(group, Setup("row_wise")), Run(group, Setup("column_wise"))
    for state in run.model.state_dict(), run.tables.state_dict():
        with pytest.raises(RuntimeError, match=r"table 'a' is spread over the ranks.*distembed\.save"):
            torch.save(state, io.BytesIO())
    with pytest.raises(RuntimeError, match=r"table 'a' is not one block of memory.*full_state_dict"):
        safetensors.torch.save({KEY: run.model.state_dict()[KEY]})
    with pytest.raises(RuntimeError, match="under another plan"):
        other.model.load_state_dict(run.model.state_dict())
    with pytest.raises(de.CheckpointError, match="under another plan"):
        other.tables.load_state_dict(run.tables.state_dict())
    with pytest.raises(RuntimeError, match="spread over the ranks"):
        Net(0, "cpu").load_state_dict(run.model.state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        run.model.load_state_dict({k: v for k, v in run.model.state_dict().items() if k != KEY})
    with pytest.raises(de.CheckpointError, match="RowWiseAdagrad keeps"):
        run.tables.load_state_dict({**run.tables.state_dict(), "state": {}})
    with pytest.raises(de.CheckpointError, match="groups of tables"):
        run.tables.load_state_dict(run.dense.state_dict())


def test_rows_are_never_lost_silently():
    simulate(2, never_silent)


@pytest.mark.parametrize("storage", [None, de.Host(40)])
def test_torch_save_works_in_one_process(storage):
    run, other, file = Run(None, Setup(storage=storage)), Run(None, Setup(seed=1)), io.BytesIO()
    run.train(range(3))
    torch.save([run.model.state_dict(), run.tables.state_dict(), run.dense.state_dict()], file)
    file.seek(0)
    for each, state in zip(other.state, torch.load(file), strict=False):
        each.load_state_dict(state)
    same(other.train([3]), run.train([3]))
    same(run.model.state_dict()[KEY] + 0, other.model.state_dict()[KEY])


def test_a_write_to_a_cached_table_s_entry_is_kept_or_refused():
    model = Run(None, Setup(storage=de.Host(40))).model
    model.state_dict()[KEY].copy_(torch.ones(23, 8))
    assert de.full_state_dict(model)[KEY].eq(1).all()
    for change in lambda entry: entry.zero_(), lambda entry: entry[0].zero_():
        with pytest.raises(RuntimeError, match="cannot view or change"):
            change(model.state_dict()[KEY])


def test_a_cached_table_s_entry_converts_in_inference_mode():
    model = Run(None, Setup(storage=de.Host(40))).model
    with torch.inference_mode():
        assert torch.equal(
            model.state_dict()[KEY].to(torch.half).cpu(), de.full_state_dict(model)[KEY].half()
        )


def dcp_state(run):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, tables = get_state_dict(run.model, run.tables)
    dense = run.dense.state_dict()
    return {"model": model, "tables": tables, "dense": dense}


def dcp_save(group, setup, path, how):
    import torch.distributed.checkpoint as dcp

    run = Run(group, setup)
    run.train(range(3))
    if how == "save":
        dcp.save(dcp_state(run), checkpoint_id=path, process_group=group)
    else:
        where = {"checkpoint_id": path} if how == "async" else {"storage_writer": dcp.FileSystemWriter(path)}
        future = dcp.async_save(dcp_state(run), process_group=group, **where)
        for table in run.tables.tables.values():  # as training would, but with no use of the group
            for shard in table.shards:
                shard.storage.reset(table.initial)
        future.result()


def dcp_load(group, setup, path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    run = Run(group, setup)
    run.train([5, 6, 7])
    state = dcp_state(run)
    dcp.load(state, checkpoint_id=path, process_group=group)
    loaded_in_place = de.full_state_dict(run.model)
    set_state_dict(run.model, run.tables, model_state_dict=state["model"], optim_state_dict=state["tables"])
    run.dense.load_state_dict(state["dense"])
    return loaded_in_place, run.train(range(3, 6))


@pytest.mark.parametrize(("how", "before"), [("save", 0), ("async", 1), ("async", 0), ("writer", 1)])
def test_stock_distributed_checkpoint_reshards(ranks, how, before, tmp_path):
    ranks(2, dcp_save, LAYOUTS[before], tmp_path, how)
    setup = replace(LAYOUTS[1 - before], seed=1)
    for states in ranks(3, dcp_load, setup, tmp_path):
        close(states, (unbroken(setup, 3), unbroken(setup)))
    with pytest.raises(de.CheckpointError, match=r"written by torch\.distributed\.checkpoint"):
        de.load(tmp_path, Net(0, "cpu"))


def ddp(model, group):
    return DistributedDataParallel(model, process_group=group)


def nested(model, group):
    model.dense = torch.compile(DistributedDataParallel(model.dense, process_group=group), backend="eager")
    return model


def fsdp(model, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    fully_shard(model.dense[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_state_goes_in(group, setup):
    run, whole = Run(group, setup), dict(Net(2, "cpu").state_dict())
    before = de.full_state_dict(run.model)
    bad = {**whole, "dense.2.bias": torch.zeros(2)} if group.rank() == 1 else whole
    with pytest.raises(de.CheckpointError, match=r"rank 1: dense.2.bias is \(2,\)"):
        de.load_full_state_dict(run.model, bad)
    same(de.full_state_dict(run.model), before)
    de.load_full_state_dict(run.model, whole)
    same(de.full_state_dict(run.model), whole)


@pytest.mark.parametrize(("before", "after"), [(ddp, fsdp), (fsdp, nested)])
def test_wrappers_change_nothing(ranks, before, after, tmp_path):
    for state in ranks(2, run_wrapped, "first_half", before.__name__, tmp_path):
        close(state, unbroken(Setup(), 3))
    for state in ranks(3, run_wrapped, "second_half", after.__name__, tmp_path):
        close(state, unbroken(Setup()))


def run_wrapped(group, half, wrapper, path):
    setup = Setup(seed=int(half == "second_half"), wrap=globals()[wrapper])
    whole_state_goes_in(group, setup)
    return {"first_half": first_half, "second_half": second_half}[half](group, setup, path)


def unsharded_under(group, wrapper, path):
    model = globals()[wrapper](Net(0, "cpu"), group)
    de.save(path, model)
    other = globals()[wrapper](Net(1, "cpu"), group)
    de.load(path, other)
    return de.full_state_dict(other)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_unsharded_tables_under_wrappers(ranks, wrapper, tmp_path):
    expected, sharded = dict(Net(0, "cpu").state_dict()), de.shard(Net(1))
    same(ranks(2, unsharded_under, wrapper, tmp_path), [expected] * 2)
    de.load(tmp_path, torch.compile(sharded, backend="eager"))
    same(de.full_state_dict(sharded), expected)


def test_a_whole_state_that_does_not_suit_is_refused():
    model, whole = de.shard(Net(0)), dict(Net(1, "cpu").state_dict())
    before = de.full_state_dict(model)
    assert before["sparse.bags.embedding_bags.c.weight"] is before["sparse.sequences.embeddings.c.weight"]
    for state, match in [
        ({k: v for k, v in whole.items() if k != KEY}, f"lacks the model's entry '{KEY}'"),
        (whole | {"other": torch.zeros(1)}, "has the entry 'other'"),
        (whole | {KEY: torch.zeros(22, 8)}, r"\(22, 8\) in the state, but \(23, 8\)"),
        (whole | {KEY: torch.zeros(23, 8, device="meta")}, "on meta"),
        (whole | {"calls": 3}, "calls is a int"),
        (nn.Linear(1, 1), "expected a dict"),
    ]:
        with pytest.raises(de.CheckpointError, match=match):
            de.load_full_state_dict(model, state)
        same(de.full_state_dict(model), before)
