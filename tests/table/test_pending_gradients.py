"""What clears, clips or asks for gradients treats a sharded table's as it treats an unsharded one's."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distembed as de
from tests.support.batches import one_hot


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, name) for name in "ab"])
        self.head = nn.Linear(8, 2)

    def forward(self, batch):
        return 100 * self.head(self.tables(batch).values()).square().sum()


def batch_of(rank, step=0):
    return one_hot(a=[rank, step, 8], b=[step + 3, 1, 1])


def wrap(model, wrapper, group):
    if wrapper == "fsdp":
        return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    return nn.parallel.DistributedDataParallel(model, process_group=group)


class Pair:
    """A sharded model under a wrapper, and the unsharded one that sees all ranks' batches."""

    def __init__(self, group=None, wrapper=None):
        self.rank, self.world = (group.rank(), group.size()) if group else (0, 1)
        self.plain, model = Model(), Model()
        plan = de.plan(model, de.Topology(self.world), sharding={"a": "row_wise", "b": "data_parallel"})
        self.model = de.shard(model, plan, group=group, device="cpu")
        self.runner = wrap(self.model, wrapper, group) if wrapper else self.model
        self.tables, self.dense = (
            de.optim.SGD(self.model, 0.01),
            torch.optim.SGD(self.runner.parameters(), 0.01),
        )
        self.plain_optimizer = torch.optim.SGD(self.plain.parameters(), 0.01)

    def backward(self, step=0, factor=1.0):
        (self.runner(batch_of(self.rank, step)) * factor).backward()
        (sum(self.plain(batch_of(rank, step)) for rank in range(self.world)) * factor / self.world).backward()

    def step_and_compare(self):
        for optimizer in (self.dense, self.tables, self.plain_optimizer):  # the dense one clears first
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(de.full_state_dict(self.model), dict(self.plain.state_dict()))


def set_to_none(model):
    for parameter in model.parameters():
        parameter.grad = None


def skip_bad_steps(group, wrapper):
    pair = Pair(group, wrapper)
    for step, clear in enumerate(
        [nn.Module.zero_grad, lambda model: model.zero_grad(set_to_none=False), set_to_none]
    ):
        pair.backward(step, torch.nan)
        clear(pair.runner), pair.plain.zero_grad()
        pair.backward(step + 1)
        pair.step_and_compare()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_wrappers_zero_grad_drops_a_skipped_batch(ranks, wrapper):
    ranks(2, skip_bad_steps, wrapper)


def clip_with_torch(group, wrapper):
    pair = Pair(group, wrapper)
    for step, options in enumerate([{}, {"foreach": False}, {"foreach": True}, {"norm_type": torch.inf}]):
        pair.backward(step)
        found, expected = (
            nn.utils.clip_grad_norm_(each.parameters(), 1.0, **options) for each in (pair.runner, pair.plain)
        )
        torch.testing.assert_close(found.full_tensor() if hasattr(found, "full_tensor") else found, expected)
        pair.step_and_compare()


def test_torchs_clipping_covers_the_tables():
    clip_with_torch(None, None)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_torchs_clipping_covers_the_tables_under_a_wrapper(ranks, wrapper):
    ranks(2, clip_with_torch, wrapper)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.1),
        lambda model: [each.grad.add_(torch.randn_like(each)) for each in model.parameters()],
        lambda model: torch.cat([each.grad.flatten() for each in model.parameters()]),
    ],
)
def test_what_needs_a_gradients_values_raises_and_changes_nothing(use):
    pair = Pair()
    pair.backward()
    with pytest.raises(RuntimeError, match="table 'a' is sharded, so its `grad` has no values"):
        use(pair.model)
    pair.step_and_compare()


@pytest.mark.parametrize("compiled", [False, True])
def test_asking_for_a_dense_gradient_trains_no_table(compiled):
    pair = Pair()
    runner = torch.compile(pair.model, backend="aot_eager", fullgraph=True) if compiled else pair.model
    found = torch.autograd.grad(runner(batch_of(5)), [pair.model.head.weight])
    torch.testing.assert_close(found, torch.autograd.grad(pair.plain(batch_of(5)), [pair.plain.head.weight]))
    runner(batch_of(6)).backward(inputs=[pair.model.head.bias, pair.model.tables.embedding_bags["b"].weight])
    pair.plain(batch_of(6)).backward(
        inputs=[pair.plain.head.bias, pair.plain.tables.embedding_bags["b"].weight]
    )
    pair.step_and_compare()


def test_asking_for_a_tables_gradient_raises_and_trains_nothing():
    pair = Pair()
    with pytest.raises(RuntimeError, match="leave out the parameters whose numel"):
        torch.autograd.grad(pair.model(batch_of(5)), list(pair.model.parameters()), allow_unused=True)
    pair.backward()
    pair.step_and_compare()


def test_a_hook_that_would_need_a_tables_gradient_is_refused():
    pair = Pair()
    with pytest.raises(RuntimeError, match=r"table 'a'.*register_post_accumulate_grad_hook"):
        pair.model.tables.embedding_bags["a"].weight.register_hook(lambda grad: None)
    pair.plain.tables.embedding_bags["b"].weight.register_hook(torch.zeros_like)
    with pytest.raises(de.PlanError, match="table 'b' has a gradient hook"):
        de.shard(pair.plain, device="cpu")
    assert pair.plain.tables.plan is None


def test_a_hook_after_accumulation_reaches_the_tables_gradient():
    def normalise(weight):
        weight.grad.div_(weight.grad.norm())

    pair = Pair()
    for parameter in (*pair.model.parameters(), *pair.plain.parameters()):
        parameter.register_post_accumulate_grad_hook(normalise)
    pair.backward(0)
    pair.backward(1)
    pair.step_and_compare()


def misuse_under_fsdp(group):
    pair = Pair(group, "fsdp")
    weight = pair.model.tables.embedding_bags["a"].weight
    with pytest.raises(RuntimeError, match="write_rows"):
        nn.init.zeros_(weight)
    with pytest.raises(RuntimeError, match="weight_decay"):
        weight.square().sum().backward()
    pair.backward()
    pair.step_and_compare()


def test_under_fsdp_a_table_still_refuses_initialisation_and_penalties(ranks):
    ranks(2, misuse_under_fsdp)


def sharded_over_fewer_ranks(group, wrapper):
    own = [torch.distributed.new_group([rank]) for rank in range(group.size())][group.rank()]
    model = de.shard(Model(), group=own, device="cpu")
    de.optim.SGD(model, 0.1)
    wrap(model, wrapper, group)
    with pytest.raises(de.PlanError, match="replicas"):
        model.tables(batch_of(0)).values().sum().backward()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_copies_that_would_drift_apart_are_refused(ranks, wrapper):
    ranks(3, sharded_over_fewer_ranks, wrapper)


def measured_after_the_dense_step(model, for_tables, dense):
    model(batch_of(0)).backward()
    model(batch_of(1)).backward()
    dense.step()
    nn.utils.get_total_norm([each.grad for each in model.parameters()])
    dense.zero_grad()
    for_tables.step()


def frozen_after_the_forward(model, for_tables, dense):
    loss = model(batch_of(0))
    model.tables.embedding_bags["a"].requires_grad_(False)
    loss.backward()
    for_tables.step()


@pytest.mark.parametrize("loop", [measured_after_the_dense_step, frozen_after_the_forward])
def test_a_loop_in_an_unusual_order_trains_as_in_torch(loop):
    plain, model = Model(), de.shard(Model())
    loop(plain, *(torch.optim.SGD(each.parameters(), lr=0.01) for each in (plain.tables, plain.head)))
    loop(model, de.optim.SGD(model, lr=0.01), torch.optim.SGD(model.parameters(), lr=0.01))
    torch.testing.assert_close(de.full_state_dict(model), plain.state_dict())


def test_a_snapshot_of_a_placeholder_or_its_gradient_cannot_be_restored():
    model = de.shard(Model())
    optimizer, (a, b) = de.optim.SGD(model, lr=0.01), model.tables.parameters()
    model(batch_of(0)).backward()
    snapshot, grad = a.detach().clone(), a.grad
    a.data, a.grad = a.data.double().float(), grad
    with pytest.raises(RuntimeError, match="to another table"):
        b.grad = grad
    optimizer.step()
    with pytest.raises(RuntimeError, match="after it was cleared"):
        a.grad = grad
    for other in snapshot, b.data:
        with pytest.raises(RuntimeError, match="load_full_state_dict"):
            a.data = other
