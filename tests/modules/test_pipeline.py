"""`de.pipeline`, and results whose rows are still on their way."""

import copy
import dataclasses
import itertools
import pickle
from collections import OrderedDict
from typing import NamedTuple

import pytest
import torch
from torch import nn

import distembed as de
from tests.support.batches import bags, one_hot
from tests.support.simulated import simulate


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(30, 4, "a")], seed=0)
        self.sequences = de.EmbeddingCollection([de.EmbeddingConfig(30, 4, "b")], seed=0)

    def forward(self, batch):
        assert type(batch) is de.KeyedJaggedTensor
        return self.bags(batch).values().square().sum() + self.sequences(batch)["b"].values().sin().sum()


def build(group, cached=False):
    model, storage = Model(), {"a": de.Host(cache_rows=10)} if cached else None
    plan = de.plan(
        model, de.Topology(group.size()), sharding=dict.fromkeys("ab", "row_wise"), storage=storage
    )
    model = de.shard(model, plan, group=group)
    return model, de.optim.Adam(model, lr=0.1)


def draw(step, group):
    ids = torch.randint(30, (6,), generator=torch.Generator().manual_seed(9 * step + group.rank())).tolist()
    return bags(a=[ids[:2], ids[2:3]], b=[ids[3:], []])


def step(model, optimizer, batch):
    loss = model(batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def with_breaks(group, piped, cached):
    model, optimizer = build(group, cached)
    losses = []
    for first in (0, 3):
        batches = (draw(number, group) for number in itertools.count(first))
        for number, batch in enumerate(de.pipeline(model, batches) if piped else batches):
            if number != 1:  # a batch may be passed over, and others looked up meanwhile
                losses.append(step(model, optimizer, batch))
            with torch.no_grad():
                losses += [model(draw(99, group)).item(), model(batch).item()]
            if number == 2:
                break
    return losses, de.full_state_dict(model)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("world", [1, 2])
def test_results_equal_the_plain_loops_also_after_a_break(ranks, world, cached):
    piped, plain = (ranks(world, with_breaks, how, cached) for how in (True, False))
    torch.testing.assert_close(piped, plain, atol=0, rtol=0)


def test_ids_are_sent_before_the_forward_and_only_once():
    def run(group):
        model, _ = build(group)
        for batch in de.pipeline(model, [draw(0, group)]):
            before = model.bags.stats()["id_bytes_sent"]
            model(batch.to("cpu"))
            assert model.bags.stats()["id_bytes_sent"] == before > 0

    simulate(2, run)


def uneven(group, counts):
    model, optimizer = build(group)
    steps = 0
    with pytest.raises(
        de.InputError, match=f"rank {counts.index(min(counts))} ended after {min(counts)} steps"
    ):
        for batch in de.pipeline(model, [draw(number, group) for number in range(counts[group.rank()])]):
            steps += 1
            step(model, optimizer, batch)
    step(model, optimizer, draw(0, group))  # the job can go on
    return steps


@pytest.mark.parametrize("counts", [(3, 2), (0, 1), (1, 5)])
def test_batches_that_end_at_different_steps_raise_on_every_rank(ranks, counts):
    assert ranks(2, uneven, counts) == [min(counts)] * 2


def test_a_loaders_error_comes_after_the_batches_before_it():
    def run(group):
        def batches():
            for number in range(4):
                if (number, group.rank()) == (2, 1):
                    raise OSError("the disk is gone")
                yield draw(number, group)

        model, optimizer = build(group)
        losses = []
        with pytest.raises([de.InputError, OSError][group.rank()]):
            for batch in de.pipeline(model, batches()):
                losses.append(step(model, optimizer, batch))
        return len(losses)

    assert simulate(2, run) == [2, 2]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("bad", "message"), [(one_hot(a=[30], b=[1]), "id 30"), (one_hot(b=[1]), "missing")])
def test_a_bad_batch_raises_in_its_own_step_and_the_loop_goes_on(world, bad, message):
    def run(group):
        (model, optimizer), (plain, plain_optimizer) = build(group), build(group)
        batches = [draw(0, group), bad if group.rank() == world - 1 else draw(1, group), draw(2, group)]
        for number, batch in enumerate(de.pipeline(model, batches)):
            if number == 1:
                with pytest.raises(de.InputError, match=message):
                    model(batch)
            else:
                assert step(model, optimizer, batch) == step(plain, plain_optimizer, batches[number])

    simulate(world, run)


@dataclasses.dataclass(frozen=True)
class Record:
    sparse: de.KeyedJaggedTensor
    labels: torch.Tensor
    note: str = "kept"


class Pair(NamedTuple):
    positive: Record
    negative: list


def test_batches_keep_their_structure_and_a_loader_may_refill_them():
    def run(group):
        model, _ = build(group)
        first, second, labels = one_hot(a=[0], b=[0]), one_hot(a=[0], b=[0]), torch.zeros(1)

        def batches():
            for number in range(4):
                first.values().numpy()[:], second.values()[:], labels[:] = number, 20 + number, number
                yield OrderedDict(pair=Pair(Record(first, labels), [second]), number=number)

        for number, batch in enumerate(de.pipeline(model, batches())):
            record, (other,) = batch["pair"].positive, batch["pair"].negative
            assert type(batch) is OrderedDict and (record.note, batch["number"]) == ("kept", number)
            assert record.labels.tolist() == [number]
            for sparse, expected in (other, 20 + number), (record.sparse, number):
                assert model(sparse) == model(one_hot(a=[expected], b=[expected]))

    simulate(2, run)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("editors", [(0, 1), (1,)])
def test_a_batch_changed_in_the_loop_is_looked_up_as_changed(editors, mode):
    def run(group):
        model, shift = build(group)[0], 20 * (group.rank() in editors)
        with mode():
            for batch in de.pipeline(model, [one_hot(a=[1], b=[2])] * 2):
                if shift:
                    batch.values().add_(shift)
                assert model(batch) == model(one_hot(a=[1 + shift], b=[2 + shift]))

    simulate(2, run)


def test_weights_that_learn_are_read_in_their_own_step():
    def losses(piped):
        model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(3, 2, "a")], True, seed=0))
        weights = nn.Parameter(torch.ones(2))
        optimizer = de.optim.Combined(de.optim.SGD(model, lr=0.1), torch.optim.SGD([weights], lr=0.1))
        batches = [bags(weights, a=[[1, 2]])] * 4
        for batch in de.pipeline(model, batches) if piped else batches:
            (loss := model(batch).values().square().sum()).backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(True)) == list(losses(False))


def test_unsharded_and_quantised_models_and_no_batches():
    model, batch = Model(), one_hot(a=[1], b=[2])
    for each in (model, de.quantize(model)):
        assert [each(piped) for piped in de.pipeline(each, [batch] * 3)] == [each(batch)] * 3
        assert list(de.pipeline(each, [])) == []
    with pytest.raises(TypeError, match="model first"):
        de.pipeline([batch], model)


def late_results(group):
    model, _ = build(group)
    batch, table = one_hot(a=[1, 20], b=[2, 3]), de.full_state_dict(model)["bags.embedding_bags.a.weight"]
    compiled = torch.compile(lambda pooled: pooled.values() + 0, backend="eager", fullgraph=True)
    uses = [
        lambda pooled: pooled["a"],
        lambda pooled: pooled.to("cpu").values(),
        lambda pooled: copy.copy(pooled).values(),
        lambda pooled: pickle.loads(pickle.dumps(pooled)).values(),
        lambda pooled: torch.utils._pytree.tree_leaves(pooled)[0],
        lambda pooled: de.KeyedTensor.regroup([pooled], [["a"]])[0],
        compiled,
        compiled,
    ]
    for use in uses:
        with torch.no_grad():
            pooled = model.bags(batch)
        found = use(pooled)
        assert torch.equal(found, table[[1, 20]]) and not found.requires_grad
    pooled = model.bags(batch)
    model.bags(batch)  # never read
    with torch.no_grad():
        assert pooled.values().requires_grad


def test_one_ranks_early_read_changes_nothing():
    def run(group, logs):
        model, optimizer = build(group)
        batch, events, dense = draw(0, group), [], torch.ones(1, requires_grad=True)
        pooled, sequences = model.bags(batch), model.sequences(batch)
        if logs and group.rank() == 0:
            sequences["b"].values().mean().item()
            pooled.values().mean().item()
        hidden = dense * 2
        hidden.register_hook(lambda _: events.append(model.bags.stats()["gradient_bytes_sent"] > 0))
        (pooled.values() * hidden * sequences["b"].values().sum()).sum().backward()
        optimizer.step()
        assert events == [True]  # DDP's collectives come after ours on every rank
        return de.full_state_dict(model)

    torch.testing.assert_close(simulate(2, run, True), simulate(2, run, False), atol=0, rtol=0)


def test_rows_on_their_way_act_as_rows_that_have_arrived(ranks):
    ranks(2, late_results)
