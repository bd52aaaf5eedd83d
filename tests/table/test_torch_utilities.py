"""torch's own methods and utilities on a sharded model: each works, or raises and says what to use."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distembed as de
from tests.support.batches import one_hot

BATCH, KEY = one_hot(t=[1, 2]), "tables.embedding_bags.t.weight"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 4, "t")], seed=0)
        self.head = nn.Linear(4, 4)

    @property
    def table(self):
        return self.tables.embedding_bags["t"]

    def forward(self, batch):
        return self.tables(batch).values()


def rows(model):
    return de.full_state_dict(model)[KEY]


def tied(model):
    model.head.weight = model.table.weight
    model.head(torch.ones(4))


def traced(model):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    lengths = BATCH.lengths()
    torch.jit.trace(lambda ids: model(de.KeyedJaggedTensor(["t"], ids, lengths=lengths)), BATCH.values())


def clamped_with_a_gradient(model):
    model.table.weight.grad = torch.zeros_like(model.table.weight)
    model.table.weight.data.clamp_(-1, 1)


def no_grad(use):
    return torch.no_grad()(use)


WHOLE = "full_state_dict"
REFUSED = {
    "normal_": (lambda m: nn.init.normal_(m.table.weight), WHOLE),
    "xavier_uniform_": (lambda m: nn.init.xavier_uniform_(m.table.weight), WHOLE),
    "zeros_": (lambda m: nn.init.zeros_(m.table.weight), WHOLE),
    "data.uniform_": (lambda m: m.table.weight.data.uniform_(), WHOLE),
    "detach().copy_": (lambda m: m.table.weight.detach().copy_(torch.ones(4)), WHOLE),
    "a padding row": (lambda m: m.table.weight.data[0].zero_(), WHOLE),
    "setitem": (no_grad(lambda m: m.table.weight.__setitem__(slice(None), 1)), WHOLE),
    "*=": (no_grad(lambda m: m.table.weight.__imul__(2)), WHOLE),
    "foreach": (no_grad(lambda m: torch._foreach_mul_(list(m.parameters()), 2)), WHOLE),
    "out=": (no_grad(lambda m: torch.mul(m.table.weight, 2, out=m.table.weight)), WHOLE),
    "data =": (lambda m: setattr(m.table.weight, "data", torch.ones(10, 4)), WHOLE),
    "data = data * 2": (lambda m: setattr(m.table.weight, "data", m.table.weight.data * 2), WHOLE),
    "weight =": (lambda m: setattr(m.table, "weight", nn.Parameter(torch.ones(10, 4))), WHOLE),
    "functional_call": (lambda m: torch.func.functional_call(m, {KEY: torch.ones(10, 4)}, BATCH), WHOLE),
    "a penalty": (lambda m: sum(each.square().sum() for each in m.parameters()).backward(), "weight_decay"),
    "a penalty on a vector": (
        lambda m: nn.utils.parameters_to_vector(m.parameters()).norm().backward(),
        WHOLE,
    ),
    "a norm to compare": (lambda m: torch.isclose(m.table.weight.norm(), rows(m).norm()), WHOLE),
    "rows by id": (lambda m: m.table.weight[BATCH.values()], WHOLE),
    "clamp_ after a step under DDP": (clamped_with_a_gradient, WHOLE),
    "scores": (no_grad(lambda m: torch.ones(4) @ F.normalize(m.table.weight.float()).T), WHOLE),
    "scaled scores": (no_grad(lambda m: torch.ones(4) @ (m.table.weight * 2).T), WHOLE),
    "F.embedding": (lambda m: F.embedding(BATCH.values(), m.table.weight), WHOLE),
    "a tied head": (tied, WHOLE),
    "AveragedModel": (lambda m: AveragedModel(m).update_parameters(m), WHOLE),
    "a moving average": (
        lambda m: get_ema_multi_avg_fn()([m.table.weight.clone()], [m.table.weight], 1),
        WHOLE,
    ),
    "vector_to_parameters": (lambda m: nn.utils.vector_to_parameters(torch.ones(20), m.parameters()), WHOLE),
    "prune": (lambda m: prune.identity(m.table, "weight"), WHOLE),
    "weight_norm": (lambda m: nn.utils.parametrizations.weight_norm(m.table), WHOLE),
    "parametrize": (lambda m: parametrize.register_parametrization(m.table, "weight", nn.Identity()), WHOLE),
    "autograd.grad": (lambda m: torch.autograd.grad(m(BATCH).sum(), m.table.weight), "backward"),
    "calling the table": (lambda m: m.table(BATCH.values()), "collection"),
    "reset_parameters": (lambda m: m.tables.reset_parameters(), WHOLE),
    "share_memory": (lambda m: m.share_memory(), "torchrun"),
    "to another device": (lambda m: m.to("meta"), "distembed.shard"),
    "jit.trace": (traced, "distembed.export"),
    "export": (lambda m: torch.export.export(m, (BATCH,)), "distembed.export"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_what_would_miss_the_rows_raises(name):
    model, (use, advice) = de.shard(Model()), REFUSED[name]
    de.optim.SGD(model, lr=1)
    with pytest.raises(RuntimeError, match=advice):
        use(model)
    assert torch.equal(model(BATCH), rows(Model())[1:3])


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    model.load_state_dict(Model().state_dict(), assign=True)
    return model


KEPT = {
    "deepcopy": copy.deepcopy,
    "torch.save": reloaded,
    "assign=True": assigned,
    "half": nn.Module.half,
    "double": nn.Module.double,
    "cpu": nn.Module.cpu,
    "type": lambda m: m.type(torch.bfloat16),
    "eval": nn.Module.eval,
    "apply": lambda m: m.apply(lambda module: None),
    "thawed": lambda m: m.requires_grad_(False).requires_grad_(),
    "DataParallel": lambda m: nn.DataParallel(m).module,
}


@pytest.mark.parametrize("name", KEPT)
def test_the_model_still_trains_and_is_still_guarded(name):
    model = KEPT[name](de.shard(Model()))
    optimizer, expected = de.optim.SGD(model, lr=1), rows(Model())
    model(BATCH).sum().backward()
    optimizer.step()
    expected[1:3] -= 1
    assert torch.equal(rows(model), expected)
    with pytest.raises(RuntimeError, match="placeholder"):
        nn.init.ones_(model.table.weight)


def test_parameters_can_be_inspected():
    model = de.shard(Model())
    dense = list(model.head.parameters())
    assert sum(each.numel() for each in model.parameters()) == 20
    assert [each.isfinite().all().item() for each in model.parameters()] == [True] * 3
    assert [each.detach().cpu().numpy().size for each in model.parameters()] == [0, 16, 4]
    assert sum(each.data.norm() for each in model.parameters()) == sum(each.norm() for each in dense)
    assert f"{next(model.parameters()).norm():.1f}" == "0.0"
    assert [each.abs().sum().item() > 0 for each in model.parameters()] == [False, True, True]
    assert [len(each.data.flatten()[:3]) for each in model.parameters()] == [0, 3, 3]
    assert len(nn.utils.parameters_to_vector(model.parameters())) == 20
    assert "'t'" in repr(model.table.weight) and model.table.weight.grad is None


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "ASGD"])
def test_torchs_optimizers_take_the_placeholder_even_with_ddps_gradient(name, foreach):
    model = de.shard(Model())
    twin = copy.deepcopy(model.head)
    for each in (model, twin):
        optimizer = getattr(torch.optim, name)(each.parameters(), lr=0.1, weight_decay=0.1, foreach=foreach)
        for _ in range(2):
            for parameter in each.parameters():
                parameter.grad = torch.ones_like(parameter)
            nn.utils.clip_grad_value_(each.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(model.head.weight, twin.weight)


def test_a_loss_may_name_every_parameter_times_zero_and_lbfgs_steps():
    model = de.shard(Model())
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (model.head.bias - 1).square().sum() + 0 * sum(each.sum() for each in model.parameters())
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(model.head.bias, torch.ones(4))


def test_scaled_gradients_never_reach_a_table_that_steps_in_backward():
    model = de.shard(Model())
    de.optim.SGD(model, lr=0.1, in_backward=True)
    loss = torch.compile(model, backend="aot_eager", fullgraph=True)(BATCH).sum()
    with pytest.raises(RuntimeError, match="in_backward"):
        de.optim.GradScaler().scale(loss)
