"""A plain torch model with every kind of embedding module, and its training beside a converted copy."""

import copy

import torch
from torch import nn

import distembed as de


class Scaled(nn.Embedding):
    """As the subclasses of Hugging Face's models are."""

    def __init__(self, rows, width, scale):
        super().__init__(rows, width)
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, ids, offset=1):
        return super().forward(ids + offset) * self.scale.to(self.weight.dtype)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(20, 4, padding_idx=0)
        self.inner = nn.ModuleDict({"words": nn.Embedding(20, 4), "places": Scaled(9, 4, 0.5)})
        self.tied = nn.Embedding(20, 4)
        self.tied.weight = self.inner["words"].weight
        self.tags = nn.EmbeddingBag(30, 4, mode="mean", padding_idx=1)
        self.sums = nn.EmbeddingBag(25, 4, mode="sum")
        self.top = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, ids):
        rows = self.words(ids)
        rows += self.inner["words"](ids) * self.tied(ids.flip(1))  # in place, as BERT's are
        rows = rows + self.inner["places"](torch.arange(ids.shape[1], device=ids.device))
        return self.top(rows.mean(1) + self.tags(ids) + self.sums(ids)).squeeze(1)


def tokens(rank=0, step=0, shape=None):
    generator = torch.Generator().manual_seed(10 * step + rank)
    ids = torch.randint(20, shape or (2 + rank, 5), generator=generator)
    ids[0, :2] = torch.tensor([0, 1])  # padding
    return ids


def sharded(model, group=None, kind="row_wise", device="cpu"):
    model = de.from_torch(model)
    names = {config.name for each in model.modules() for config in getattr(each, "configs", ())}
    plan = de.plan(model, de.Topology(group.size() if group else 1), sharding=dict.fromkeys(names, kind))
    return de.shard(model, plan, group=group, device=device)


def train_beside(plain, group, loss, batch, wrap=lambda model: model, tolerance=1e-5, kind="row_wise"):
    """Trains a converted copy of `plain` on the ranks, and `plain` itself on all their batches."""
    rank, world = (group.rank(), group.size()) if group else (0, 1)
    model = wrap(sharded(copy.deepcopy(plain), group, kind))
    settings = {"lr": 0.1, "initial_accumulator_value": 0.1}
    dense, own = (torch.optim.Adagrad(each.parameters(), **settings) for each in (model, plain))
    optimizers = dense, own, de.optim.Adagrad(model, **settings)
    for step in range(3):
        found, expected = loss(model, batch(rank, step)), [loss(plain, batch(r, step)) for r in range(world)]
        torch.testing.assert_close(found, expected[rank], atol=tolerance, rtol=tolerance)
        found.backward()
        (sum(expected) / world).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = de.full_state_dict(model)
    assert list(state) == list(plain.state_dict())
    torch.testing.assert_close(state, dict(plain.state_dict()), atol=tolerance, rtol=tolerance)
    return model


def fully_sharded(model, group, *parts, **options):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (*parts, model):
        fully_shard(part, mesh=mesh, **options)
    return model
