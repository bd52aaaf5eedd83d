"""The checks that a rank makes alone: every kernel against its reference, and the tools that Triton needs."""

import os
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import distembed as de
from distembed._torch import pytree
from distembed.diagnostics import kernel_cases
from distembed.diagnostics.environment import is_interpreted


def kernel_checks(device: torch.device) -> dict[str, Callable[[], None]]:
    """Returns, by op name, a function that raises `AssertionError` if the op differs from its reference."""
    by_op = defaultdict(list)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        # Races show only when many programs run at once, and the interpreter runs them one by one.
        for name, *call in kernel_cases.calls(4 if is_interpreted(device) else 2048):
            by_op[name].append(call)
    return {name: partial(_compare_with_reference, name, calls, device) for name, calls in by_op.items()}


def _compare_with_reference(name: str, calls: list[Any], device: torch.device) -> None:
    """Raises `AssertionError` if any test call of the op `name` gives other results on `device` than with the
    reference backend, or in a second run.
    """
    for function, arguments in calls:
        with de.flags.override(backend="reference"):
            expected = run_call(function, arguments, torch.device("cpu"))
        found = run_call(function, arguments, device)
        for mine, wanted in zip(found, expected, strict=True):
            # Sums are taken in another order, after which half precision may round the other way.
            slack = 2e-3 if wanted.is_floating_point() and name != "initialise" else 0
            step = torch.finfo(wanted.dtype).eps if slack else 0
            torch.testing.assert_close(mine, wanted, rtol=slack + step, atol=slack)
        if is_interpreted(device):
            continue
        if not all(map(torch.equal, found, run_call(function, arguments, device))):
            raise AssertionError("two runs on the same input differ")


def run_call(function: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> list[Tensor]:
    """Runs `function` on copies of `arguments` on `device`. Returns, on the CPU, every tensor among its
    results and then among those arguments, which it may have changed in place.
    """
    placed = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)
    return [
        leaf.cpu() for leaf in pytree.tree_leaves((function(*placed), placed)) if isinstance(leaf, Tensor)
    ]


def check_compiler() -> None:
    """Raises `RuntimeError` unless the C compiler that Triton would use can build a Python extension."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None or shutil.which(compiler) is None:
        found = f"CC is {compiler!r}, which was not found" if compiler else "found neither gcc nor clang"
        raise RuntimeError(f"Triton needs a C compiler, but {found}; install gcc, or set CC to a compiler")
    headers = Path(sysconfig.get_config_var("INCLUDEPY"))
    if not (headers / "Python.h").is_file():
        raise RuntimeError(
            f"Triton needs Python's headers, but {headers} has no Python.h; install them "
            f"(on Debian and Ubuntu, python{sysconfig.get_python_version()}-dev)"
        )
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{compiler} cannot compile a Python extension, as Triton must: {done.stderr}")
