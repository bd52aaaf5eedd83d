"""What the containers do beyond TorchRec's; tests/torchrec compares the rest."""

import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import tensor
from torch.export import Dim
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from distembed import InputError, JaggedTensor, KeyedJaggedTensor, KeyedTensor


def batch(lengths=(1, 2, 0, 2), **changes):
    count = sum(lengths)
    arguments = {
        "values": torch.arange(count),
        "weights": torch.arange(count) / 2,
        "lengths": tensor(lengths),
    }
    return KeyedJaggedTensor(["a", "b"], **(arguments | changes))


def variable(lengths=(1, 2, 2), strides=((2,), (1,))):
    inverse = (["b", "a"], tensor([[0, 0, 0], [0, 1, 0]]))
    return batch(lengths, stride_per_key_per_rank=[list(row) for row in strides], inverse_indices=inverse)


EXAMPLES = [
    batch,
    variable,
    lambda: KeyedJaggedTensor(["a"], torch.arange(3), offsets=tensor([0, 1, 3])),
    lambda: KeyedJaggedTensor.empty_like(batch()),
    lambda: batch()["b"],
    lambda: KeyedTensor(["a", "b"], [1, 2], torch.arange(6.0).view(3, 2), key_dim=0),
]


@pytest.mark.parametrize("make", EXAMPLES)
def test_round_trips_keep_everything(make):
    original = make()
    leaves, spec = pytree.tree_flatten(original)
    stored_spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert stored_spec == spec
    assert hash(stored_spec) == hash(spec)
    file = io.BytesIO()
    torch.save(original, file)
    for rebuilt in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        pytree.tree_map(torch.clone, original),
        pytree.tree_unflatten(leaves, stored_spec),
        pickle.loads(pickle.dumps(original)),
        copy.deepcopy(original),
        original.to("cpu"),
    ):
        assert type(rebuilt) is type(original)
        assert repr(rebuilt) == repr(original)
    for path, leaf in pytree.tree_leaves_with_path(original):
        assert pytree.key_get(original, path) is leaf


def test_asking_for_sizes_leaves_the_tree_as_it_was():
    asked = batch().sync()
    asked.offsets()
    assert pytree.tree_structure(asked) == pytree.tree_structure(batch((3, 1), stride=1))


def test_moving_takes_every_tensor_along():
    original = variable().sync()
    original.offsets()
    moved = original.to("meta", dtype=torch.float16)
    assert moved.inverse_indices()[1].is_meta and moved.offsets().is_meta
    assert moved.to_dict()["b"].values().is_meta
    assert (moved.weights().dtype, moved.values().dtype) == (torch.float16, torch.int64)
    assert original.weights().dtype == torch.float32


def test_constructors_neither_copy_nor_read():
    unreadable = torch.empty(4, device="meta")
    assert JaggedTensor(unreadable, lengths=unreadable).lengths() is unreadable
    assert KeyedTensor(["a"], [4], unreadable).values() is unreadable
    built = KeyedJaggedTensor(["a"], unreadable, offsets=unreadable, stride_per_key_per_rank=unreadable)
    assert built.offsets() is unreadable


def test_narrow_lengths_do_not_wrap():
    jagged = JaggedTensor(torch.arange(400), lengths=tensor([200, 200], dtype=torch.uint8))
    assert jagged.offsets().tolist() == [0, 200, 400]


MALFORMED = [
    ({"lengths": tensor([1, 2, 0, 3])}, "add up to 6 .* expected 5"),
    ({"lengths": tensor([1, 2, 0, 1])}, "add up to 4 .* expected 5"),
    ({"lengths": tensor([4, -1, 0, 2])}, "bag 1 has length -1"),
    ({"lengths": tensor([1, 2, 2])}, "found 3 lengths"),
    ({"lengths": tensor([1.0, 2, 0, 2])}, "expected integers"),
    ({"lengths": None}, "neither lengths nor offsets"),
    ({"lengths": None, "offsets": tensor([1, 2, 3, 4, 6])}, "start at 1"),
    ({"weights": torch.ones(4)}, "one for each of the 5 values"),
    ({"stride": 3}, r"found 4 lengths, expected \[3, 3\]"),
    ({"stride_per_key_per_rank": [[2], [1]]}, r"found 4 lengths, expected \[2, 1\]"),
    ({"stride_per_key_per_rank": [[4]]}, "for each of keys"),
    ({"stride_per_key_per_rank": [2, 2]}, "a list of sizes for each key"),
    ({"length_per_key": [3, 3]}, "add up to 6"),
    ({"offsets": tensor([0, 2, 3, 3, 5])}, "bag 0 has length 1 but offsets 0 to 2"),
    ({"offsets": tensor([0, 3, 5])}, "found 3 offsets for 4 lengths"),
]


@pytest.mark.parametrize(("changes", "message"), MALFORMED)
def test_a_malformed_batch_can_be_built_and_printed_but_not_cut(changes, message):
    arguments = {"values": torch.arange(5), "lengths": tensor([1, 2, 0, 2])} | changes
    bad = KeyedJaggedTensor(["a", "b"], **arguments).sync()
    assert "tensor([0, 1, 2, 3, 4])" in str(bad)
    for method in (bad.to_dict, lambda: bad["a"], lambda: bad.split([1, 1]), lambda: bad.permute([1])):
        with pytest.raises(InputError, match=message):
            method()


def bags(lengths):
    return JaggedTensor(torch.arange(3), lengths=tensor(lengths))


def blocks(lengths=(1, 2), key_dim=1):
    return KeyedTensor(["a", "b"], list(lengths), torch.ones(3, 3), key_dim)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: JaggedTensor(torch.arange(3)), "needs lengths or offsets"),
        (lambda: bags([1, 2]).weights(), "has no weights"),
        (lambda: bags([1.5, 1.5]).offsets(), "lengths are torch.float32, expected integers"),
        (lambda: batch(offsets=tensor([0.0, 1, 3, 3, 5])).to_dict(), "offsets are torch.float32"),
        (lambda: JaggedTensor(torch.ones(1), offsets=tensor([False, True])).lengths(), "torch.bool"),
        (lambda: JaggedTensor(torch.ones(3), None, tensor([1, 2]), tensor([0, 2, 3])).to_dense(), "agree"),
        (lambda: bags([1, 3]).to_dense(), "offset 2 is 4"),
        (lambda: bags([2, -1, 2]).to_padded_dense(2), "offset 2 is 1"),
        (lambda: bags([1, 2]).to_padded_dense(-1), "desired_length is -1"),
        (lambda: JaggedTensor.from_dense([]), "no bags"),
        (lambda: JaggedTensor.from_dense([torch.ones(2)], [torch.ones(1)]), r"\[1\], expected \[2\]"),
        (lambda: JaggedTensor.from_dense_lengths(torch.ones(2, 3), tensor([1, 4])), "from 1 to 4"),
        (lambda: JaggedTensor.from_dense_lengths(torch.ones(2, 3), tensor([1])), "lengths \\(1,\\)"),
        (lambda: batch().inverse_indices(), "no inverse_indices"),
        (lambda: batch().split([1, 2]), "cannot split 2 keys"),
        (lambda: batch().permute([2]), "among 2 keys"),
        (lambda: batch().copy_(batch().permute([1, 0])), "with keys"),
        (lambda: KeyedJaggedTensor.concat([]), "nothing to join"),
        (lambda: KeyedJaggedTensor.concat([batch(), batch((1, 1))]), r"sizes \[2, 1\]"),
        (lambda: KeyedJaggedTensor.concat([batch(), variable()]), "all or none"),
        (lambda: KeyedJaggedTensor.from_jt_dict({"a": batch()["a"], "b": bags([1, 2])}), "1 of 2 .* weights"),
        (lambda: blocks((1, 1))["a"], "adding up to 3"),
        (lambda: KeyedTensor.from_tensor_list(["a"], []), "0 tensors for 1 keys"),
        (lambda: KeyedTensor.regroup([blocks(), blocks(key_dim=0)], [["a"]]), "key_dim"),
        (lambda: KeyedTensor.regroup_as_dict([blocks()], [["a"]], []), "0 keys for 1 groups"),
    ],
)
def test_misuse_says_what_is_wrong(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_missing_key_lists_the_keys():
    for call in (
        lambda: batch()["c"],
        lambda: blocks()["c"],
        lambda: KeyedTensor.regroup([blocks()], [["c"]]),
    ):
        with pytest.raises(KeyError, match=r"no key 'c' among \['a', 'b'\]"):
            call()


def test_a_copy_that_does_not_fit_changes_nothing():
    target = batch()
    with pytest.raises(InputError, match="shapes"):
        target.copy_(batch((4, 1), values=torch.zeros(5, dtype=torch.long)))
    assert repr(target) == repr(batch())


def test_a_copy_renews_what_was_derived():
    target, source = batch().sync(), batch((0, 1, 2, 2))
    assert target.offsets()[2] == len(target["a"].values()) == 3
    assert target.copy_(source).offsets().tolist() == [0, 0, 1, 3, 5]
    assert target.length_per_key() == [1, 4]
    assert target["a"].values().tolist() == [0]


@pytest.mark.parametrize("move", [lambda kjt: kjt, lambda kjt: kjt.to("meta"), copy.deepcopy])
def test_derived_cuts_never_pass_for_given_ones(move):
    by_offsets = KeyedJaggedTensor(["a"], torch.arange(3), offsets=tensor([0, 1, 3]))
    by_lengths = batch(stride=2)
    for kjt in (by_offsets, by_lengths):
        kjt.to_dict(), kjt.lengths(), kjt.offsets(), kjt.stride()
    lengths, offsets, stride = move(by_offsets)._given_sizes()
    assert (lengths, offsets.shape, stride) == (None, (3,), None)
    lengths, offsets, stride = move(by_lengths)._given_sizes()
    assert (lengths.shape, offsets, stride) == ((4,), None, 2)


@pytest.mark.parametrize("move", [lambda kjt: kjt, lambda kjt: kjt.to("cpu"), copy.deepcopy])
def test_cuts_changed_in_place_are_read_again(move):
    kjt = KeyedJaggedTensor(["a", "b"], torch.arange(3), offsets=tensor([0, 1, 3]))
    assert kjt["a"].values().tolist() == [0]
    kjt = move(kjt)
    kjt.offsets()[1] = 2
    assert kjt["a"].values().tolist() == [0, 1]
    assert kjt.lengths().tolist() == kjt.length_per_key() == [2, 1]
    assert kjt.permute([1, 0]).values().tolist() == [2, 0, 1]


def after_numpy_views():
    kjt = batch()
    kjt.values().numpy(), kjt.lengths().numpy()
    return kjt


def with_learned_weights():
    return batch(weights=torch.ones(10, requires_grad=True).exp()[:5])


@pytest.mark.parametrize(
    "make",
    [
        batch,
        variable,
        after_numpy_views,
        with_learned_weights,
        torch.inference_mode()(batch),
        lambda: batch(values=torch.from_numpy(np.arange(5))),
        lambda: batch(values=torch.arange(5).share_memory_(), weights=torch.ones(1).expand(5)),
    ],
)
def test_a_cleared_batch_is_freed_and_refuses_every_use(make):
    kjt = make().sync()
    twin, ids, view = kjt.to("cpu"), kjt.values(), kjt["b"]
    size = sum(held.nbytes for held in (ids, kjt.weights(), kjt.lengths()))
    assert (kjt.clear_storage(), kjt.clear_storage()) == (size, 0)
    assert ids.untyped_storage().nbytes() == ids.numel() == 0
    assert view.values().tolist() == [3, 4]
    assert "freed" in str(kjt)
    uses = "values weights lengths offsets stride length_per_key to_dict sync flatten_lengths _given_sizes"
    for cleared in (kjt, twin):
        calls = [getattr(type(kjt), name) for name in uses.split()]
        calls += [lambda it: it["a"], lambda it: it.to("cpu"), lambda it: it.permute([1]), batch().copy_]
        for call in [*calls, pytree.tree_leaves, pickle.dumps, lambda it: it.concat([it])]:
            with pytest.raises(InputError, match="freed by clear_storage"):
                call(cleared)


def test_clearing_lets_go_of_an_array_and_spares_the_rest_of_a_buffer():
    array, buffer = np.arange(5), tensor([1, 2, 0, 2, 9])
    kjt, alive = KeyedJaggedTensor(["a"], torch.from_numpy(array), lengths=buffer[:4]), weakref.ref(array)
    del array
    assert alive() is not None
    kjt.clear_storage()
    assert alive() is None
    assert buffer.tolist() == [1, 2, 0, 2, 9]


def test_a_traced_graph_refuses_blocks_of_other_sizes():
    with pytest.raises(InputError, match=r"has blocks \{'a': 2, 'b': 1\}"):
        tree_flatten_spec(blocks((2, 1)), pytree.tree_structure(blocks()))


def test_a_batch_of_no_samples_has_every_method():
    nothing = torch.empty(0, dtype=torch.long)
    empty = KeyedJaggedTensor(["a", "b"], nothing, lengths=nothing)
    assert empty.length_per_key() == [0, 0]
    assert empty.permute([1]).split([1])[0]["b"].to_dense() == []
    assert empty.to_dict()["a"].offsets().tolist() == [0]
    assert empty["a"].to_padded_dense().shape == (0, 0)
    assert empty.permute([]).to_dict() == {}


def use_every_container(features):
    rebuilt = KeyedJaggedTensor(
        features.keys(), features.values() + 1, features.weights(), features.lengths()
    )
    first, second = rebuilt.permute([1, 0]).split([1, 1])
    padded = {key: part.to_padded_dense(3) for key, part in features.to_dict().items()}
    keyed = KeyedTensor.from_tensor_list(["a", "b"], [padded["a"], first["b"].to_padded_dense_weights(2)])
    regrouped = KeyedTensor.regroup([keyed], [["b", "a"]])[0]
    return (
        keyed,
        regrouped + keyed["a"].sum(),
        features["b"],
        KeyedJaggedTensor.concat([second, first]).to("cpu"),
    )


def use_variable_batch(features):
    return (
        features.to_dict()["b"].values() + features.inverse_indices()[1].sum() + features.stride_per_key()[0]
    )


def assert_same(found, expected):
    assert pytree.tree_structure(found) == pytree.tree_structure(expected)
    torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(expected))


@pytest.mark.parametrize(
    ("function", "batches"),
    [
        (
            use_every_container,
            [batch(), batch((3, 0, 1, 3)).sync(), batch((0, 0, 9, 2)), batch((2,) * 6).sync()],
        ),
        (use_variable_batch, [variable(), variable((3, 0, 4)).sync(), variable((1, 5, 0))]),
    ],
)
def test_one_graph_serves_every_id_count(function, batches):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for features in batches * 2:  # the second round finds what the eager calls cached
            assert_same(compiled(features), function(features))


def test_an_exported_program_takes_and_returns_containers():
    class Model(torch.nn.Module):
        def forward(self, features):
            return use_every_container(features)

    example, shapes = batch().sync(), torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(example):
        shapes[leaf] = {0: Dim.AUTO}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (example,), dynamic_shapes=shapes), file)
    other = batch((2, 0, 4, 1, 1, 3))
    assert_same(torch.export.load(file).module()(other), use_every_container(other))


@pytest.mark.parametrize("length", [None, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_large_bags_are_padded_as_torch_pads_sequences(dtype, length):
    lengths = torch.arange(300) * 7 % 9
    start, stop = 4, 4 + int(lengths.sum())  # values before and after the bags belong to none
    values = (torch.randn(45, stop + 3) * 9).to(dtype).requires_grad_(dtype.is_floating_point)
    offsets = start + torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    padded = JaggedTensor(values.T, offsets=offsets).to_padded_dense(length, -3)
    sequences = values.T[start:stop].split(lengths.tolist())
    expected = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-3)[:, :length]
    assert torch.equal(padded, expected)
    if dtype.is_floating_point:
        offsets.zero_()  # backward has its own copy
        grad = torch.randn_like(expected)
        assert torch.equal(*(torch.autograd.grad(each, values, grad)[0] for each in (padded, expected)))


def test_large_bags_are_padded_under_torch_func():
    def pad(values):
        return JaggedTensor(values, lengths=tensor([2, 1])).to_padded_dense(2**15)

    values = torch.randn(2, 3, 2)
    assert torch.equal(torch.func.vmap(pad)(values), torch.stack([pad(each) for each in values]))
