"""The ops that bring pooled rows together, beside FBGEMM's."""

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from torch._subclasses import FakeTensorMode

from distembed import ops

CPU = torch.device("cpu")


@pytest.mark.parametrize("cat_dim", [0, 1])
@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_merge_equals_fbgemm(cat_dim, rows, dtype):
    parts = [torch.randn(rows, 2 * width, dtype=dtype)[:, ::2] for width in (3, 0, 1, 8)]
    parts = parts if cat_dim else [part.T for part in parts]
    theirs = torch.ops.fbgemm.merge_pooled_embeddings([p.contiguous() for p in parts], rows, CPU, cat_dim)
    assert torch.equal(ops.merge_pooled_embeddings(parts, rows, "cpu", cat_dim), theirs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("shapes", "cat_dim", "message"),
    [
        ([(4, 2), (3, 2)], 1, r"input 1 .* shape \(3, 2\), expected .* size 4 in dimension 0"),
        ([(3, 2), (3, 2)], 1, "input 0"),
        ([(4, 2, 1)], 1, "matrix"),
        ([(4, 2)], -1, "cat_dim is -1"),
        ([], 1, "nothing to merge"),
    ],
)
def test_merge_checks_alike_on_every_device(device, shapes, cat_dim, message):
    with pytest.raises(RuntimeError, match=message):
        ops.merge_pooled_embeddings(
            [torch.ones(shape, device=device) for shape in shapes], 4, device, cat_dim
        )


def test_merge_refuses_mixed_dtypes():
    with pytest.raises(RuntimeError, match=r"input 1 is torch\.float16"):
        ops.merge_pooled_embeddings([torch.ones(4, 2), torch.ones(4, 2).half()], 4, CPU)


def test_merge_reports_its_target_device():
    assert ops.merge_pooled_embeddings([torch.ones(2, 3), torch.ones(2, 1)], 2, "meta").is_meta
    with FakeTensorMode():
        parts = [torch.empty(2, 3, device="meta"), torch.empty(2, 1)]
        out = ops.merge_pooled_embeddings(parts, 2, CPU)
    assert (out.device, out.shape) == (CPU, (2, 4))


@pytest.mark.parametrize("cat_dim", [0, 1])
def test_merge_has_a_gradient_and_symbolic_sizes(cat_dim):
    parts = [
        torch.randn((3, n) if cat_dim else (n, 3), dtype=torch.float64, requires_grad=True) for n in (2, 4)
    ]
    assert torch.autograd.gradcheck(lambda *given: ops.merge_pooled_embeddings(given, 3, CPU, cat_dim), parts)
    torch.library.opcheck(torch.ops.distembed.merge_pooled_embeddings.default, (parts, 3, CPU, cat_dim))


def test_all_to_one_device_copies_only_what_is_elsewhere():
    here, there = torch.ones(2, device="meta"), torch.ones(3)
    moved = ops.all_to_one_device([here, there], torch.device("meta"))
    assert moved[0] is here and moved[1].is_meta and moved[1].shape == (3,)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_sum_equals_fbgemm_and_leaves_its_inputs(count):
    parts = [torch.randn(3, 5) for _ in range(count)]
    before = torch.stack(parts)
    ours = ops.sum_reduce_to_one(parts, CPU)
    torch.testing.assert_close(ours, torch.ops.fbgemm.sum_reduce_to_one(parts, CPU))
    ours.zero_()
    assert torch.equal(torch.stack(parts), before)


def test_sum_does_not_broadcast():
    with pytest.raises(RuntimeError, match=r"\(3, 5\).*\(1, 5\), expected one shape"):
        ops.sum_reduce_to_one([torch.ones(3, 5), torch.ones(1, 5)], CPU)


def permutation(widths, order):
    widths, order = torch.tensor(widths), torch.tensor(order)
    edges = [
        torch.cat([torch.zeros(1, dtype=torch.int64), each.cumsum(0)]) for each in (widths, widths[order])
    ]
    return [edges[0], order, edges[1], order.argsort()]


def test_permute_equals_fbgemm_with_its_gradient():
    lists = permutation([1, 2, 3, 8, 4], [2, 0, 4, 3, 1])
    pooled, gradient = torch.randn(6, 18, requires_grad=True), torch.randn(6, 18)
    ours = ops.permute_pooled_embs(pooled, *lists)
    theirs = torch.ops.fbgemm.permute_pooled_embs_auto_grad(pooled, *lists)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(out, pooled, gradient)[0] for out in (ours, theirs)))
    assert ops.permute_pooled_embs(pooled.to("meta"), *lists).shape == (6, 18)


@pytest.mark.parametrize(
    ("position", "wrong"), [(0, [0, 1, 3, 5]), (1, [2, 0, 0]), (2, [0, 1, 3, 6]), (3, [2, 0, 1])]
)
def test_permute_refuses_lists_that_disagree(position, wrong):
    lists = permutation([1, 2, 3], [2, 0, 1])
    lists[position] = torch.tensor(wrong)
    with pytest.raises(RuntimeError, match="expected"):
        ops.permute_pooled_embs(torch.ones(2, 6), *lists)
