import subprocess
import sys
import zipfile

import pytest
import torch

import distembed as de
from tests.shared_embedding.oracle import Tied

ROWS = 600
EXAMPLE = (torch.tensor([[0, 599, 5], [5, 5, 17]]),)


@pytest.fixture(scope="module")
def model():
    return de.quantize_shared_embeddings(Tied(ROWS, 256, bias=True), 3).eval()


def our_ops(program):
    return [str(node.target) for node in program.graph.nodes if str(node.target).startswith("distembed")]


def check_file(path, model):
    """The file holds the buffer once and little else, and matches eager at other sizes."""
    with zipfile.ZipFile(path) as archive:
        stored = sum(item.file_size for item in archive.infolist() if "/data/" in item.filename)
    once = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert once <= stored < once + model.embed.packed.nbytes / 4
    program = torch.export.load(path)
    run = program.module()
    for shape in ((1, 1), (7, 2), (3, 0)):
        ids = torch.randint(ROWS, shape)
        torch.testing.assert_close(run(ids), model(ids), rtol=1e-5, atol=5e-5)
    for bad in (ROWS, -1):
        with pytest.raises((IndexError, RuntimeError), match="0 to 599"):
            run(torch.tensor([[1, bad]]))
    return program


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(model, strict, tmp_path):
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, EXAMPLE, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    program = check_file(tmp_path / "model.pt2", model)
    assert our_ops(program) == ["distembed.shared_lookup.default", "distembed.shared_linear.default"]


@pytest.mark.parametrize("portable", [False, True])
def test_export(model, portable, tmp_path):
    de.export(model, EXAMPLE, tmp_path / "model.pt2", portable=portable)
    program = check_file(tmp_path / "model.pt2", model)
    assert len(our_ops(program)) == (0 if portable else 2)
    values = [node.meta.get("val") for node in program.graph.nodes]
    sizes = [value.numel() for value in values if isinstance(value, torch.Tensor)]
    assert max(size for size in sizes if isinstance(size, int)) < ROWS * 256


def test_compile_needs_no_graph_break(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*EXAMPLE), model(*EXAMPLE))


@pytest.mark.slow
def test_a_portable_file_runs_on_torch_alone_and_under_aotinductor(model, tmp_path):
    de.export(model, EXAMPLE, tmp_path / "model.pt2")
    ids = torch.randint(ROWS, (3, 5))
    torch.save((ids, model(ids).detach()), tmp_path / "case.pt")
    script = """
import sys
sys.modules["distembed"] = sys.modules["distembed_kernels"] = None
import pytest, torch, torch._inductor
program, (ids, expected) = torch.export.load("model.pt2"), torch.load("case.pt")
package = torch._inductor.aoti_compile_and_package(program, package_path="compiled.pt2")
for run in (program.module(), torch._inductor.aoti_load_package(package)):
    pytest.raises(RuntimeError, run, ids - 600)
    torch.testing.assert_close(run(ids), expected, rtol=1e-5, atol=5e-5)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=900)
