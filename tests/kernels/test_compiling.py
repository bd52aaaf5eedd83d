"""What is compiled on a cold cache, what the user is told, and when the cache is stale."""

import errno
import functools
import runpy
import sys

import pytest
from numba.core.caching import IndexDataCacheFile

from distembed_kernels.cpu import compiling
from tests.experiment.runs import finish, python

HELPER = """
from distembed_kernels.cpu import simd
amount = simd.inline(lambda: {})
"""
KERNEL = """
from distembed_kernels.cpu import simd
@simd.jit
def add(x):
    return x + amount()
"""
FIRST_STEP = """
import torch, distembed as de
model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 64, "t")]), device="cpu")
optimizer = de.optim.RowWiseAdagrad(model)
model(de.KeyedJaggedTensor(["t"], torch.tensor([1]), lengths=torch.tensor([1]))).values().sum().backward()
optimizer.step()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "__file__", str(tmp_path / "cpu" / "compiling.py"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_kernel.py").write_text(KERNEL)

    def run(amount):
        """As a new process would. Returns the result, and whether the cache had the kernel."""
        monkeypatch.setattr(compiling, "_sources", functools.cache(compiling._sources.__wrapped__))
        (tmp_path / "helper.py").write_text(HELPER.format(amount))
        module = __import__("edited_kernel")
        module.amount = runpy.run_path(str(tmp_path / "helper.py"))["amount"]
        kernel = compiling.jit(module.add.py_func)
        return kernel(10), bool(kernel.stats.cache_hits)

    yield run
    del sys.modules["edited_kernel"]


def test_the_cache_notices_an_edit_to_a_helper_in_another_file(run):
    assert [run(1), run(1), run(2), run(2)] == [(11, False), (11, True), (12, False), (12, True)]


def test_a_save_that_stops_after_the_index_does_not_revive_the_old_kernel(run, monkeypatch):
    """Another rank sees the same files while the first is between its two writes."""

    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(1)
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", disk_is_full)
        assert run(2) == (12, False)
    assert [run(2), run(2)] == [(12, False), (12, True)]


@pytest.mark.slow
def test_a_first_step_compiles_one_width_and_says_so_once(tmp_path):
    def first_step():
        with python("-c", FIRST_STEP, NUMBA_CACHE_DIR=str(tmp_path), LOCAL_RANK="0") as process:
            return finish(process).count("is compiling")

    assert (first_step(), first_step()) == (1, 0)
    kept = {path.name.split("-")[0] for path in tmp_path.rglob("*.nbc")}
    variants = {name for name in kept if "_True" in name or "_False" in name}
    assert variants == {"cpu._make_pooler_32_True_0", "cpu_rows._make_row_loop_32_False"}
