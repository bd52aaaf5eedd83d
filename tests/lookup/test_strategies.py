"""A return strategy that the user did not fix follows each batch's bags."""

import pytest
import torch

import distembed as de
from tests.support.simulated import simulate

ROWS, BAGS = 100_000, 64


def planned(**options):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(ROWS, 32, "t")], device="meta", seed=0)
    return model, de.plan(
        model, de.Topology(2, device="cpu"), batch_size=8192, sharding={"t": "row_wise"}, **options
    )


def train(group, lengths, options):
    """Returns the bytes of outputs sent in each step, and the table."""
    model, plan = planned(**options)
    model = de.shard(model, de.Plan.from_json(plan.to_json()), group=group)
    optimizer, sent = de.optim.SGD(model, lr=0.1), [0]
    for step, by_rank in enumerate(lengths):
        length, generator = by_rank[group.rank()], torch.Generator().manual_seed(2 * step + group.rank())
        ids = torch.randint(ROWS, (BAGS * length,), generator=generator)
        model(
            de.KeyedJaggedTensor(["t"], ids, lengths=torch.full((BAGS,), length))
        ).values().sin().sum().backward()
        optimizer.step()
        sent.append(model.stats()["output_bytes_sent"])
    return torch.tensor(sent).diff(), de.full_state_dict(model)


@pytest.mark.parametrize(("hint", "guess"), [({}, "gather"), ({"ids_per_sample": {"t": 30}}, "direct")])
def test_each_requester_gets_the_fewest_bytes_and_the_same_result(hint, guess):
    assert planned(**hint)[1].placements["t"].strategy == guess
    lengths = [(30, 30), (1, 1), (30, 1)]
    free, direct, gather = (
        simulate(2, train, lengths, options)
        for options in (hint, {"strategy": {"t": "direct"}}, {"strategy": {"t": "gather"}})
    )
    for rank in range(2):
        assert gather[rank][0][0] > 8 * direct[rank][0][0]  # one that the user fixed stays
        assert free[rank][0].tolist() == torch.minimum(direct[rank][0], gather[rank][0]).tolist()
        torch.testing.assert_close(free[rank][1], direct[rank][1])
