"""A collection holds on to no buffer of the caller's, and to its own no longer than torch would."""

import gc
import mmap
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.profiler import profile

import distembed as de
from distembed_kernels import memory
from distembed_kernels.memory import scratch
from tests.support.batches import bags, one_hot
from tests.support.simulated import simulate

PLACES = [
    (1, "table_wise", None),
    (1, "table_wise", de.Host(8)),
    (2, "row_wise", None),
    (2, "data_parallel", None),
]


def build(group, kind="table_wise", storage=None):
    """Row `i` holds `i`."""
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 1, "t")], is_weighted=True)
    model.embedding_bags["t"].weight.data[:, 0] = torch.arange(10.0)
    topology = de.Topology(group.size() if group else 1)
    plan = de.plan(model, topology, sharding={"t": kind}, storage=storage and {"t": storage})
    model = de.shard(model, plan, group=group)
    return model, de.optim.SGD(model, lr=1)


def rows(model):
    return de.full_state_dict(model)["embedding_bags.t.weight"][:, 0].tolist()


def refill(batch):
    batch.values().numpy()[:], batch.lengths().numpy()[:], batch.weights().numpy()[:] = 9, (2, 1), 5


@pytest.mark.parametrize("spoil", [refill, de.KeyedJaggedTensor.clear_storage])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(("world", "kind", "storage"), PLACES)
def test_a_batch_counts_as_it_was_given(world, kind, storage, early, spoil):
    def run(group):
        model, optimizer = build(group, kind, storage)
        batch = bags(torch.ones(3), t=[[1], [2, 7]])
        started = model.prefetch(batch) if early else model(batch)
        spoil(batch)
        output = (model(started) if early else started).values()
        assert output[:, 0].tolist() == [1, 9]
        (output[:, 0] * torch.tensor([1, 2])).sum().backward()
        optimizer.step()
        assert rows(model) == [0, 0, 0, 3, 4, 5, 6, 5, 8, 9]
        if spoil is not refill:
            with pytest.raises((de.InputError, RuntimeError), match=r"clear_storage"):
                model(batch)

    simulate(world, run)


def test_rows_that_return_later_are_weighted_as_the_batch_was_given():
    def run(group):
        model = de.EmbeddingBagCollection(
            [de.EmbeddingBagConfig(10, 1, "t", weight_init_min=1, weight_init_max=1)], True
        )
        plan = de.plan(model, de.Topology(2), sharding={"t": "row_wise"}, strategy={"t": "gather"})
        batch = bags(torch.ones(3), t=[[1], [2, 7]])
        pooled = de.shard(model, plan, group=group).requires_grad_(False)(batch)
        refill(batch)
        assert pooled.values().tolist() == [[1], [2]]

    simulate(2, run)


def test_memory_follows_the_ids_read_when_many_tables_read_one_key():
    configs = [de.EmbeddingBagConfig(10, 1, f"t{n}", feature_names=["shared"]) for n in range(50)]
    model = de.shard(de.EmbeddingBagCollection([*configs, de.EmbeddingBagConfig(10, 1, "long")]))
    batch = bags(shared=[[1]], long=[[2] * 20_000])
    with profile(profile_memory=True) as trace:
        model(batch)
    assert max(event.cpu_memory_usage for event in trace.events()) < 4 * batch.values().nbytes


@pytest.mark.parametrize(("world", "kind", "storage"), PLACES)
def test_a_kept_loss_does_not_keep_its_batch(world, kind, storage):
    def run(group):
        model, optimizer = build(group, kind, storage)
        batch = bags(torch.ones(1), t=[[1]])
        ids, loss = weakref.ref(batch.values()), model(batch).values().sum()
        del batch
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        assert ids() is None and rows(model)[1] == -1
        with pytest.raises(RuntimeError, match="retain_graph"):
            loss.backward()

    gc.disable()  # freed by counting references, as torch's saved tensors are
    try:
        simulate(world, run)
    finally:
        gc.enable()


@pytest.mark.parametrize(("world", "kind", "storage"), PLACES)
def test_backward_follows_torchs_rules(world, kind, storage):
    def run(group):
        model, optimizer = build(group, kind, storage)
        weights = torch.ones(2, requires_grad=True)
        batch = bags(weights, t=[[3, 7]])
        model(batch).values().sum().backward(inputs=[weights])
        optimizer.step()
        assert weights.grad.tolist() == [3, 7] and rows(model) == list(range(10))
        stale = model(batch).values().sum()
        model(batch).values().sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="changed the tables since"):
            stale.backward()

    simulate(world, run)


@pytest.mark.parametrize("cuts", [{"stride": 3}, {"offsets": torch.tensor([0, 2, 3])}])
def test_sizes_that_contradict_the_lengths_raise(cuts):
    with pytest.raises(de.InputError, match=r"stride|disagree"):
        build(None)[0](
            de.KeyedJaggedTensor(["t"], torch.arange(3), torch.ones(3), torch.tensor([1, 2]), **cuts)
        )


def test_no_kernel_reads_past_a_storage():
    batch = one_hot(t=[1] * 100)
    batch.values().untyped_storage().resize_(8)
    with pytest.raises(de.InputError, match="freed"):
        de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 1, "t")])(batch)


def test_gradients_that_wait_for_a_step_do_not_share_reused_memory():
    """Each is large enough for its copy to take the memory of an earlier step's."""
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(4, 128, "t")]))
    optimizer, expected = de.optim.SGD(model, lr=1), de.full_state_dict(model)["embedding_bags.t.weight"]
    expected, grad = expected.clone(), torch.empty(2048, 128)
    for step in range(3):
        for row in range(step + 1):
            model(one_hot(t=[row] * 2048)).values().backward(grad.fill_((row + step) / 2048))
            expected[row] -= row + step
        optimizer.step()
    torch.testing.assert_close(de.full_state_dict(model)["embedding_bags.t.weight"], expected)


def test_scratch_memory_is_reused_once_no_view_of_it_is_left():
    def new():
        return scratch(2**24 + 5, torch.uint8, torch.device("cpu"))

    view, address = (first := new())[3:], first.data_ptr()
    del first
    second = new()
    assert second.data_ptr() != address
    del view
    assert new().data_ptr() == address


@pytest.mark.parametrize("mebibytes", [[1] * 5, [1.9] * 5, [3.9] * 5, [8, 11, 15, 20]])
def test_scratch_keeps_one_block_for_steady_or_growing_batches(mebibytes):
    memory.release_scratch()
    for size in mebibytes:
        scratch(int(size * 2**20), torch.uint8, torch.device("cpu"))
    assert len(memory._spare) <= 1


def test_scratch_memory_goes_with_the_model():
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(4, 128, "t")]), device="cpu")
    optimizer = de.optim.SGD(model, lr=1)
    model(one_hot(t=[1] * 2048)).values().sum().backward()
    optimizer.step()
    assert memory._spare
    del model, optimizer
    gc.collect()
    assert not memory._spare


def test_tables_that_share_huge_pages_are_saved_and_shared_one_by_one(tmp_path):
    configs = [de.EmbeddingBagConfig(1001, 9, name) for name in "ab"]
    dense = de.EmbeddingBagCollection(configs, seed=0)
    model = de.shard(de.EmbeddingBagCollection(configs, device="meta", seed=0), device="cpu")
    state, batch = model.state_dict(), one_hot(a=[0, 1000], b=[0, 1000])
    assert [each.untyped_storage().nbytes() for each in state.values()] == [1001 * 9 * 4] * 2
    save_file(state, tmp_path / "tables")
    torch.testing.assert_close(load_file(tmp_path / "tables"), dense.state_dict(), atol=0, rtol=0)
    state["embedding_bags.a.weight"].share_memory_()
    assert torch.equal(model(batch).values(), dense(batch).values())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has shared huge pages")
def test_a_table_gives_its_memory_back_while_its_neighbours_live():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    sizes = [40_001, 12 * 2**20 + 1] * 3 + [40_001]
    tables = [memory.allocate_table((size,), torch.uint8, torch.device("cpu")).fill_(7) for size in sizes]
    view, before = tables[1][5:].numpy(), resident()
    del tables[1::2]
    assert before - resident() > 20 * 2**20
    assert all((each == 7).all() for each in (view, *tables))
