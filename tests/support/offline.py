"""Compiles for real GPUs, without one, the Triton kernels that a piece of code launches.

    with offline.record() as launches:
        lookup(...)                       # under the triton backend
    for built in offline.build(launches):
        assert built.spilled == 0
        assert built.load_bits("tl.load(rows") == {128}

Kernels must be module-level names. Each distinct launch costs about half a CPU-second per target.
"""

import contextlib
import linecache
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import KernelInterface, create_function_from_signature

import distembed_kernels
from distembed_kernels.gpu.launch import options_for_amd

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class Pointer:
    """All that the compiler learns of a tensor."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment

    def ptr_range(self):
        return 0


@dataclass
class Launch:
    module: str
    name: str
    grid: tuple
    arguments: tuple
    options: dict


@dataclass
class Built:
    launch: Launch  # the first that needed this binary
    target: str
    registers: int
    spilled: int  # bytes of stack per thread
    shared: int  # bytes of shared memory
    loads: list  # (bits, the line of source) for each global load instruction
    assembly: str  # PTX or AMDGCN
    layouts: str  # Triton's GPU IR

    @property
    def name(self):
        return self.launch.name

    def load_bits(self, source=""):
        """The widths of the loads whose line of source contains `source`."""
        return {bits for bits, line in self.loads if source in line}

    def __repr__(self):
        return f"{self.name} for {self.target} with {self.launch.options}"


@contextlib.contextmanager
def record():
    """Yields a list that gains every launch made inside the block. The kernels still run."""
    launches = []

    def freeze(value):
        if isinstance(value, torch.Tensor):
            return Pointer(value.dtype, value.data_ptr() % 16)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(freeze, value))
        return value

    def subscript(kernel, grid):
        def run(*arguments, **options):
            frozen = {name: freeze(value) for name, value in options.items()}
            shape = () if callable(grid) else grid
            launches.append(
                Launch(kernel.fn.__module__, kernel.fn.__name__, shape, freeze(arguments), frozen)
            )
            return kernel.run(*arguments, grid=grid, warmup=False, **options)

        return run

    with mock.patch.object(KernelInterface, "__getitem__", subscript):
        yield launches


def keys(launches):
    """The distinct binaries that the launches need, as Triton keys them. Compiles nothing."""
    backend, found = make_backend(TARGETS["sm_90"]), set()
    for launch in launches:
        kernel = getattr(import_module(launch.module), launch.name)
        if not isinstance(kernel, triton.JITFunction):
            kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        found.add((launch.module, launch.name, str(bind(*launch.arguments, **launch.options)[1:])))
    return found


def build(launches, targets=tuple(TARGETS), timeout=900):
    """One `Built` for each target and each binary that the launches need."""
    assert launches, "nothing was launched"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "launches")
        path.write_bytes(pickle.dumps((launches, targets)))
        done = subprocess.run(
            [sys.executable, "-c", f"from tests.support.offline import _serve; _serve({str(path)!r})"],
            cwd=Path(__file__).parents[2],
            env=environment,
            timeout=timeout,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(path.read_bytes())


def _serve(path):
    launches, targets = pickle.loads(Path(path).read_bytes())
    found = {}
    for target in targets:
        # With a stand-in driver, Triton's own launch path picks the signature, hints and options.
        driver = SimpleNamespace(
            get_current_device=lambda target=target: target,
            get_current_stream=lambda device: 0,
            get_current_target=lambda target=target: TARGETS[target],
        )
        triton.runtime.driver.set_active(driver)
        for launch in launches:
            kernel = getattr(import_module(launch.module), launch.name)
            options = options_for_amd(launch.options) if TARGETS[target].backend == "hip" else launch.options
            binary = kernel.run(*launch.arguments, grid=None, warmup=True, **options)
            if binary.hash not in found:
                found[binary.hash] = _inspect(launch, target, binary)
    Path(path).write_bytes(pickle.dumps(list(found.values())))


def _inspect(launch, target, binary):
    if TARGETS[target].backend == "hip":
        assembly = binary.asm["amdgcn"]
        usage, patterns = assembly, (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        assembly = binary.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage, patterns = subprocess.check_output(command, text=True), (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    loads = list(_loads(assembly))
    return Built(
        launch, target, registers, spilled, binary.metadata.shared, loads, assembly, binary.asm["ttgir"]
    )


def _in_this_checkout(path):
    """A binary from Triton's cache names the files of the checkout that built it, which may be gone."""
    _, package, inside = path.rpartition("/distembed_kernels/")
    return str(Path(distembed_kernels.__file__).parent / inside) if package else path


def _loads(assembly):
    files = {
        number: _in_this_checkout(os.path.join(*re.findall(r'"([^"]*)"', names)))
        for number, names in re.findall(r"\.file\s+(\d+)\s+(.*)", assembly)
    }
    source, inline = "", False
    for line in assembly.splitlines():
        if found := re.search(r"// (begin|end) inline asm", line):
            inline = found[1] == "begin"  # Triton 3.8 numbers its lines as if they were the source's next
        elif not inline and (found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line)):
            source = linecache.getline(files[found[1]], int(found[2])).strip()
        elif found := re.search(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", line):
            yield int(found[1] or 1) * int(found[2]), source
        elif found := re.search(r"\b(?:global|buffer|flat)_load_[us]?(byte|short|dword)(?:x(\d))?", line):
            yield {"byte": 8, "short": 16, "dword": 32}[found[1]] * int(found[2] or 1), source
