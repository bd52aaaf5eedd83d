"""The Python and C calls of a step, which bound the speed of a small one."""

import sys

import torch

import distembed as de


def calls_in_a_step(tables):
    keys = [f"t{number}" for number in range(tables)]
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(50, 16, key) for key in keys]))
    optimizer, grad = de.optim.RowWiseAdagrad(model), torch.ones(32, 16 * tables)
    ids, lengths = torch.arange(32).repeat(tables), torch.ones(32 * tables, dtype=torch.int64)

    def step():
        model(de.KeyedJaggedTensor(keys, ids, lengths=lengths)).values().backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    step()
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def test_a_step_makes_at_most_400_calls_however_many_tables_there_are():
    assert calls_in_a_step(100) == calls_in_a_step(26) <= 400
