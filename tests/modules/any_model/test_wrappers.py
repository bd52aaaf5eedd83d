"""Converted models inside DDP, FSDP2, autocast, activation checkpointing and `torch.compile`."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import distembed as de
from tests.modules.any_model.models import Plain, fully_sharded, sharded, tokens, train_beside


def wrapped(group, how):
    def wrap(model):
        if how.startswith("fsdp"):
            return fully_sharded(model, group, *([model.words, model.top] if how == "fsdp by parts" else []))
        if how == "compiled":
            model.compile(backend="aot_eager")
        if how == "checkpointed":
            model.forward = lambda ids: checkpoint(Plain.forward, model, ids, use_reentrant=False)
        return nn.parallel.DistributedDataParallel(model, process_group=group)

    def loss(model, ids):
        with torch.autocast("cpu", enabled=how == "autocast"):
            return (model(ids).float() - 1).square().mean()

    train_beside(Plain(), group, loss, tokens, wrap, 1e-2 if how == "autocast" else 1e-5)


@pytest.mark.parametrize(
    "how",
    [
        "ddp",
        "fsdp",
        "fsdp by parts",
        "autocast",
        "checkpointed",
        pytest.param("compiled", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_train_as_the_plain_model_does(ranks, how):
    ranks(2, wrapped, how)


def in_mixed_precision(group):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy, results = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    for model in (Plain(), sharded(Plain(), group)):
        fully_sharded(model, group, mp_policy=policy)
        optimizers = [torch.optim.SGD(model.parameters(), 0.5)]
        optimizers += [de.optim.SGD(model, 0.5)] if results else []
        (scores := model(tokens(group.rank()))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        results.append((scores, de.full_state_dict(model)))
    torch.testing.assert_close(*results, atol=2e-2, rtol=0)


def test_rows_follow_the_dtype_of_fsdps_parameters(ranks):
    ranks(2, in_mixed_precision)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_device_compiles_whole_for_every_shape(backend):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)

    def batch(rank, step):
        return tokens(rank, step, (2 + step, 4 + step))

    def wrap(model):
        return torch.compile(model, backend=counter, fullgraph=True)

    train_beside(Plain(), None, lambda model, ids: model(ids).square().mean(), batch, wrap)
    assert counter.frame_count == 2  # static, and then dynamic


def test_an_unsharded_model_compiles_and_transforms_as_the_plain_one():
    plain = Plain()
    model = de.from_torch(copy.deepcopy(plain))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(tokens()), plain(tokens()))
    assert torch.equal(torch.func.vmap(model.words)(tokens()), plain.words(tokens()))
