"""Managed-collision collections become dynamic tables, with their ids and rows."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

import distembed as de
from distembed.table import transfer
from distembed_kernels.buckets import buckets_of
from tests.torchrec import scenario

SIZES = {"user": 500, "item": 40}
KEYS = ["user", "item", "history"]
EDGES = torch.tensor([0, -1, -(2**63), 2**63 - 2, 2**32])
POOL = torch.cat([EDGES, torch.arange(1, 400) << 32 | 1, torch.arange(1, 400)])


def managed(form="pooled", policy=mc.LRU_EvictionPolicy, device="cpu", table=None, id_map=None, **arguments):
    kind = torchrec.EmbeddingConfig if form == "sequence" else torchrec.EmbeddingBagConfig
    tables = [
        kind(SIZES["user"], 8, "user", feature_names=KEYS[:1], **table or {}),
        kind(SIZES["item"], 8, "item", feature_names=KEYS[1:]),
    ]
    device, settings = torch.device(device), {"eviction_interval": 1, **(id_map or {})}
    id_maps = {
        name: mc.MCHManagedCollisionModule(size, device, policy(), **settings) for name, size in SIZES.items()
    }
    id_maps = mc.ManagedCollisionCollection(id_maps, tables)
    if form == "sequence":
        inner = torchrec.EmbeddingCollection(tables, device, arguments.pop("need_indices", False))
        return ManagedCollisionEmbeddingCollection(inner, id_maps, **arguments)
    tables[1].pooling = torchrec.PoolingType.SUM if form == "weighted" else torchrec.PoolingType.MEAN
    inner = torchrec.EmbeddingBagCollection(tables, form == "weighted", device)
    return ManagedCollisionEmbeddingBagCollection(inner, id_maps, **arguments)


def batch_of(users, items):
    """Each of these ids at least once, in bags of two."""
    count = 2 * max(len(users), len(items))
    values = torch.cat([ids[torch.arange(count) % len(ids)] for ids in (users, items, items.flip(0))])
    weights = torch.linspace(0.5, 2, len(values))
    return torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths=torch.full((len(values) // 2,), 2))


def flat(output):
    return torch.cat([output[key].values() for key in KEYS]) if isinstance(output, dict) else output.values()


def train(model, steps=4):
    """Until both tables are full, and have evicted."""
    optimizer, generator = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(0)
    for _ in range(steps):
        drawn = POOL[torch.randperm(len(POOL), generator=generator)]
        output, _ = model(batch_of(torch.cat([EDGES, drawn[:300]]), drawn[:30]))
        flat(output).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def held_ids(model):
    """Asks TorchRec: an id with no row is mapped to the last one."""
    found = {}
    for name, id_map in model._managed_collision_collection._managed_collision_modules.items():
        rows = id_map.remap({name: torchrec.JaggedTensor(POOL, lengths=torch.tensor([len(POOL)]))})
        found[name] = POOL[rows[name].values() != SIZES[name] - 1].sort().values
    return found


def assert_same_rows(ours, theirs):
    held = held_ids(theirs)
    batch = batch_of(held["user"], held["item"])
    (found, nothing), (expected, _) = ours(batch), theirs(batch)
    assert nothing is None
    torch.testing.assert_close(flat(found), flat(expected))
    for name, table in theirs._embedding_module.state_dict().items():
        key, ids = f"_embedding_module.{name}", held[name.split(".")[1]]
        state = de.full_state_dict(ours)
        assert state[key.removesuffix("weight") + "ids"].equal(ids)
        assert (state[key][:, None] == table).all(2).any(1).all()  # bit for bit


@pytest.mark.parametrize(
    ("form", "policy", "evict"),
    [
        ("pooled", mc.LRU_EvictionPolicy, "lru"),
        ("weighted", mc.LFU_EvictionPolicy, "lfu"),
        ("sequence", mc.LFU_EvictionPolicy, "lfu"),
    ],
)
def test_full_tables_keep_every_id_and_row(form, policy, evict):
    theirs = train(managed(form, policy))
    assert [len(ids) for ids in held_ids(theirs).values()] == [499, 39]
    converted = de.from_torchrec(copy.deepcopy(theirs))
    with mock.patch.object(transfer, "CHUNK_BYTES", 4096):
        ours = de.shard(copy.deepcopy(converted), device="cpu")
    assert_same_rows(ours, theirs)
    tables = ours._embedding_module.configs
    assert [(table.num_embeddings, table.dynamic) for table in tables] == [
        (2 * size, de.Dynamic(evict=evict)) for size in SIZES.values()
    ]
    unknown = torch.tensor([10**15])
    assert not flat(ours(batch_of(unknown, unknown))[0]).any()


class Model(nn.Module):
    """As a TorchRec user would write it."""

    def __init__(self, **arguments):
        super().__init__()
        self.raw = managed(**arguments)
        self.fixed = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(5, 8, "day")])
        self.head = nn.Linear(32, 1)

    def forward(self, raw, fixed):
        pooled, _ = self.raw(features=raw)
        assert len(self.raw._embedding_bag_collection.embedding_bag_configs()) == 2
        return self.head(torch.cat([pooled.values(), self.fixed(fixed).values()], 1))


def test_a_model_trains_on_as_it_would_have():
    theirs = Model(id_map={"eviction_interval": 2})
    held = held_ids(train(theirs.raw))
    theirs.raw._embedding_module.embedding_bags["item"].requires_grad_(False)
    ours = de.shard(de.from_torchrec(copy.deepcopy(theirs)), device="cpu")
    raw = batch_of(held["user"], held["item"])
    days = torch.arange(raw.stride()) % 5
    fixed = torchrec.KeyedJaggedTensor(["day"], days, lengths=torch.ones_like(days))
    losses = []
    for model, tables in (ours, [de.optim.SGD(ours, 0.1)]), (theirs, []):
        optimizers = [*tables, torch.optim.SGD(model.parameters(), 0.1)]
        for _ in range(3):
            losses.append((model(raw, fixed) - 1).square().mean())
            losses[-1].backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(losses[:3], losses[3:])
    assert losses[2] < 0.5 * losses[0]
    torch.testing.assert_close(ours.raw(raw)[0].values(), theirs.raw(raw)[0].values())


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_rank_0s_rows_reach_every_shard(ranks, kind):
    theirs = train(managed())
    held = held_ids(theirs)
    batch = batch_of(held["user"], held["item"])
    ours = de.KeyedJaggedTensor(KEYS, batch.values(), lengths=batch.lengths())
    models = [de.from_torchrec(each) for each in (copy.deepcopy(theirs), managed(device="meta"))]
    for found in ranks(2, scenario.shard_and_look_up, models, kind, ours):
        torch.testing.assert_close(found, theirs(batch)[0].values())


def save_a_sharded_job(group, folder, batch):
    model, sharder = nn.Sequential(managed(device="meta")), ManagedCollisionEmbeddingBagCollectionSharder()
    plan = construct_module_sharding_plan(model[0], dict.fromkeys(SIZES, row_wise()), sharder, 2, 2, "cpu")
    env = ShardingEnv.from_process_group(group)
    model = DistributedModelParallel(model, env, torch.device("cpu"), ShardingPlan({"0": plan}), [sharder])
    # TorchRec cannot reset an evicted row under its dense kernel, and the rows' values do not matter here.
    with torch.no_grad(), mock.patch.object(model.module[0], "_evict"):
        model(batch)[0].values()  # which admits the ids
        output = model.eval()(batch)[0].values()
    dcp.save(model.state_dict(), checkpoint_id=folder, process_group=group)
    return output


@pytest.mark.slow
def test_a_sharded_jobs_checkpoint_moves(ranks, tmp_path):
    ids = torch.randint(2**63 - 1, (100,), generator=torch.Generator().manual_seed(0))
    batch = batch_of(ids, ids[:15])
    # Once sharded, TorchRec would divide a mean by the batch's weights.
    batch = torchrec.KeyedJaggedTensor(KEYS, batch.values(), lengths=batch.lengths())
    expected = ranks(2, save_a_sharded_job, tmp_path, batch)[0]
    theirs = nn.Sequential(managed())
    state = theirs.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    theirs.load_state_dict(state)
    ours = de.shard(de.from_torchrec(theirs), device="cpu").eval()
    torch.testing.assert_close(ours(batch)[0].values(), expected)


def test_a_reset_forgets_the_ids():
    ours = de.from_torchrec(train(managed()))
    ours._embedding_module.reset_parameters()
    assert de.shard(ours, device="cpu")._embedding_module.stats()["rows_held"] == 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_new_ids_start_in_torchrecs_range(device):
    ours = de.shard(de.from_torchrec(managed("sequence", device=device)), device="cpu")
    assert ours._embedding_collection.stats()["rows_held"] == 0
    largest = ours(batch_of(POOL, POOL))[0]["user"].values().abs().max()
    assert 0.99 < largest * SIZES["user"] ** 0.5 <= 1


def test_half_precision_rows_are_kept():
    theirs = train(managed()).half()
    ours = de.shard(de.from_torchrec(copy.deepcopy(theirs)), device="cpu")
    ids = held_ids(theirs)["user"]
    rows = theirs._managed_collision_collection(batch_of(ids, ids))["user"].values()[: len(ids)]
    expected = theirs._embedding_module.embedding_bags["user"].weight[rows]
    assert ours._embedding_module.configs[0].dtype == torch.float16
    assert de.read_rows(ours, "user", ids).equal(expected.float())


def test_the_advice_for_another_policy_keeps_the_rows():
    theirs = train(managed(policy=mc.DistanceLFU_EvictionPolicy))
    with pytest.raises(ValueError, match=r"DistanceLFU_EvictionPolicy is not supported.*strict=False"):
        de.from_torchrec(theirs)
    rebuilt = managed(policy=mc.LFU_EvictionPolicy).eval()
    rebuilt.load_state_dict(theirs.state_dict(), strict=False)
    assert_same_rows(de.shard(de.from_torchrec(rebuilt), device="cpu"), theirs)


def changed(change):
    model = managed()
    change(model, model._managed_collision_collection._managed_collision_modules)
    return model


def held_twice(part):
    model = managed()
    return nn.ModuleList([model, model.get_submodule(part)])


def crowd(model, _):
    ids = torch.arange(5000)
    model(batch_of(ids[buckets_of(ids, 1000) == 3][:126], ids[:1]))


def read_one_feature_twice(model, _):
    model._embedding_module.embedding_bag_configs()[0].feature_names.append("item")


def tie(model, _):
    model._embedding_module.embedding_bags["item"].weight = model._embedding_module.embedding_bags[
        "user"
    ].weight


class OwnMap(mc.MCHManagedCollisionModule):
    pass


class OwnCollection(ManagedCollisionEmbeddingBagCollection):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: managed(return_remapped_features=True), "return_remapped_features=True"),
        (lambda: managed("sequence", need_indices=True), "need_indices=True"),
        (lambda: managed(id_map={"input_hash_func": torch.remainder}), "table 'user': input_hash_func"),
        (lambda: managed(id_map={"output_global_offset": 5}), "output_global_offset"),
        (lambda: managed(policy=lambda: mc.LFU_EvictionPolicy(mc.average_threshold_filter)), "threshold"),
        (lambda: managed(policy=lambda: mc.LRU_EvictionPolicy(-1.0)), "decay_exponent=-1.0"),
        (lambda: managed(table={"init_fn": nn.init.ones_}), "init_fn cannot fill a dynamic table"),
        (lambda: changed(lambda _, maps: setattr(maps["item"], "__class__", OwnMap)), "'item': OwnMap"),
        (
            lambda: changed(lambda model, _: setattr(model, "__class__", OwnCollection)),
            "OwnCollection is not",
        ),
        (lambda: changed(lambda _, maps: maps["item"].register_forward_hook(print)), "hooks"),
        (lambda: changed(lambda _, maps: maps.update({"user": maps.pop("user")})), "list them as the tables"),
        (lambda: changed(read_one_feature_twice), "read one feature"),
        (lambda: changed(tie), "share a weight"),
        (lambda: changed(crowd), "1 of its ids find no room"),
        (
            lambda: held_twice("_embedding_module"),
            "2.1 is also a part of the managed-collision collection 2.0",
        ),
        (lambda: held_twice("_managed_collision_collection"), "2.1 is also a part"),
    ],
)
def test_what_cannot_be_kept_raises_and_changes_nothing(make, message):
    fine = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(5, 8, "day")])
    model = nn.ModuleList([fine, train(managed(), steps=1), make()])
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        de.from_torchrec(model)
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
