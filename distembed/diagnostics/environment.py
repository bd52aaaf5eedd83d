"""Describes the software and hardware that the kernels would run on."""

import os
import platform
from dataclasses import fields
from importlib import import_module, metadata
from importlib.util import find_spec

import torch
import torch.distributed as dist

from distembed import flags
from distembed.job import CommandError, Job
from distembed.planning import Topology
from distembed.planning.formatting import counted
from distembed_kernels import registry
from distembed_kernels.accelerator import default_accelerator, require_triton

_PACKAGES = ("distembed", "torch", "triton", "numba", "numpy", "omegaconf", "pyarrow")


def backend_on(device: torch.device) -> str:
    """Returns the name of the kernels' backend on `device`. Raises `CommandError` if it cannot run there."""
    try:
        backend = registry.backend(device)
        if backend == "triton":
            require_triton()
    except (RuntimeError, ValueError) as error:  # a bad flag, or one that does not suit the device
        raise CommandError(str(error)) from None
    return backend


def is_interpreted(device: torch.device) -> bool:
    """Whether the kernels for `device` run in Triton's interpreter."""
    return backend_on(device) == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def needs_compiler(device: torch.device) -> bool:
    """Whether the kernels for `device` are compiled by Triton, which needs a C compiler."""
    return backend_on(device) == "triton" and not is_interpreted(device)


def describe(device: torch.device) -> list[tuple[str, str]]:
    """Returns the versions, devices, backend and flags, as pairs of a heading and its text."""
    backend = backend_on(device) + (" (interpreted)" if is_interpreted(device) else "")
    threads = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
    collectives = [
        name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)
    ]
    return [
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)),
        ("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {threads}"),
        *(_describe_gpus() or [("gpu", "none")]),
        ("collectives", ", ".join(collectives) or "none"),
        ("backend", f"{backend} on {device}"),
        ("flags", ", ".join(f"{f.name}={str(flags.value(f.name)).lower()}" for f in fields(flags.Flags))),
    ]


def describe_group(job: Job) -> str:
    """Describes the job's ranks, nodes and collective backend in one line."""
    if job.group is None:
        return "one, with no process group"
    nodes = Topology.detect(job.group, job.device).nodes
    return f"{job.world_size} in {counted(nodes, 'node')}, over {dist.get_backend(job.group)}"


def _version(package: str) -> str:
    if package == "triton" and find_spec("triton"):  # ROCm's is installed under another name
        return import_module("triton").__version__
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _describe_gpus() -> list[tuple[str, str]]:
    """Returns a pair for each GPU: its device, such as `cuda:0`, and a text on its model and memory."""
    accelerator = default_accelerator()
    if accelerator is None:
        return []
    lines = []
    for index in range(torch.accelerator.device_count()):
        gpu = torch.get_device_module(accelerator).get_device_properties(index)
        text = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        if accelerator.type == "cuda":  # torch has no general call for these
            toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
            text += f", compute {gpu.major}.{gpu.minor}, {toolkit}"
        lines.append((f"{accelerator.type}:{index}", text))
    return lines
