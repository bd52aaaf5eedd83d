"""Position weights on an accelerator: the results, and a check of the bags' lengths that needs no wait."""

import pytest
import torch

import distembed as de
from distembed.modules.position_weighted import PositionWeightedCollection
from tests.support import stand_in
from tests.support.batches import bags


def two_steps(group, device):
    ones = de.EmbeddingBagConfig(4, 2, "t", weight_init_min=1, weight_init_max=1)
    weights = {"t": torch.nn.Parameter(torch.tensor([1.0, 10, 100]))}
    model = PositionWeightedCollection(de.EmbeddingBagCollection([ones], True), weights, by_module=False)
    model = de.shard(model, group=group, device=device).to(device)
    optimizer = de.optim.SGD(model, lr=1)
    with stand_in.watch() as trace:
        pooled = model(bags(t=[[0, 1, 1], [], [2]])).values()
        pooled.sum().backward()
    optimizer.step()
    grad = model._feature_processors.position_weights["t"].grad.tolist()
    model(bags(t=[[0], [1] * 4])).values().sum().backward()
    with pytest.raises(de.InputError, match="bag 1 has 4 ids, expected at most 3"):
        optimizer.step()
    return trace.waits, pooled[:, 0].tolist(), grad, de.read_rows(model, "t", torch.arange(4))[:, 0].tolist()


def test_a_host_batch_trains_with_no_wait_and_a_long_bag_changes_no_row(on_stand_in):
    assert on_stand_in(1, two_steps) == [({}, [111, 0, 1], [4, 2, 2], [0, -109, 0, 1])]
