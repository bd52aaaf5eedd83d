"""A converted torch model on an accelerator: its results, its waits, and its captured step."""

import pytest
import torch
from torch import nn

import distembed as de
from tests.modules.any_model.models import Plain, sharded, tokens
from tests.support import stand_in


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.top = nn.Embedding(20, 4, padding_idx=1), nn.Linear(4, 1)

    def forward(self, ids):
        return self.top(self.words(ids))


def build(group, device, kind):
    model = sharded(kind(), group, "table_wise", device).to(device)
    optimizer = de.optim.Combined(de.optim.SGD(model, 0.1), torch.optim.SGD(model.top.parameters(), 0.1))

    def learn(ids):
        loss = model(ids[:, 1:]).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, optimizer, learn


def trained(group, device, captured, is_small):
    model, optimizer, learn = build(group, device, Small if is_small else Plain)
    step = de.capture(learn, model, optimizer) if captured else lambda ids: learn(ids.to(device))
    losses = [step(tokens(0, number, (2, 4))) for number in range(3)]
    if captured:
        with pytest.raises(de.InputError, match="id 20 is out of range for table 'words'"):
            step(torch.tensor([[0, 1, 2, 3], [4, 5, 6, 20]]))
        assert step.stats() == {"replays": 2, "eager_steps": 1}
    return torch.stack(losses), de.full_state_dict(model)


@pytest.mark.parametrize("is_small", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_captured_and_plain_steps_train_as_torch_does(on_device, is_small):
    (found,), (plain_loop,) = (on_device(1, trained, captured, is_small) for captured in (True, False))
    torch.testing.assert_close(found, plain_loop, rtol=0, atol=0)
    plain = Small() if is_small else Plain()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for number in range(3):
        plain(tokens(0, number, (2, 4))[:, 1:]).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(found[1], dict(plain.state_dict()))


def waits(group, device):
    table = de.shard(de.Embedding(20, 4, 0, name="t"), group=group, device=device)
    optimizer, ids = de.optim.SGD(table, 0.1), tokens().to(device)
    with stand_in.watch() as trace:
        table(ids).sum().backward()
    optimizer.step()
    return trace.waits


def test_one_device_never_waits_in_forward_or_backward(on_stand_in):
    assert on_stand_in(1, waits) == [{}]
