"""A file of a model that branches on a size gives the model's answer, or raises, in every format."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import distembed as de
from tests.inference.test_onnx import run, session_for
from tests.support.serving import exported, plain

SLOW = pytest.mark.slow
FORMS = ["portable", *(pytest.param(form, marks=SLOW) for form in ("fast", "onnx", "aoti"))]


def served(model, example, form, folder):
    if form == "onnx":
        session = session_for(model, example, folder)
        return lambda *arguments: run(session, *arguments)
    program = exported(model, example, folder, portable=form != "fast")
    if form != "aoti":
        return program.module()
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "compiled.pt2"))
    return torch._inductor.aoti_load_package(package)


def bags(size, length=2):
    return de.KeyedJaggedTensor(
        ["a", "b"], torch.arange(2 * size * length) % 9, lengths=torch.full((2 * size,), length)
    )


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, key) for key in "ab"])

    def forward(self, dense, sparse):
        pooled = self.tables(sparse).values() + dense
        size = pooled[:, :4].unflatten(1, (2, 2)).flatten(1).shape[0]  # torch tests this size against 1 too
        for other_branch in size == 1, not sparse.values().numel(), size % 5 == 3, size / 4 > 2.6:
            pooled = pooled + 1 if other_branch else pooled * 2
        return pooled


@pytest.mark.parametrize("form", FORMS)
def test_sizes_that_take_another_branch_are_refused(form, tmp_path, caplog):
    model = Branching().requires_grad_(False)
    file = served(model, (torch.ones(4, 8), bags(4)), form, tmp_path)
    logged = [record.getMessage() for record in caplog.records if record.name == "distembed"]
    assert any("input_2.shape[0]//2" in each and "!= 1, since test_size_checks.py" in each for each in logged)
    for size in 2, 4, 7, 10:
        dense, sparse = torch.randn(size, 8), bags(size, 3)
        torch.testing.assert_close(tree_leaves(file(dense, plain(sparse))), [model(dense, sparse)])
    for size, length in (1, 2), (4, 0), (3, 2), (8, 1), (11, 1):
        with pytest.raises(Exception, match=None if form == "aoti" else "takes another branch"):
            file(torch.ones(size, 8), plain(bags(size, length)))
    with pytest.raises(Exception, match=None if form == "aoti" else r"Guard failed|sizes do not fit|Add"):
        file(torch.ones(1, 8), plain(bags(4)))


class Paired(nn.Module):
    def forward(self, a, b):
        if a.shape[1] == 3 and a.shape[0] == b.shape[0]:
            return a.sum(1) + b.sum()
        return a.sum(1)


@SLOW
@pytest.mark.parametrize("form", FORMS)
def test_a_branch_on_equal_sizes_of_plain_tensors(form, tmp_path):
    file = served(Paired(), (torch.ones(4, 3), torch.ones(4)), form, tmp_path)
    for size in 1, 5:
        a, b = torch.randn(size, 3), torch.randn(size)
        torch.testing.assert_close(tree_leaves(file(a, b)), [Paired()(a, b)])
    for a, b in (torch.ones(4, 2), torch.ones(4)), (torch.ones(4, 3), torch.ones(5)):
        with pytest.raises(Exception, match=None if form == "aoti" else "takes another branch"):
            file(a, b)


class Expanding(nn.Module):
    """At a size of 1 the first branch changes nothing, and each of the others changes one thing."""

    def forward(self, x):
        positions = torch.arange(x.shape[1])[None]
        if x.shape[0] != 1:
            positions = positions.expand(x.shape[0], -1)
        y = x[:, :, 0, 0] + positions * torch.tensor([2.0 if x.shape[1] == 1 else 3.0])
        if x.shape[2] != 1:
            y[:, 0].add_(1)
        return y / max(x.shape[3], 1)


def test_a_branch_that_changes_nothing_is_served(tmp_path):
    file = served(Expanding(), (torch.ones(2, 3, 4, 5),), "portable", tmp_path)
    for x in torch.randn(1, 2, 2, 1), torch.randn(3, 4, 2, 2):
        torch.testing.assert_close(file(x), Expanding()(x))
    for x in torch.ones(2, 1, 2, 2), torch.ones(2, 2, 1, 2):
        with pytest.raises(RuntimeError, match="takes another branch"):
            file(x)


@SLOW
def test_a_hugging_face_model_serves_one_prompt(tmp_path):
    import transformers

    class Logits(transformers.GPT2LMHeadModel):
        def forward(self, ids):
            return super().forward(ids, use_cache=False).logits

    model = Logits(transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)).eval()
    file = served(model, (torch.ones(2, 3).long(),), "portable", tmp_path)
    torch.testing.assert_close(file(ids := torch.randint(50, (1, 7))), model(ids))


class Advised(Branching):
    def forward(self, sparse):
        pooled = self.tables(sparse).values()
        alone = torch.full((), pooled.shape[0]) == 1
        pooled = torch.where(alone, pooled, pooled - pooled.mean(0))
        return torch.cond(pooled.shape[0] > 3, torch.sin, torch.cos, (pooled,))


@SLOW
@pytest.mark.parametrize("form", ["portable", "onnx"])
def test_the_advice_serves_every_size(form, tmp_path):
    model = Advised().requires_grad_(False)
    file = served(model, (bags(4),), form, tmp_path)
    for sparse in map(bags, (1, 2, 5)):
        torch.testing.assert_close(tree_leaves(file(plain(sparse))), [model(sparse)])


def test_a_condition_that_no_file_can_check_is_refused(tmp_path):
    class Rounding(nn.Module):
        def forward(self, x):
            return x if round(x.shape[0] / 3) == 1 else -x

    with pytest.raises(ValueError, match=r"test_size_checks.py:\d+ branches on sizes"):
        de.export(Rounding(), (torch.ones(4),), tmp_path / "model.pt2")
