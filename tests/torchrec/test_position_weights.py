"""A converted position-weighted collection equals TorchRec's."""

import copy
import pickle

import onnxruntime
import pytest
import torch
import torchrec
from torch.nn.parallel import DistributedDataParallel
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import distembed as de
from tests.support.batches import bags
from tests.support.simulated import simulate

KEYS = ["tag", "unread", "history", "item"]
FORMS = ["modules", "collection"]


def build(form, device=None):
    """The collection form has no weights for `tag`."""
    torch.manual_seed(0)
    tables = [
        torchrec.EmbeddingBagConfig(20, 8, "goods", feature_names=["item", "history"], need_pos=True),
        torchrec.EmbeddingBagConfig(20, 4, "tags", feature_names=["tag"]),
    ]
    if form == "modules":
        lengths = {"item": 4, "history": 6, "tag": 5}
        processors = {key: PositionWeightedModule(length, device) for key, length in lengths.items()}
    else:
        processors = PositionWeightedModuleCollection({"item": 4, "history": 6}, device)
    model = FeatureProcessedEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables, True, device), processors
    )
    for weight in model._feature_processors.parameters():
        torch.nn.init.uniform_(weight, 0.5, 2)
    return model


def draw(seed, size=5):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (len(KEYS) * size,), generator=generator, dtype=torch.int32)
    ids = torch.randint(20, (int(lengths.sum()),), generator=generator)
    cuts = {"lengths": lengths} if seed % 2 else {"offsets": torch.cat([ids.new_zeros(1), lengths.cumsum(0)])}
    return torchrec.KeyedJaggedTensor(KEYS, ids, torch.rand(len(ids), generator=generator), **cuts)


def loss_of(pooled):
    return pooled.values().sin().sum()


@pytest.mark.parametrize("form", FORMS)
def test_results_gradients_and_keys_stay(form):
    theirs, given = build(form), build(form)
    parameters = list(given.parameters())
    ours = de.from_torchrec(torch.nn.Sequential(given))[0]
    assert not any(type(each).__module__.startswith("torchrec") for each in ours.modules())
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for seed in range(2):
        found, expected = ours(draw(seed)), theirs(draw(seed))
        torch.testing.assert_close(found.to_dict(), expected.to_dict())
        loss_of(found).backward()
        loss_of(expected).backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    assert ours(draw(1, size=0)).values().shape == (0, 20)


def train(group, form):
    model = de.from_torchrec(build(form))
    plan = de.plan(model, de.Topology(2), sharding={"goods": "row_wise", "tags": "column_wise"})
    model = DistributedDataParallel(de.shard(model, plan, group=group, device="cpu"), process_group=group)
    optimizer = de.optim.Combined(de.optim.SGD(model, lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1))
    for batch in de.pipeline(model, [draw(2 * step + group.rank()) for step in range(3)]):
        loss_of(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return de.full_state_dict(model.module)


@pytest.mark.parametrize("form", [pytest.param("modules", marks=pytest.mark.slow), "collection"])
def test_two_ranks_train_as_torchrec_does_in_one_process(ranks, form):
    theirs = build(form)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for step in range(3):
        (sum(loss_of(theirs(draw(2 * step + rank))) for rank in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for state in ranks(2, train, form):
        torch.testing.assert_close(dict(state), dict(theirs.state_dict()), atol=1e-4, rtol=1e-4)


def test_a_variable_batch_equals_its_samples():
    variable = de.KeyedJaggedTensor(
        ["item", "history", "tag"],
        torch.tensor([1, 2, 3, 4, 5, 6, 7]),
        lengths=torch.tensor([1, 2, 3, 1]),
        stride_per_key_per_rank=[[2], [1], [1]],
        inverse_indices=(["item", "history", "tag"], torch.tensor([[1, 0], [0, 0], [0, 0]])),
    )
    whole = bags(item=[[2, 3], [1]], history=[[4, 5, 6]] * 2, tag=[[7]] * 2)
    expected = build("collection")(
        torchrec.KeyedJaggedTensor(whole.keys(), whole.values(), lengths=whole.lengths())
    )
    torch.testing.assert_close(de.from_torchrec(build("collection"))(variable).values(), expected.values())


GOOD = {"item": [[1], [2]], "history": [[], [3]], "tag": [[1] * 9, []]}
BAD = {
    r"feature 'item': bag 1 has 6 ids, expected at most 4": bags(**GOOD | {"item": [[1], [2] * 6]}),
    "add up to 3, but there are 9": de.KeyedJaggedTensor(
        list(GOOD), torch.arange(9), lengths=torch.ones(3).int()
    ),
    "has length -4": de.KeyedJaggedTensor(list(GOOD), torch.arange(9), lengths=torch.tensor([-4, 12, 1])),
    "2 bags for 3 keys": de.KeyedJaggedTensor(list(GOOD), torch.arange(2), lengths=torch.ones(2).int()),
    "ids have shape": de.KeyedJaggedTensor(list(GOOD), torch.ones(3, 1).int(), lengths=torch.ones(3).int()),
    "expected integers": de.KeyedJaggedTensor(list(GOOD), torch.ones(3), lengths=torch.ones(3).int()),
    "expected a KeyedJaggedTensor": GOOD,
}


def refuse(group):
    model = de.shard(de.from_torchrec(build("collection")), group=group, device="cpu")
    for message, batch in BAD.items():
        with pytest.raises(de.InputError, match=message):
            model(batch if group.rank() else bags(**GOOD))


def test_a_bag_that_is_too_long_or_malformed_raises_on_every_rank():
    simulate(2, refuse)


def test_skipping_drops_the_ids_past_the_last_position():
    model = de.shard(de.from_torchrec(build("collection")), device="cpu", out_of_range="skip")
    found, expected = (model(bags(**GOOD | {"item": [[1], [2] * count]})) for count in (6, 4))
    assert (
        torch.equal(found.values(), expected.values())
        and model._embedding_bag_collection.stats()["skipped_ids"] == 2
    )


@pytest.mark.parametrize("form", FORMS)
def test_weights_on_the_meta_device_become_ones(form):
    model = de.shard(de.from_torchrec(build(form, torch.device("meta"))), device="cpu")
    weights = list(model._feature_processors.parameters())
    assert weights and all(each.requires_grad and each.tolist() == [1] * len(each) for each in weights)
    assert model(draw(0)).values().isfinite().all()


def test_positions_that_come_as_weights_are_refused():
    theirs = build("collection")
    theirs._feature_processors.pre_process_input(draw(0))
    with pytest.raises(ValueError, match="pre_process_input has been called"):
        de.from_torchrec(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_compiled_copied_quantised_and_exported(form, tmp_path):
    theirs, ours = build(form), de.shard(de.from_torchrec(build(form)), device="cpu")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    copies = [
        compiled,
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        de.quantize(ours, de.DataType.FP32),
    ]

    def own(batch):
        return de.KeyedJaggedTensor(KEYS, batch.values(), lengths=batch.lengths())

    for name in "model.pt2", "model.onnx":
        de.export(ours, (own(draw(1)),), tmp_path / name)
    exported, session = (
        torch.export.load(tmp_path / "model.pt2").module(),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    for batch in draw(3), draw(5, size=1), draw(7, size=9):
        expected, plain = theirs(batch).values(), (batch.values(), batch.lengths())
        feeds = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), plain, strict=True)}
        found = [*(each(own(batch)).values() for each in copies), exported(plain)]
        for each in [*found, torch.from_numpy(session.run(None, feeds)[0])]:
            torch.testing.assert_close(each, expected)
