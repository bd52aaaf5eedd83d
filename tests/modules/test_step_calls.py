"""The interpreter's work in a step bounds the speed of a small one, and must not grow with the tables."""

import sys
from pathlib import Path

import pytest
import torch

import distembed as de
from tests.support.simulated import simulate

ROOTS = str(Path(de.__file__).parent), str(Path(de.__file__).parents[1] / "kernels")


def trace(function, roots=ROOTS):
    """The bytecodes that it runs under `roots`, in comprehensions too; their calls of C; and their files."""
    bytecodes, c_calls, files = 0, 0, set()

    def on_bytecode(frame, event, _):
        nonlocal bytecodes
        if not frame.f_code.co_filename.startswith(roots):
            return None
        frame.f_trace_opcodes = True
        bytecodes += event == "opcode"
        files.add(frame.f_code.co_filename)
        return on_bytecode

    def on_call(frame, event, _):
        nonlocal c_calls
        c_calls += event == "c_call" and frame.f_code.co_filename.startswith(roots)

    sys.settrace(on_bytecode)
    sys.setprofile(on_call)
    try:
        function()
    finally:
        sys.setprofile(None)
        sys.settrace(None)
    return bytecodes, c_calls, files


def traced_step(group, tables, rule):
    keys = [f"t{number}" for number in range(tables)]
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(50, 16, key) for key in keys], device="meta")
    plan = de.plan(model, de.Topology(group.size()), sharding=dict.fromkeys(keys, "table_wise"))
    model = de.shard(model, plan, group=group, device="cpu")
    optimizer, grad = getattr(de.optim, rule)(model), torch.ones(32, 16 * tables)
    ids, lengths = torch.arange(32).repeat(tables), torch.ones(32 * tables, dtype=torch.int64)

    def step():
        model(de.KeyedJaggedTensor(keys, ids, lengths=lengths)).values().backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    return trace(step)


def test_the_trace_sees_work_for_each_item():
    small, large = (trace(lambda n=n: [each + 1 for each in range(n)], __file__)[0] for n in (8, 64))
    assert large - small >= 56


@pytest.mark.parametrize(("world", "rule"), [(1, "RowWiseAdagrad"), (1, "Adam"), (2, "Adam")])
def test_more_tables_add_no_bytecode_and_no_call(world, rule):
    few, many = (simulate(world, traced_step, tables, rule)[0] for tables in (8, 64))
    assert many[:2] == few[:2]


def test_the_architecture_page_counts_the_files_of_a_step():
    ((_, _, files),) = simulate(1, traced_step, 8, "Adam")
    page = (Path(de.__file__).parents[1] / "docs" / "architecture.md").read_text()
    assert f"enters {len(files)} files" in page, sorted(files)
