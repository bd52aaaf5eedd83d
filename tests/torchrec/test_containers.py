"""Our containers beside TorchRec's, method by method."""

import dataclasses
import inspect

import pytest
import torch
import torchrec
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_structure
from torchrec.sparse import jagged_tensor as their_helpers

import distembed as de

KINDS = ("JaggedTensor", "KeyedJaggedTensor", "KeyedTensor")
READERS = {
    "JaggedTensor": "lengths offsets values weights_or_none device __str__",
    "KeyedJaggedTensor": "keys lengths values weights_or_none device stride stride_per_key __str__ "
    "stride_per_key_per_rank variable_stride_per_key inverse_indices_or_none length_per_key offset_per_key "
    "lengths_offset_per_key index_per_key length_per_key_or_none offset_per_key_or_none",
    "KeyedTensor": "keys values key_dim length_per_key offset_per_key device to_dict size_in_bytes __str__",
}


def observed(result):
    """All that a caller can see of a result, as plain values."""
    if isinstance(result, torch.Tensor):
        return result.dtype, tuple(result.shape), result.tolist()
    if isinstance(result, dict):
        return [(key, observed(item)) for key, item in result.items()]
    if isinstance(result, list | tuple):
        return [observed(item) for item in result]
    if (kind := type(result).__name__) in READERS:
        if kind == "KeyedJaggedTensor" and not result.keys():  # TorchRec's empty lengths are always int32
            return observed([result.values(), result.weights_or_none(), result.lengths().tolist()])
        return {name: observed(getattr(result, name)()) for name in READERS[kind].split()}
    return result


def agree(make, *calls):
    """Each call gets a fresh container, and the library that it came from."""
    for number, call in enumerate(calls):
        ours, theirs = (observed(call(make(library), library)) for library in (de, torchrec))
        assert ours == theirs, f"call {number}"


def method(name, *args, **kwargs):
    return lambda container, _: getattr(container, name)(*args, **kwargs)


def copied(container, library):
    return type(container).empty_like(container, torch.device("cpu")).copy_(container)


@st.composite
def bag_arguments(draw, count, row=()):
    lengths = draw(st.lists(st.integers(0, 4), min_size=count, max_size=count))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    kind = draw(st.sampled_from([torch.int32, torch.int64]))
    values = torch.randint(100, (sum(lengths), *row), generator=generator, dtype=kind)
    cuts = {
        "lengths": torch.tensor(lengths, dtype=kind),
        "offsets": torch.tensor([0, *lengths]).cumsum(0).to(kind),
    }
    given_cuts = draw(st.sampled_from([["lengths"], ["offsets"], ["lengths", "offsets"]]))
    return {
        "values": values.float() if row else values,
        "weights": torch.rand(sum(lengths), generator=generator) if draw(st.booleans()) else None,
    } | {name: cuts[name] for name in given_cuts}


@st.composite
def batch_arguments(draw):
    keys = draw(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=4, unique=True))
    size = draw(st.integers(1, 4))
    if draw(st.booleans()):
        return {"keys": keys, "stride": draw(st.sampled_from([None, size]))} | draw(
            bag_arguments(size * len(keys))
        )
    ranks = draw(st.integers(1, 2))
    strides = [[draw(st.integers(1, 3)) for _ in range(ranks)] for _ in keys]
    inverse = torch.tensor([[draw(st.integers(0, sum(row) - 1)) for _ in range(size)] for row in strides])
    return {
        "keys": keys,
        "stride_per_key_per_rank": draw(st.sampled_from([strides, torch.IntTensor(strides)])),
        "inverse_indices": (keys, inverse) if draw(st.booleans()) else None,
    } | draw(bag_arguments(sum(map(sum, strides))))


@settings(max_examples=60)
@given(st.data())
def test_jagged_tensor(data):
    row = data.draw(st.sampled_from([(), (1,), (3,)]))
    arguments = data.draw(bag_arguments(data.draw(st.integers(1, 5)), row))
    width, padding = data.draw(st.none() | st.integers(1, 6)), data.draw(st.sampled_from([0.0, -1.0]))
    agree(
        lambda library: library.JaggedTensor(**arguments),
        *map(method, ["lengths_or_none", "offsets_or_none", "size_in_bytes", "to_dense", "to_dense_weights"]),
        method("to", torch.device("cpu")),
        method("to_padded_dense", width, padding),
        method("to_padded_dense_weights", width, padding),
        copied,
        lambda jt, _: (
            jt.lengths(),
            jt.offsets(),
            jt.lengths_or_none(),
            jt.offsets_or_none(),
            jt.size_in_bytes(),
        ),
        lambda jt, library: library.JaggedTensor.empty_like(jt),
        lambda jt, library: library.JaggedTensor.from_dense(jt.to_dense(), jt.to_dense_weights()),
        lambda jt, library: library.JaggedTensor.from_dense_lengths(
            jt.to_padded_dense(4), jt.lengths(), jt.to_padded_dense_weights(4)
        ),
    )


@settings(max_examples=80)
@given(batch_arguments(), st.data())
def test_keyed_jagged_tensor(arguments, data):
    keys = arguments["keys"]
    order = data.draw(st.lists(st.integers(0, len(keys) - 1), min_size=1, max_size=5))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(keys)), min_size=1, max_size=3)))
    segments = [end - start for start, end in zip([0, *cuts], cuts, strict=False)]
    rest = {
        name: arguments.get(name)
        for name in ("weights", "stride", "stride_per_key_per_rank", "inverse_indices")
    }
    agree(
        lambda library: library.KeyedJaggedTensor(**arguments),
        *map(
            method, ["lengths_or_none", "offsets_or_none", "length_per_key_or_none", "offset_per_key_or_none"]
        ),
        *map(method, ["offsets", "sync", "to_dict", "size_in_bytes"]),
        method("__getitem__", keys[order[0]]),
        method("permute", order),
        method("permute", order, torch.IntTensor(order)),
        method("split", segments),
        method("to", torch.device("cpu"), dtype=torch.float16),
        copied,
        lambda kjt, _: [jt.offsets_or_none() for jt in kjt.to_dict().values()],
        lambda kjt, _: [jt.offsets_or_none() for jt in kjt.to_dict(compute_offsets=False).values()],
        lambda kjt, _: (kjt.sync().length_per_key_or_none(), kjt.unsync().length_per_key_or_none()),
        lambda kjt, _: (kjt.empty_like(kjt), kjt.empty_like(kjt).stride()),
        lambda kjt, _: (kjt.empty_like(kjt).stride_per_key_per_rank(), kjt.empty_like(kjt).stride_per_key()),
        lambda kjt, _: kjt.empty_like(kjt, torch.device("cpu")).clear_storage(),
        lambda kjt, _: kjt.concat([kjt, kjt]),
        lambda kjt, _: kjt.sync().flatten_lengths(),  # TorchRec keeps a variable batch's size only if synced
        lambda kjt, _: kjt.from_jt_dict(kjt.to_dict()),
        lambda kjt, _: kjt.from_lengths_sync(keys, kjt.values(), kjt.lengths(), **rest),
        lambda kjt, _: kjt.from_offsets_sync(keys, kjt.values(), kjt.offsets(), **rest),
    )


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(1, 3), st.integers(0, 1), st.data())
def test_keyed_tensor(widths, rows, key_dim, data):
    keys = list("abcde"[: len(widths)])
    blocks = torch.arange(float(rows * sum(widths))).view(rows, -1).split(widths, 1)
    blocks = [block.transpose(1, key_dim) for block in blocks]
    groups = data.draw(
        st.lists(st.lists(st.sampled_from(keys), min_size=1, max_size=4), min_size=1, max_size=3)
    )
    if (
        key_dim == 0
    ):  # where every key is used once TorchRec regroups along dimension 1, whatever `key_dim` is
        groups.append(keys)

    def halves(library):
        return [
            library.KeyedTensor.from_tensor_list(keys[part], blocks[part], key_dim, key_dim)
            for part in (slice(1), slice(1, None))
        ]

    agree(
        halves,
        lambda both, _: [both, both[1][keys[-1]], both[1].to(torch.device("cpu"))],
        lambda both, library: library.KeyedTensor.regroup(both, groups),
        lambda both, library: library.KeyedTensor.regroup_as_dict(both, groups, list("wxyz"[: len(groups)])),
        lambda both, _: torchrec.KeyedTensor.regroup(both, groups),
        lambda both, _: de.KeyedTensor.regroup(both, groups),
    )


def shapes(result):
    if isinstance(result, dict | list):
        return [shapes(item) for item in (result.values() if isinstance(result, dict) else result)]
    return result.values().shape, result.lengths().shape, result.offsets().shape, str(result.device())


@settings(max_examples=20)
@given(batch_arguments())
def test_a_batch_on_the_meta_device_gives_shapes(arguments):
    keys = arguments["keys"]
    agree(
        lambda library: library.KeyedJaggedTensor(**arguments).to(torch.device("meta")),
        lambda kjt, _: (kjt.sync().length_per_key(), kjt.offset_per_key(), kjt.stride()),
        lambda kjt, _: shapes([kjt.to_dict(), kjt[keys[-1]], kjt.concat([kjt, kjt])]),
        lambda kjt, _: [part.values().shape for part in kjt.split([1, len(keys) - 1])],
        lambda kjt, _: kjt[keys[0]].to_padded_dense(3).shape,
    )
    ours = de.KeyedJaggedTensor(**arguments).to("meta")
    assert shapes(ours.permute([0])) == shapes(ours[keys[0]])
    assert "meta" in str(ours) and "meta" in str(ours[keys[0]])


def test_a_keyed_tensor_is_flattened_in_the_order_it_was_traced_in():
    def flattened(_, library):
        traced = library.KeyedTensor(["a", "b"], [1, 2], torch.zeros(2, 3))
        given = library.KeyedTensor(["b", "a"], [2, 1], torch.arange(6.0).view(2, 3))
        return [tree_flatten_spec(keyed, tree_structure(traced)) for keyed in (traced, given)]

    agree(lambda _: None, flattened)


def test_what_the_manual_offers_for_torchrec_s_helpers_gives_their_results():
    groups = [["b"], ["c", "a"]]
    blocks = [(["a", "b"], [1, 2], torch.arange(6.0).view(2, 3)), (["c"], [1], torch.ones(2, 1))]
    ours, theirs = ([library.KeyedTensor(*block) for block in blocks] for library in (de, torchrec))
    for helper in (their_helpers.regroup_kts, their_helpers.permute_multi_embedding):
        assert observed(de.KeyedTensor.regroup(ours, groups)) == observed(helper(theirs, groups))
    arguments = (["a", "b"], torch.arange(4), None, torch.tensor([1, 0, 2, 1]))
    ours, theirs = de.KeyedJaggedTensor(*arguments), torchrec.KeyedJaggedTensor(*arguments)
    bags = their_helpers.ComputeKJTToJTDict()(theirs)
    assert observed(ours.to_dict()) == observed(bags)
    assert observed(ours.from_jt_dict(ours.to_dict())) == observed(their_helpers.ComputeJTDictToKJT()(bags))


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("arguments", [(), (True, None, torch.int64, torch.float16, torch.int64)])
def test_empty(kind, arguments):
    agree(lambda library: getattr(library, kind).empty(*arguments), lambda empty, _: empty, method("__str__"))


def test_gradients_pass_through_padding():
    def gradient(_, library):
        values = torch.ones(6, 2, requires_grad=True)
        padded = library.JaggedTensor(values, lengths=torch.tensor([1, 0, 5])).to_padded_dense(3)
        return torch.autograd.grad(padded, values, torch.arange(18.0).view(3, 3, 2))

    agree(lambda _: None, gradient)


def parameters(function):
    return [(name, found.default) for name, found in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("kind", KINDS)
def test_every_public_method_takes_the_same_arguments(kind):
    ours, theirs = getattr(de, kind), getattr(torchrec, kind)
    for name in ["__init__", *(name for name in dir(theirs) if not name.startswith(("_", "dist_")))]:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name


@pytest.mark.parametrize("kind", ["EmbeddingBagConfig", "EmbeddingConfig"])
def test_configs_have_the_same_fields_in_the_same_order(kind):
    ours, theirs = (
        [
            (field.name, str(field.default), field.kw_only)
            for field in dataclasses.fields(getattr(library, kind))
        ]
        for library in (de, torchrec)
    )
    for name in "dynamic", "weight_init_std":  # keyword only, so they move no argument
        ours.remove((name, "None", True))
    assert ours == theirs
