"""Describes the software and hardware that the kernels would run on."""

import os
import platform
from dataclasses import fields
from importlib import metadata

import torch
import torch.distributed as dist

from distembed import flags
from distembed.experiment.errors import ConfigError
from distembed_kernels import registry

_PACKAGES = ("distembed", "torch", "triton", "numba", "numpy", "omegaconf", "pyarrow")


def device_named(kind: str) -> torch.device:
    if kind == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"--device cuda, but torch {torch.__version__} finds no GPU")
    if kind == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def backend_on(device: torch.device) -> str:
    try:
        return registry.backend(device)
    except (RuntimeError, ValueError) as error:  # a bad flag, or one that does not suit the device
        raise ConfigError(str(error)) from None


def is_interpreted(device: torch.device) -> bool:
    return backend_on(device) == "triton" and device.type == "cpu"


def describe(device: torch.device) -> list[tuple[str, str]]:
    """Headings and their text."""
    backend = backend_on(device) + (" (interpreted)" if is_interpreted(device) else "")
    threads = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
    collectives = [
        name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)
    ]
    return [
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)),
        ("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {threads}"),
        *([(f"cuda:{n}", _gpu(n)) for n in range(torch.cuda.device_count())] or [("gpu", "none")]),
        ("collectives", ", ".join(collectives) or "none"),
        ("backend", f"{backend} on {device}"),
        ("flags", ", ".join(f"{f.name}={str(flags.value(f.name)).lower()}" for f in fields(flags.Flags))),
    ]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _gpu(number: int) -> str:
    gpu = torch.cuda.get_device_properties(number)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{gpu.name}, compute {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, {toolkit}"
