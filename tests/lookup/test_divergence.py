"""Ranks that make different calls raise, and no row changes."""

import pytest
import torch
from torch import nn

import distembed as de
from distembed.comm.ranks import Ranks
from tests.support.batches import one_hot
from tests.support.simulated import simulate

BATCH = one_hot(k=[1, 6])


def build(group, name):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 2, name, feature_names=["k"])], seed=0)
    return de.shard(model, de.plan(model, de.Topology(2), sharding={name: "row_wise"}), group=group)


def other_collection(model, optimizer, rank):
    model[rank](BATCH).values()


def other_loss(model, optimizer, rank):
    [each(BATCH).values() for each in model][rank].sum().backward()
    optimizer.step()


def other_call_of_one_collection(model, optimizer, rank):
    [model[0](BATCH).values() for _ in range(2)][rank].sum().backward()
    optimizer.step()


def other_prefetch(model, optimizer, rank):
    model[0]([model[0].prefetch(one_hot(k=[n, n + 5])) for n in range(2)][rank]).values()


def skipped_backward(model, optimizer, rank):
    loss = model[0](BATCH).values().sum()
    if rank == 0:
        loss.backward()
    optimizer.step()


def skipped_step(model, optimizer, rank):
    model[0](BATCH).values().sum().backward()
    if rank == 0:
        optimizer.step()
    model[0](BATCH)


def skipped_forward(model, optimizer, rank):
    if rank == 0:
        model[0](BATCH)
    de.full_state_dict(model)


def diverge(group, case, check_order, message):
    model = nn.ModuleList(build(group, name) for name in "ab")
    optimizer, before = de.optim.SGD(model, lr=1), de.full_state_dict(model)
    with de.flags.override(check_order=check_order), pytest.raises(de.InputError, match=message):
        globals()[case](model, optimizer, group.rank())
    torch.testing.assert_close(de.full_state_dict(model), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other_collection", "disagree on the collection"),
        ("other_loss", r"backward of call 1 of .*'a'.* backward of call 1 of .*'b'"),
        ("other_call_of_one_collection", r"backward of call 1 .* backward of call 2"),
        ("other_prefetch", r"forward of call 1 .* forward of call 2"),
    ],
)
def test_payloads_of_the_same_size_are_never_mistaken(ranks, case, message):
    ranks(2, diverge, case, False, message)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("skipped_backward", r"backward of call 1 .* the step of SGD"),
        ("skipped_step", r"the step of SGD.* start of call 2"),
        ("skipped_forward", r"start of call 1 .* full_state_dict"),
    ],
)
def test_check_order_names_the_two_calls(ranks, case, message):
    ranks(2, diverge, case, True, message)


def test_another_collectives_payload_is_not_shown_as_a_name():
    def run(group):
        ranks = Ranks(group, torch.device("cpu"))
        if ranks.rank:
            return ranks.all_to_all(
                torch.linspace(-1, 1, 64).view(torch.int64), [16, 16], [16, 16], "gradients"
            )
        with pytest.raises(
            de.InputError, match="at a backward, but rank 1 is at another collective"
        ) as caught:
            ranks.compare_calls("a backward", wait=True)
        assert str(caught.value).isprintable()

    with de.flags.override(check_order=False):
        simulate(2, run)
