"""The jagged ops beside FBGEMM's."""

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distembed as de

LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=6)
INDEX_TYPES = st.sampled_from([torch.int32, torch.int64])
VALUE_TYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def assert_same(name, tensor, *arguments):
    """The result, and the gradient of `tensor`."""
    seen = []
    for library in de.ops, torch.ops.fbgemm:
        leaf = tensor.clone().requires_grad_(tensor.is_floating_point())
        result = getattr(library, name)(leaf, *arguments)
        out = result[0] if isinstance(result, tuple) else result
        if leaf.requires_grad:
            out.backward(torch.arange(out.numel()).view_as(out).to(out.dtype))
        seen.append((result, leaf.grad))
    torch.testing.assert_close(*seen, atol=0, rtol=0)


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *lengths]).cumsum(0).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (3, 5), (2, 0)])
def test_complete_cumsum(dtype, shape):
    assert_same("asynchronous_complete_cumsum", torch.randint(9, shape, dtype=dtype))


@settings(max_examples=60)
@given(LENGTHS, INDEX_TYPES, VALUE_TYPES, st.integers(1, 8), st.sampled_from([(), (1,), (3,)]))
def test_padding(lengths, index_type, dtype, longest, row):
    offsets, values = offsets_of(lengths, index_type), torch.randn(sum(lengths), *row).to(dtype)
    assert_same("jagged_to_padded_dense", values, [offsets], [longest], -2.0)
    assert_same("jagged_to_padded_dense", (values * 9).long(), [offsets], [longest])
    if row:
        assert_same("jagged_2d_to_dense", values, offsets, longest)


@settings(max_examples=60)
@given(LENGTHS, INDEX_TYPES, VALUE_TYPES, st.integers(1, 8), st.sampled_from([None, 0, 3]))
def test_dense_to_jagged(lengths, index_type, dtype, longest, spare):
    dense, total = torch.randn(len(lengths), longest, 3).to(dtype), spare and sum(lengths) + spare
    assert_same("dense_to_jagged", dense, [offsets_of(lengths, index_type)], total or None)


class ThereAndBack(torch.nn.Module):
    def forward(self, values, lengths, total=None):
        offsets = de.ops.asynchronous_complete_cumsum(lengths)
        dense = de.ops.jagged_2d_to_dense(values, offsets, 3)
        dense = dense * de.ops.jagged_to_padded_dense(values, [offsets], [3], 1.0)
        return de.ops.dense_to_jagged(dense, [offsets], total)[0]


def test_they_export_for_any_sizes_and_run_on_the_meta_device():
    sizes = {"values": {0: torch.export.Dim("values")}, "lengths": {0: torch.export.Dim("bags")}}
    example = torch.randn(6, 2), torch.tensor([2, 4])
    program = torch.export.export(ThereAndBack(), example, dynamic_shapes=sizes).module()
    values, lengths = torch.randn(9, 2), torch.tensor([0, 4, 2, 3])
    expected = values**2
    expected[3] = 0
    torch.testing.assert_close(program(values, lengths), expected)
    with pytest.raises(RuntimeError, match="outside the values"):
        program(values, lengths + 1)
    assert ThereAndBack()(values.to("meta"), lengths.to("meta"), 9).shape == (9, 2)


OFFSETS, VALUES, DENSE = offsets_of([1, 2]), torch.ones(3, 2), torch.ones(2, 2, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("asynchronous_complete_cumsum", [DENSE], "1-D or 2-D"),
        ("jagged_to_padded_dense", [VALUES, OFFSETS, [2]], "offsets is a Tensor, expected a list"),
        ("jagged_to_padded_dense", [VALUES, [OFFSETS] * 2, [2, 2]], "only one jagged dimension"),
        ("jagged_to_padded_dense", [VALUES, [OFFSETS], [-1]], "pad to is -1"),
        ("jagged_2d_to_dense", [VALUES[:2], OFFSETS, 2], "offset 2 is 3"),
        ("jagged_2d_to_dense", [DENSE, OFFSETS, 2], r"expected \[total, dim\]"),
        ("dense_to_jagged", [DENSE[:1], [OFFSETS]], r"\[bags \+ 1\]"),
        ("dense_to_jagged", [DENSE, [OFFSETS.flip(0)]], "offsets that rise"),
        ("dense_to_jagged", [DENSE, [OFFSETS.float()]], "expected integers"),
        ("dense_to_jagged", [DENSE, [OFFSETS], 2], "at most 2"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(de.InputError, match=message):
        getattr(de.ops, name)(*arguments)
