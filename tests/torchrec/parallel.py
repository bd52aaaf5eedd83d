"""TorchRec's side on real ranks: DistributedModelParallel with FBGEMM's fused kernel."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardedTensor, ShardingEnv, ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import distembed as de
from tests.torchrec import scenario

OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "RowWiseAdagrad": torchrec.optim.RowWiseAdagrad,
}
WHOLE = {name: table_wise(rank % 2) for rank, name in enumerate(["goods", "users", "taste", "tag"])}
CUT = WHOLE | {"goods": row_wise(), "users": column_wise([1, 0])}


def distribute(model, path, group, placements, rule="SGD"):
    module = model.get_submodule(path)
    pooled = isinstance(module, torchrec.EmbeddingBagCollection)
    sharder = EmbeddingBagCollectionSharder() if pooled else EmbeddingCollectionSharder()
    apply_optimizer_in_backward(OPTIMIZERS[rule], module.parameters(), dict(scenario.SETTINGS[rule]))
    world = dist.get_world_size(group)
    plan = construct_module_sharding_plan(module, placements, sharder, world, world, "cpu")
    assert {table.compute_kernel for table in plan.values()} == {"fused"}
    env = ShardingEnv.from_process_group(group)
    weights = model.state_dict()
    model = DistributedModelParallel(model, env, torch.device("cpu"), ShardingPlan({path: plan}), [sharder])
    for key, value in model.state_dict().items():  # on a CPU TorchRec draws new weights when it shards
        for shard, place in shards(value):
            shard.detach().copy_(weights[key][place])
    return model


def shards(value):
    """Each local piece of a state entry, and the slices of the whole that it holds."""
    for shard in value.local_shards() if isinstance(value, ShardedTensor) else ():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        yield shard.tensor, tuple(slice(start, start + size) for start, size in spans)


def whole_state(model, group):
    state = {}
    for key, value in model.state_dict().items():
        if isinstance(value, ShardedTensor):
            whole = torch.zeros(value.size())
            for shard, place in shards(value):
                whole[place] = shard
            dist.all_reduce(whole, group=group)
            value = whole
        state[key] = value
    return state


def train(group, form, rule):
    rank, form = dist.get_rank(group), scenario.FORMS[form]
    model = distribute(scenario.collection(torchrec, form), "", group, WHOLE, rule)
    samples = slice(3 * rank, 3 * rank + 3)
    result = scenario.train(torchrec, form, model, model.fused_optimizer, samples, 2, weight_gradients=False)
    return result | {"tables": whole_state(model, group)}


def cut_model(group):
    model = scenario.with_dense_part(scenario.collection(torchrec, scenario.Form()))
    return distribute(model, "sparse", group, CUT)


def save(group, folder):
    model = cut_model(group)
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder, process_group=group)
    return whole_state(model, group)


def load(group, folder):
    model = cut_model(group)
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder, process_group=group)
    model.load_state_dict(state["model"])
    return whole_state(model, group)


def convert_sharded(group):
    with pytest.raises(ValueError) as refusal:
        de.from_torchrec(cut_model(group))
    return str(refusal.value)


def dlrm_losses(model, *optimizers, samples=slice(None)):
    optimizers = [*optimizers, torch.optim.Adagrad(model.parameters(), **scenario.SETTINGS["Adagrad"])]
    dense = torch.linspace(-1, 1, scenario.BATCH * 3).view(-1, 3)[samples]
    labels = (torch.arange(scenario.BATCH) % 2.0)[samples]
    losses = []
    for step in range(20):
        features = scenario.batch(torchrec, scenario.Form(), step % 2, samples, torch.empty(0, 0, 0))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, features)[:, 0], labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def train_dlrm(group, theirs):
    """TorchRec's class around our sharded tables, with its dense part under DDP."""
    rank = dist.get_rank(group)
    model = scenario.shard(de.from_torchrec(theirs), group, ["row_wise", "column_wise", "table_wise"])
    optimizer = de.optim.Adagrad(model, **scenario.SETTINGS["Adagrad"])
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    return dlrm_losses(model, optimizer, samples=slice(3 * rank, 3 * rank + 3))
