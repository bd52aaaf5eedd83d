"""Keep masks, and quantising straight from a checkpoint."""

import pytest
import torch

import distembed as de
from tests.support.serving import Dlrm, bag_configs, bags, batch, masks


def kept(mask):
    return mask.nonzero()[:, 0].tolist()


def test_the_longest_rows_are_kept(monkeypatch):
    monkeypatch.setattr("distembed.inference.encoding.CHUNK_ELEMENTS", 50)
    model = bags()
    found = de.keep_masks(model, 0.25)
    assert list(found) == ["users", "items", "tags", "tastes"]
    for name, count in ("users", 6), ("items", 10), ("tags", 1):
        assert kept(found[name]) == sorted(model.tables[name].weight.norm(dim=1).topk(count).indices.tolist())


@pytest.mark.parametrize(("ratio", "count"), [(0, 0), (0.07, 7), (0.071, 8), (1, 100)])
def test_of_equal_rows_the_first_are_kept(ratio, count):
    model = de.EmbeddingCollection([de.EmbeddingConfig(100, 4, "t", weight_init_min=1, weight_init_max=1)])
    assert kept(de.keep_masks(model, {"t": ratio})["t"]) == list(range(count))


def train(model, optimizer):
    """Rows 30, 5 and 17 of `items` get gradients of 3, 2 and 1."""
    ids, lengths = torch.tensor([30, 30, 30, 5, 5, 17]), torch.tensor([0] * 6 + [1] * 6 + [0] * 12)
    model(
        de.KeyedJaggedTensor(["user", "item", "history", "tag"], ids, lengths=lengths)
    ).values().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_a_torch_optimizer_ranks_rows_by_their_gradients(kind):
    model = bags()
    train(model, optimizer := kind(model.parameters()))
    assert kept(de.keep_masks(model, {"items": 0.05}, by=optimizer)["items"]) == [5, 30]


def rank_by_state(group, kind, name, path):
    model = bags(device="meta")
    model = de.shard(model, de.plan(model, de.Topology(2), sharding={"items": kind}), group=group)
    train(model, optimizer := getattr(de.optim, name)(model, lr=0.1))
    de.save(path, model, optimizer)
    return [kept(de.keep_masks(model, {"items": 0.05}, by=by)["items"]) for by in ("optimizer", optimizer)]


@pytest.mark.parametrize(("kind", "name"), [("row_wise", "RowWiseAdagrad"), ("column_wise", "Adam")])
def test_sharded_state_and_its_checkpoint_rank_rows_alike(ranks, tmp_path, kind, name):
    assert ranks(2, rank_by_state, kind, name, tmp_path / "saved") == [[[5, 30]] * 2] * 2
    found = de.keep_masks(bags(device="meta"), {"items": 0.05}, by="optimizer", checkpoint=tmp_path / "saved")
    assert kept(found["items"]) == [5, 30]


def test_what_cannot_rank_rows_is_refused():
    model = bags()
    with pytest.raises(ValueError, match="ratio to keep is 50"):
        de.keep_masks(model, 50)
    with pytest.raises(ValueError, match="ratio names table 'item'"):
        de.keep_masks(model, {"item": 0.5})
    with pytest.raises(ValueError, match="by is 'size'"):
        de.keep_masks(model, 0.5, by="size")
    with pytest.raises(ValueError, match="holds no optimizer state"):
        de.keep_masks(model, 0.5, by="optimizer")
    with pytest.raises(ValueError, match=r"SGD holds \[\]"):
        de.keep_masks(model, 0.5, by=torch.optim.SGD(model.parameters()))
    model.tables["items"].weight.data[3, 0] = torch.nan
    with pytest.raises(ValueError, match="'items': row 3 scores NaN"):
        de.keep_masks(model, 0.5)


@pytest.mark.parametrize("dense_device", ["cpu", "meta"])
def test_a_checkpoint_quantises_as_its_model_does(tmp_path, dense_device):
    trained = de.shard(Dlrm(device="meta"))
    de.save(tmp_path / "saved", trained)
    with torch.device(dense_device):
        empty = Dlrm(device="meta")
    small = de.quantize(empty, de.DataType.INT4, keep=masks(), checkpoint=tmp_path / "saved")
    arguments = torch.ones(5, 3), batch(5)
    assert torch.equal(small(*arguments), de.quantize(trained, de.DataType.INT4, keep=masks())(*arguments))
    assert not small(*arguments).requires_grad


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    de.save(tmp_path / "saved", de.shard(Dlrm(device="meta")))
    configs = bag_configs()
    with pytest.raises(de.CheckpointError, match=r"(?s)does not suit the model.*bottom\.weight"):
        de.quantize(de.EmbeddingBagCollection(configs, device="meta"), checkpoint=tmp_path / "saved")
    configs[1].num_embeddings = 41
    with pytest.raises(de.CheckpointError, match=r"'items' is \(40, 13\) .* expected \(41, 13\)"):
        de.quantize(de.EmbeddingBagCollection(configs, device="meta"), checkpoint=tmp_path / "saved")


def pruned(remap, seed, keep):
    configs = [de.EmbeddingBagConfig(12, 4, name, feature_names=[name]) for name in "ab"]
    mask = torch.zeros(12, dtype=torch.bool).index_fill(0, torch.tensor(keep), True)
    return de.quantize(
        de.EmbeddingBagCollection(configs, seed=seed), keep={"a": mask, "b": ~mask}, remap=remap
    )


def changed_maps(maps):
    """Every map that differs from a sound one in one entry, by a value that is just wrong or far off."""
    for at in range(maps.numel()):
        if maps.dim() == 2 and at % 2 == 0:  # an id, which only counts in a slot that is taken
            values = (-1, 12, 2**31 - 1) if maps[at // 2, 1] >= 0 else ()
        else:
            values = -2, -1, 0, 3, 4, 8, 2**31 - 1
        for value in values:
            if maps.view(-1)[at] != value:
                yield maps.flatten().index_fill(0, torch.tensor(at), value).view_as(maps)
    yield from (maps.float(), maps.long() + 2**32, maps[1:], maps.roll(3, 0))


@pytest.mark.parametrize("remap", ["array", "hash"])
def test_a_state_with_an_unsound_remap_is_refused_and_changes_nothing(remap):
    source, target = pruned(remap, 1, [1, 4, 5, 11]), pruned(remap, 2, [0, 2, 3, 7])
    ids = de.KeyedJaggedTensor(
        ["a", "b"], torch.arange(12).repeat(2), lengths=torch.ones(24, dtype=torch.int64)
    )
    state, before = source.state_dict(), target(ids).values()
    for maps in changed_maps(state["banks.0.remap.maps"]):
        with pytest.raises(de.CheckpointError, match=r"remap\.maps"):
            target.load_state_dict(state | {"banks.0.remap.maps": maps})
    with pytest.raises(de.CheckpointError, match="other tables"):
        target.load_state_dict(pruned(remap, 1, [1, 4, 5]).state_dict())
    assert torch.equal(target(ids).values(), before)
    target.load_state_dict(state)
    assert torch.equal(target(ids).values(), source(ids).values())
