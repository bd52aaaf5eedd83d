"""One short training run that either library can make, on any share of the same global batches.

torchrec is not imported here, so ranks that run only our side start quickly.
"""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distembed as de

KEYS = ("item", "history", "user", "tag")
BATCH, STEPS, BAGS = 6, 3, 4
SETTINGS = {
    "SGD": {"lr": 0.02},
    "Adagrad": {"lr": 0.1, "eps": 1e-3},
    "RowWiseAdagrad": {"lr": 0.1, "eps": 1e-3},
}


@dataclass(frozen=True)
class Form:
    sequence: bool = False
    weighted: bool = False
    variable: bool = False


FORMS = {
    "pooled": Form(),
    "weighted": Form(weighted=True),
    "variable": Form(variable=True),
    "variable_weighted": Form(weighted=True, variable=True),
    "sequence": Form(sequence=True),
}


def tables(library, form):
    """Two features share `goods`, two tables read the key `user`, and `tag` is named by its table."""
    shapes = [("goods", 23, 8, ["item", "history"]), ("users", 9, 16, ["user"]), ("taste", 11, 8, ["user"])]
    shapes.append(("tag", 9, 8, []))
    if form.sequence:
        return [library.EmbeddingConfig(rows, 8, name, feature_names=keys) for name, rows, _, keys in shapes]
    configs = [
        library.EmbeddingBagConfig(rows, dim, name, feature_names=keys) for name, rows, dim, keys in shapes
    ]
    if not form.weighted:  # unsharded TorchRec has no weighted MEAN
        configs[0].pooling = configs[3].pooling = library.PoolingType.MEAN
    return configs


def collection(library, form):
    if form.sequence:
        module = library.EmbeddingCollection(tables(library, form))
    else:
        module = library.EmbeddingBagCollection(tables(library, form), form.weighted)
    generator = torch.Generator().manual_seed(0)
    module.load_state_dict(
        {
            key: torch.rand(weight.shape, generator=generator) - 0.5
            for key, weight in module.state_dict().items()
        }
    )
    return module


def batch(library, form, step, samples, weights):
    """Each sample picks one of a key's few bags, so bags repeat. `weights` is [keys, bags, ids]."""
    draw = random.Random(step)
    values, places, lengths, strides, inverse = [], [], [], [], []
    for key, name in enumerate(KEYS):
        rows = 23 if name in ("item", "history") else 9
        bags = [draw.choices(range(rows), k=size) for size in draw.sample(range(5), BAGS)]
        picks = draw.choices(range(BAGS), k=BATCH)[samples]
        sent = sorted(set(picks)) if form.variable else picks
        for bag in sent:
            values += bags[bag]
            places += [(key * BAGS + bag) * weights.shape[2] + place for place in range(len(bags[bag]))]
            lengths.append(len(bags[bag]))
        strides.append([len(sent)])
        inverse.append([sent.index(bag) for bag in picks])
    values, places, lengths, inverse = (
        torch.tensor(numbers, dtype=torch.long) for numbers in (values, places, lengths, inverse)
    )
    return library.KeyedJaggedTensor(
        list(KEYS),
        values,
        weights.flatten()[places] if form.weighted else None,
        lengths,
        stride_per_key_per_rank=strides if form.variable else None,
        inverse_indices=(list(KEYS), inverse) if form.variable else None,
    )


def train(library, form, model, optimizer, samples=slice(None), world=1, weight_gradients=True):
    """This rank's outputs at each step, and its part of the gradient of the per-id weights."""
    weights = torch.linspace(-1, 2, len(KEYS) * BAGS * 4).view(len(KEYS), BAGS, 4)
    weights.requires_grad_(form.weighted and weight_gradients)
    result = {}
    for step in range(STEPS):
        output = model(batch(library, form, step, samples, weights))
        output = output.wait() if hasattr(output, "wait") else output
        if form.sequence:
            blocks = {name: jagged.to_padded_dense(4) for name, jagged in output.items()}
            result |= {f"{step}/{name}/lengths": jagged.lengths().long() for name, jagged in output.items()}
        else:
            blocks = output.to_dict()
        loss = 0
        for name, block in blocks.items():
            target = torch.arange(BATCH * block.shape[1:].numel()).view(BATCH, *block.shape[1:]).sin()
            loss = loss + (block - target[samples]).square().sum()
            result[f"{step}/{name}"] = block.detach()
        (loss * world).backward()  # both libraries average over ranks
        optimizer.step()
        optimizer.zero_grad()
    return {"outputs": result, "gradient": None if weights.grad is None else weights.grad / world}


def merged(shares):
    """What one process would have seen, from each rank's result."""
    gradients = [share["gradient"] for share in shares if share["gradient"] is not None]
    return {
        "outputs": {
            name: torch.cat([share["outputs"][name] for share in shares]) for name in shares[0]["outputs"]
        },
        "gradient": sum(gradients) if gradients else None,
        "tables": shares[0]["tables"],
    }


def shard(model, group, kinds):
    """Shards a model's tables by `kinds` in turn."""
    names = [key.split(".")[-2] for key in model.state_dict() if "embedding" in key]
    sharding = {name: kinds[index % len(kinds)] for index, name in enumerate(names)}
    plan = de.plan(model, de.Topology(dist.get_world_size(group), device_memory=2**30), sharding=sharding)
    return de.shard(model, plan, group=group, device=torch.device("cpu"))


def train_sharded(group, form, rule, kinds):
    """Our side, with uneven batches; of three ranks the second has no samples."""
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    cuts = {1: [0, 6], 2: [0, 4, 6], 3: [0, 5, 5, 6]}[world]
    model = shard(collection(de, FORMS[form]), group, kinds)
    optimizer = getattr(de.optim, rule)(model, **SETTINGS[rule])
    result = train(de, FORMS[form], model, optimizer, slice(*cuts[rank : rank + 2]), world)
    return result | {"tables": de.full_state_dict(model)}


def with_dense_part(sparse):
    return torch.nn.ModuleDict({"sparse": sparse, "dense": torch.nn.Linear(3, 2)})


def train_on_checkpoint(group, source, target):
    """Loads a TorchRec checkpoint shard by shard, trains and saves. Returns the state at both ends."""
    model = with_dense_part(de.EmbeddingBagCollection(tables(de, Form()), device="meta"))
    model = shard(model, group, ["column_wise", "row_wise", "data_parallel", "table_wise"])
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=source, process_group=group)
    model.load_state_dict(state["model"])
    loaded = de.full_state_dict(model)
    train(de, Form(), model["sparse"], de.optim.SGD(model, 0.02))
    dcp.save({"model": model.state_dict()}, checkpoint_id=target, process_group=group)
    return loaded, de.full_state_dict(model)


def shard_and_look_up(group, models, kind, features):
    """Each rank brings a converted managed-collision collection of its own."""
    model = shard(models[dist.get_rank(group)], group, [kind]).eval()
    with torch.no_grad():
        return model(features)[0].values()
