"""`de.Embedding` and `de.from_torch` against torch's own modules."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distembed as de
from tests.modules.any_model.models import Plain, Scaled, sharded, tokens
from tests.support.simulated import simulate


def compare(plain, table, *arguments, weights=None):
    """One step of each with a rate of 1."""
    results = []
    for module, optimizer in (
        (plain, torch.optim.SGD(plain.parameters(), 1)),
        (table, de.optim.SGD(table, 1)),
    ):
        own = None if weights is None else weights.clone().requires_grad_()
        rows = module(*arguments, **({} if own is None else {"per_sample_weights": own}))
        (rows * torch.arange(rows.numel()).view(rows.shape)).sum().backward()
        optimizer.step()
        results.append((rows, own is not None and own.grad, de.full_state_dict(module)))
    torch.testing.assert_close(*results)
    rows.detach_()  # which a view would refuse


@pytest.mark.parametrize("kind", ["table_wise", de.Grid([3], [1], [[0, 0], [0, 0]])])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 1, 5), (0,), (3, 0)])
def test_ids_of_any_shape(shape, padding_idx, kind):
    plain = nn.Embedding.from_pretrained(torch.randn(5, 3), freeze=False, padding_idx=padding_idx)
    ids = torch.randint(5, shape[::-1], dtype=torch.int32).permute(list(range(len(shape)))[::-1])
    compare(plain, sharded(copy.deepcopy(plain), kind=kind), ids)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_each_call_of_a_bag(mode, weighted, form, padding_idx):
    settings = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": form == "last offset"}
    plain = nn.EmbeddingBag.from_pretrained(torch.randn(5, 3), freeze=False, **settings)
    ids, offsets = torch.tensor([2, 2, 1, 2, 4, 1]), torch.tensor([0, 2, 2, 5, 6])
    arguments = {"matrix": [ids.view(3, 2)], "offsets": [ids, offsets[:-1]], "last offset": [ids, offsets]}[
        form
    ]
    weights = torch.rand(arguments[0].shape) if weighted else None
    compare(plain, sharded(copy.deepcopy(plain)), *arguments, weights=weights)


def test_a_new_table_is_as_torchs():
    table = de.Embedding(500, 40, padding_idx=-2, name="t")
    assert isinstance(table, nn.Embedding) and list(table.state_dict()) == ["weight"]
    assert table.padding_idx == 498 and not table.weight[498].any()
    assert table.weight.std().item() == pytest.approx(1, abs=0.02) and table.weight.abs().max() > 3.5
    narrow = de.Embedding(500, 40, name="t", weight_init_min=0.5, weight_init_max=0.75)
    assert 0.5 <= narrow.weight.min() < narrow.weight.max() <= 0.75
    given = de.Embedding.from_pretrained(table.weight.detach(), name="t")
    assert torch.equal(given(tokens()), table(tokens())) and not given.weight.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_come_in_the_tables_dtype(dtype):
    built, cast = de.Embedding(20, 4, name="t", dtype=dtype), de.Embedding(20, 4, name="t").to(dtype)
    for table in (built, cast):
        expected = table.weight[tokens()]
        for each in (table, de.shard(table, device="cpu")):
            torch.testing.assert_close(each(tokens()), expected, rtol=0, atol=0)
            assert each.weight.dtype == each.state_dict()["weight"].dtype == dtype
    chosen, late = de.Embedding(20, 4, name="t", output_dtype=dtype), de.Embedding(20, 4, name="t")
    for table in (de.shard(chosen, device="cpu"), de.shard(late, device="cpu").to(dtype)):
        assert (table(tokens()).dtype, table.state_dict()["weight"].dtype) == (dtype, torch.float32)


def test_a_dynamic_table_takes_any_id_and_pads_with_zeros():
    def build():
        return de.shard(de.Embedding(128, 4, -1, name="t", dynamic=de.Dynamic(), seed=1), device="cpu")

    table, ids = build(), torch.tensor([[2**60, -1], [-5, 2**60]])
    optimizer, first = de.optim.SGD(table, 0.5), table(ids)
    first.sum().backward()
    optimizer.step()
    torch.testing.assert_close(table(ids), first - torch.tensor([[1.0, 0.0], [0.5, 1.0]]).unsqueeze(2))
    assert first[0, 0].all() and not first[0, 1].any()
    de.load_full_state_dict(other := build(), de.full_state_dict(table))
    assert torch.equal(other(ids), table(ids))


def test_bad_input_is_refused_and_changes_nothing():
    table = de.Embedding(20, 4, name="t")
    for each in (table, de.shard(table, device="cpu")):
        for bad in (20, -1):
            with pytest.raises(de.InputError, match=f"id {bad} is out of range for table 't'"):
                each(torch.tensor([[3, bad]]))
    bags = sharded(nn.EmbeddingBag(20, 4, mode="mean", padding_idx=0))
    for call, message in [
        (lambda: each(torch.ones(2)), "expected integers"),
        (lambda: each([1, 2]), "are a list"),
        (lambda: de.from_torch(nn.EmbeddingBag(5, 2))(torch.tensor([[7]])), "id 7 is out of range"),
        (lambda: bags(torch.tensor([1, 2])), "1-D ids with 1-D offsets"),
        (lambda: bags(torch.tensor([1, 2]), torch.tensor([0, 7])), "has length"),
        (lambda: bags(tokens(), per_sample_weights=torch.ones(2, 5)), 'need mode="sum"'),
    ]:
        with pytest.raises(de.InputError, match=message):
            call()
    for assign in (
        lambda: setattr(each, "weight", nn.Parameter(torch.ones(20, 4))),
        lambda: delattr(each, "weight"),
    ):
        with pytest.raises(RuntimeError, match="cannot be replaced"):
            assign()
    assert torch.equal(each(tokens()), table(tokens()))


def prefetched(group):
    table, ids = de.Embedding(20, 4, 0, name="t", seed=0), tokens(group.rank())
    expected, table = table(ids), sharded(table, group)
    return torch.equal(table(table.prefetch(ids)), expected)


def test_a_call_can_be_prefetched():
    assert simulate(2, prefetched) == [True, True]


def test_conversion_keeps_parameters_keys_hooks_and_the_generator():
    model, calls = Plain(), []
    model.words.register_forward_hook(lambda *_: calls.append(1))
    model.tags.requires_grad_(False)
    before, expected, state = dict(model.named_parameters()), model(tokens()), torch.get_rng_state()
    assert de.from_torch(model) is model and de.from_torch(model) is model
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(model(tokens()), expected)
    assert all(each is before[name] for name, each in model.named_parameters())
    assert isinstance(model.inner["places"], Scaled) and isinstance(model.words, de.Embedding)
    assert list(de.plan(model).placements) == ["words", "inner_words", "inner_places", "tags", "sums"]
    model = de.shard(model, device="cpu")
    torch.testing.assert_close(model(tokens()), expected)
    assert [name for name, _ in model.named_parameters()] == list(before)
    assert list(model.state_dict()) == list(Plain().state_dict())
    assert len(calls) == 3 and not model.tags.weight.requires_grad


def test_small_tables_stay_in_the_dense_part():
    model = de.from_torch(Plain(), min_rows=25)
    assert list(de.plan(model).placements) == ["tags", "sums"] and type(model.words) is nn.Embedding


def test_a_resized_table_is_sharded_at_its_new_size():
    table = de.from_torch(nn.Embedding(5, 4))
    table.weight.data, table.num_embeddings = torch.rand(20, 4), 20  # as `resize_token_embeddings` does
    assert torch.equal(de.shard(table, device="cpu")(tokens()), table.weight[tokens()])


@pytest.mark.parametrize("change", [{"mode": "sum"}, {"padding_idx": 1}])
def test_a_bags_settings_count_until_shard_and_are_then_fixed(change):
    plain = nn.EmbeddingBag(20, 4, mode="mean")
    table, ((name, value),) = de.from_torch(copy.deepcopy(plain)), change.items()
    before = getattr(plain, name)
    for each in (plain, table):
        setattr(each, name, value)
    table = de.shard(table, device="cpu")
    for setting, other in (name, before), ("max_norm", 1.0), ("output_dtype", torch.float16):
        with pytest.raises(RuntimeError, match=f"its {setting} is fixed"):
            setattr(table, setting, other)
    torch.testing.assert_close(table(tokens()), plain(tokens()))


def test_narrow_ids_are_not_taken_for_a_padding_that_they_cannot_hold():
    zero = torch.zeros(1, 1, dtype=torch.uint8)
    for plain in nn.Embedding(257, 4, 256), nn.EmbeddingBag(257, 4, padding_idx=256):
        table = sharded(copy.deepcopy(plain))
        optimizer = de.optim.SGD(table, 1)
        table(zero).sum().backward()
        optimizer.step()
        torch.testing.assert_close(table(zero.long()), plain(zero.long()) - 1)
    dynamic = de.shard(de.Embedding(8, 4, -(2**63), name="t", dynamic=de.Dynamic()), device="cpu")
    assert dynamic(zero.int()).all()


class ReadsItsWeight(nn.Embedding):
    def forward(self, count):
        return self.weight[:count]


def tied_to_linear(model, view=False):
    model.head = nn.Linear(4, 20)
    model.head.weight = nn.Parameter(model.words.weight.detach()) if view else model.words.weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tied_to_linear, "words: its weight is tied to head.weight.*min_rows=21"),
        (lambda model: tied_to_linear(model, view=True), "tied to head.weight"),
        (lambda model: setattr(model.tied, "max_norm", 1.0), "max_norm=1.0"),
        (lambda model: setattr(model.sums, "scale_grad_by_freq", True), "scale_grad_by_freq"),
        (lambda model: setattr(model.sums, "mode", "max"), 'mode="max"'),
        (lambda model: model.sums.double(), "float64"),
        (lambda model: model.sums.weight.register_hook(torch.zeros_like), "its weight has a hook"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.sums), "its weight is computed"),
        (lambda model: model.add_module("own", ReadsItsWeight(5, 4)), r"super\(\).forward"),
        (lambda model: model.add_module("inner_words", nn.Embedding(5, 4)), "named 'inner_words'"),
        (lambda model: setattr(model.sums, "plan", "a"), "attribute 'plan'"),
        (lambda model: setattr(model.sums, "gain", nn.Parameter(torch.ones(1))), "holds 'gain'"),
    ],
)
def test_what_cannot_be_kept_raises_and_changes_nothing(change, message):
    change(model := Plain())
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        de.from_torch(model)
    assert list(model.modules()) == before
    de.from_torch(model, min_rows=31)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shard_refuses_what_it_would_lose(device):
    with torch.device(device):
        tied_to_linear(tied := nn.ModuleDict({"words": de.Embedding(20, 4, name="words")}))
        limited = de.Embedding(20, 4, name="words")
    limited.max_norm = 1.0
    for model, message in ((tied, "words: its weight is tied to head.weight"), (limited, "max_norm")):
        with pytest.raises(de.PlanError, match=message):
            de.shard(model, device="cpu")


def test_collections_are_left_alone_and_can_share_a_table():
    bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(20, 4, "words")])
    model = de.from_torch(nn.ModuleDict({"bags": bags, "own": de.Embedding(20, 4, name="words")}))
    assert type(bags.embedding_bags["words"]) is nn.EmbeddingBag
    de.share_tables(model["own"], bags)
    model, ids = de.shard(model, device="cpu"), torch.tensor([3, 4])
    pooled = model["bags"](de.KeyedJaggedTensor(["words"], ids, lengths=torch.tensor([2]))).values()
    torch.testing.assert_close(pooled[0], model["own"](ids).sum(0))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("shards", [False, True])
def test_a_copy_trains_by_itself(clone, shards):
    model = sharded(Plain()) if shards else de.from_torch(Plain())
    twin, plain = clone(model), Plain()
    twin = twin if shards else de.shard(twin, device="cpu")
    optimizers = de.optim.SGD(twin, 0.1), *(torch.optim.SGD(each.parameters(), 0.1) for each in (twin, plain))
    (twin(tokens()).sum() + plain(tokens()).sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(de.full_state_dict(twin), dict(plain.state_dict()))
    torch.testing.assert_close(de.full_state_dict(model), dict(Plain().state_dict()))
