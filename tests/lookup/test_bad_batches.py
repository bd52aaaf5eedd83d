"""Odd batches give the clean result; bad ones raise on every rank, change no row, and the job goes on."""

import copy
import gc

import pytest
import torch

import distembed as de
from tests.support.batches import bags, one_hot
from tests.support.simulated import simulate

IDS, LENGTHS = torch.tensor([1, 2, 9, 0, 4, 4]), torch.tensor([2, 1, 0, 3])
WEIGHTS = torch.tensor([1.0, 2, 3, 4, 5, 6])


def batch(keys=("a", "b"), values=IDS, weights=WEIGHTS, lengths=LENGTHS, **more):
    return de.KeyedJaggedTensor(list(keys), values, weights, lengths, **more)


def variable(inverse, keys="ab", strides=((3,), (1,))):
    inverse_indices = inverse and (list(keys), torch.tensor(inverse))
    return batch(stride_per_key_per_rank=[list(each) for each in strides], inverse_indices=inverse_indices)


def with_id(value):
    return batch(values=torch.tensor([1, 2, 9, 0, value, 4]))


BAD = {
    "missing key": (lambda: batch("ac"), "'b' of table 'b' is missing"),
    "duplicate key": (lambda: batch("abab"), "key 'a' appears 2 times"),
    "id = rows": (lambda: with_id(5), "feature 'b': id 5 .* table 'b', expected 0 <= id < 5"),
    "id -1": (lambda: with_id(-1), "id -1 is out of range"),
    "id that wraps in int32": (lambda: with_id(2**32 + 2), "id 4294967298 is out of range"),
    "lengths too short": (lambda: batch(lengths=torch.tensor([2, 1, 0, 2])), "add up to 5, but there are 6"),
    "lengths too long": (lambda: batch(lengths=torch.tensor([2, 1, 1, 3])), "add up to 7"),
    "negative length": (lambda: batch(lengths=torch.tensor([4, -1, 0, 3])), "'a': bag 1 has length -1"),
    "lengths that wrap": (
        lambda: batch(lengths=torch.tensor([2**63 - 1, 2**63 - 1, 2, 6])),
        "bag 0 has length",
    ),
    "odd number of bags": (lambda: batch(lengths=torch.tensor([2, 1, 3])), "3 bags for 2 keys"),
    "offsets not from 0": (lambda: batch(lengths=None, offsets=torch.tensor([1, 2, 3, 3, 6])), "start at 1"),
    "falling offsets": (lambda: batch(lengths=None, offsets=torch.tensor([0, 4, 3, 3, 6])), "length -1"),
    "no lengths": (lambda: batch(lengths=None), "expected a tensor"),
    "float ids": (lambda: batch(values=IDS + 0.7), "ids are torch.float32"),
    "float lengths": (lambda: batch(lengths=LENGTHS.float()), "lengths are torch.float32"),
    "2-D ids": (lambda: batch(values=IDS.view(2, 3)), r"shape \(2, 3\)"),
    "ids elsewhere": (lambda: batch(values=IDS.to("meta")), "ids are on meta"),
    "short weights": (lambda: batch(weights=WEIGHTS[:5]), "5 weights for 6 ids"),
    "no weights": (lambda: batch(weights=None), "has no weights"),
    "not a batch": (lambda: {"a": IDS}, "is a dict"),
    "inverse index too high": (lambda: variable([[0, 2], [0, 1]]), "'b': inverse index 1"),
    "inverse key missing": (lambda: variable([[0, 2]], "a"), "missing from inverse_indices"),
    "no inverse indices": (lambda: variable(None), "needs inverse_indices"),
    "strides that do not add up": (lambda: variable([[0], [0]], strides=[[3], [2]]), "add up to the 4 bags"),
}


def build(group=None, kind="table_wise", device="cpu", **options):
    tables = [de.EmbeddingBagConfig(10, 4, "a"), de.EmbeddingBagConfig(5, 3, "b", pooling="MEAN")]
    model = de.EmbeddingBagCollection(tables, is_weighted=True, device=device, seed=0)
    if kind is None:
        return model, torch.optim.SGD(model.parameters(), lr=0.5)
    strategy = {"b": "gather"} if kind == "column_wise" else None
    plan = de.plan(
        model,
        de.Topology(group.size() if group else 1),
        sharding=dict.fromkeys("ab", kind),
        strategy=strategy,
    )
    model = de.shard(model, plan, group=group, device=device, **options)
    return model, de.optim.SGD(model, lr=0.5)


def step(model, optimizer, features):
    out = model(features).values()
    out.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return out.detach()


def survive(group, kind, options, early=False):
    """The last rank alone has each bad batch, first on a fresh model and then after good batches."""
    culprit = group is None or group.rank() == group.size() - 1
    for make, message in BAD.values():
        (model, optimizer), (clean, clean_optimizer) = build(group, kind, **options), build(group, kind)
        for _ in range(2):
            features = make() if culprit else batch()
            features = model.prefetch(features) if early else features
            with pytest.raises(de.InputError, match=message):
                step(model, optimizer, features)
            assert torch.equal(step(model, optimizer, batch()), step(clean, clean_optimizer, batch()))
        torch.testing.assert_close(de.full_state_dict(model), de.full_state_dict(clean), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [None, "table_wise"])
def test_bad_batches_in_one_process(kind):
    survive(None, kind, {})


def test_bad_batches_under_int32_and_prefetch():
    survive(None, "table_wise", {"index_dtype": torch.int32}, early=True)


@pytest.mark.parametrize(
    ("kind", "early"), [("row_wise", False), ("column_wise", True), ("data_parallel", False)]
)
def test_a_bad_batch_on_one_real_rank_raises_on_all(ranks, kind, early):
    ranks(2, survive, kind, {"index_dtype": torch.int32}, early)


@pytest.mark.parametrize(
    "case", ["id = rows", "id that wraps in int32", "lengths too long", "lengths that wrap"]
)
def test_each_backend_finds_faults_where_a_gpu_would_report_them(backend, case):
    """A single GPU's training forward does not wait for its verdict, so `step` raises."""
    model, optimizer = build(device=backend, index_dtype=torch.int32)
    model._lookup.defers_checks = True
    before, (make, message) = de.full_state_dict(model), BAD[case]
    model(make().to(backend)).values().sum().backward()
    with pytest.raises(de.InputError, match=message):
        optimizer.step()
    optimizer.step()
    torch.testing.assert_close(de.full_state_dict(model), before, atol=0, rtol=0)
    with torch.no_grad(), pytest.raises(de.InputError, match=message):
        model(make().to(backend))
    model(make().to(backend))  # no backward follows, so a later forward reports it
    with torch.no_grad(), pytest.raises(de.InputError, match="earlier forward"):
        model(batch().to(backend))
    with pytest.raises(de.InputError, match=message):
        model.eval()(make().to(backend))
    step(model.train(), optimizer, batch().to(backend))
    assert torch.equal(
        copy.deepcopy(model)(batch().to(backend)).values(), model(batch().to(backend)).values()
    )


def test_a_forward_that_no_step_can_follow_is_checked_at_once():
    """As in a script that predicts, and has left out both `eval()` and `no_grad()`."""
    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(4, 2, "a")]), device="cpu")
    model._lookup.defers_checks = True
    with pytest.raises(de.InputError, match="id 4 is out of range"):
        model(bags(a=[[4]]))


@pytest.mark.parametrize("bad", [True, False])
def test_a_fault_that_no_later_call_has_raised_is_logged_at_the_end(bad, caplog):
    model, optimizer = build()
    model._lookup.defers_checks = True
    model(BAD["id = rows"][0]() if bad else batch())
    del model, optimizer
    gc.collect()
    assert ("out of range" in caplog.text) == bad


def odd_batches():
    spaced = [torch.stack([tensor, tensor], 1)[:, 0] for tensor in (IDS, WEIGHTS, LENGTHS)]
    yield batch(values=spaced[0], weights=spaced[1], lengths=spaced[2])
    yield batch(values=torch.cat([IDS, IDS])[6:], weights=WEIGHTS.double())
    yield batch(values=IDS.int(), lengths=LENGTHS.int())
    yield batch(values=IDS.to(torch.uint8), lengths=LENGTHS.to(torch.int16), weights=WEIGHTS.bfloat16())
    yield batch(lengths=None, offsets=torch.tensor([0, 2, 3, 3, 6], dtype=torch.int32))
    yield bags(WEIGHTS.roll(3), b=[[], [0, 4, 4]], a=[[1, 2], [9]])
    yield bags(torch.cat([WEIGHTS[:1], WEIGHTS]), extra=[[-77], []], a=[[1, 2], [9]], b=[[], [0, 4, 4]])


def same_as_clean(group, kind):
    (model, optimizer), (clean, clean_optimizer) = build(group, kind), build(group, kind)
    for features in odd_batches():
        features = features if group.rank() == 0 else batch()
        before = copy.deepcopy(features)
        assert torch.equal(step(model, optimizer, features), step(clean, clean_optimizer, batch()))
        assert torch.equal(features.values(), before.values()) and torch.equal(
            features.weights(), before.weights()
        )


@pytest.mark.parametrize(
    ("world", "kind"), [(1, None), (1, "table_wise"), (2, "row_wise"), (2, "table_wise")]
)
def test_odd_batches_on_one_rank_equal_clean_ones(ranks, world, kind):
    ranks(world, same_as_clean, kind)


def skip(group, kind):
    (model, optimizer), (clean, clean_optimizer) = build(group, kind, out_of_range="skip"), build(group, kind)
    # In a mean the bad id still counts, as an id of weight zero does.
    nothing = batch(weights=WEIGHTS * torch.tensor([1, 1, 1, 1, 0, 1]))
    for bad in (5, -1, 2**40):
        torch.testing.assert_close(
            step(model, optimizer, with_id(bad)), step(clean, clean_optimizer, nothing)
        )
    with pytest.raises(de.InputError, match="add up"):
        model(BAD["lengths too long"][0]())
    return model.stats()["skipped_ids"]


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_skipped_ids_add_nothing_and_are_counted_once(world, kind):
    assert simulate(world, skip, kind) == [3] * world


def sequences(group):
    model = de.EmbeddingCollection([de.EmbeddingConfig(10, 4, "a")], seed=0)
    table = model.embeddings["a"].weight.detach()
    plan = de.plan(model, de.Topology(group.size()), sharding={"a": "row_wise"})
    with pytest.raises(de.InputError, match="id 10 "):
        de.shard(model, plan, group=group, device="cpu")(one_hot(a=[10 if group.rank() == 0 else 1]))
    skipping = de.shard(model, plan, group=group, device="cpu", out_of_range="skip")
    assert torch.equal(skipping(one_hot(a=[9, 10]))["a"].values(), torch.stack([table[9], 0 * table[0]]))


@pytest.mark.parametrize("world", [1, 2])
def test_bad_ids_in_sequences(world):
    simulate(world, sequences)


def grad_modes(group):
    model, optimizer = build(group)
    with torch.set_grad_enabled(group.rank() == 0), pytest.raises(de.InputError, match="no_grad"):
        model(batch())
    others = [de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 4, key)]) for key in "ab"]
    others = [
        de.shard(
            other,
            de.plan(other, de.Topology(2), sharding={other.configs[0].name: "row_wise"}),
            group=group,
            device="cpu",
        )
        for other in others
    ]
    with pytest.raises(de.InputError, match="collection to call"):
        others[group.rank()](batch())
    # Only one rank's weights need a gradient; the other still takes part in finding it.
    weights = WEIGHTS.clone().requires_grad_(group.rank() == 0)
    step(model, optimizer, batch(weights=weights))
    return weights.grad


def test_ranks_that_differ_in_what_needs_a_gradient():
    weights = WEIGHTS.clone().requires_grad_()
    step(*build(kind=None), batch(weights=weights))
    torch.testing.assert_close(simulate(2, grad_modes), [weights.grad, None])


def test_buffers_may_be_refilled_before_the_step():
    (model, optimizer), (clean, clean_optimizer) = build(), build()
    ids, weights, grad = IDS.clone(), WEIGHTS.clone(), torch.ones(2, 7)
    model(batch(values=ids, weights=weights)).values().backward(grad)
    for tensor in (ids, weights, grad):
        tensor.zero_()
    optimizer.step()
    step(clean, clean_optimizer, batch())
    torch.testing.assert_close(de.full_state_dict(model), de.full_state_dict(clean), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_empty_batch_may_have_the_default_dtype(dtype):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(5, 3, "a", feature_names=["a"])])
    nothing = torch.tensor([], dtype=dtype)
    assert model(de.KeyedJaggedTensor(["a"], nothing, lengths=nothing)).values().shape == (0, 3)
