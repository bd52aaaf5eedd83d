"""Finds the accelerator that the Triton kernels run on."""

from importlib.util import find_spec

import torch


def default_accelerator() -> torch.device | None:
    """This machine's accelerator, without an index, or None if it has none that the kernels support.

    They support CUDA, which is also ROCm's name in torch, and a backend registered as PrivateUse1.
    Others, such as Apple's `mps`, give None, so that the work stays on the CPU.
    """
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or not has_kernels(found):
        return None
    return torch.device(found.type)


def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels run on this type of device."""
    # Once a PrivateUse1 backend has a name, that device reports it as its type.
    return device.type in ("cuda", torch.device("privateuseone").type)


def require_triton() -> None:
    """Raises `RuntimeError` if Triton is missing. It is not a dependency: torch's GPU builds bring it."""
    if find_spec("triton") is None:
        raise RuntimeError(
            "the GPU kernels need Triton, which is not installed; reinstall torch's CUDA or ROCm build with "
            "its dependencies, or for an NVIDIA GPU run `pip install triton`"
        )
