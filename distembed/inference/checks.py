"""Checks on tensor contents that survive `torch.export` and AOTInductor."""

import torch
from torch import Tensor

from distembed.errors import InputError


def assert_none(faults: Tensor, message: str) -> None:
    """Raises `InputError`, or `RuntimeError` from a traced program, unless the one element of `faults` is 0.

    A compiler may run later work before the check, so that work must be safe on bad input too.
    """
    if torch.compiler.is_compiling():
        # A device-side assert would end the process or its CUDA context; this one runs on the host.
        torch.ops.aten._assert_scalar(faults.item() <= 0, message)
    elif not faults.is_meta and faults.item():
        raise InputError(message)
