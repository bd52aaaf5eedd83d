"""Checks on tensor contents that survive `torch.export` and AOTInductor."""

import torch
from torch import Tensor
from torch.fx import Graph

from distembed.errors import InputError


def assert_none(faults: Tensor, message: str) -> None:
    """Raises `InputError`, or `RuntimeError` from a traced program, unless the one element of `faults` is 0.

    A compiler may run later work before the check, so that work must be safe on bad input too.
    """
    if torch.compiler.is_compiling():
        # A device-side assert would end the process or its CUDA context; these run on the host.
        count = faults.item()
        torch._check(count <= 0)
        torch.ops.aten._assert_scalar(count < 1, message)  # implied, so export keeps it with its message
    elif not faults.is_meta and faults.item():
        raise InputError(message)


def restore_messages(graph: Graph) -> None:
    """Export puts its own form of a check first, with a message that names only a symbol. This gives it the
    message of the check that it came from."""
    checks = graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    subjects = {check: tuple(getattr(check.args[0], "all_input_nodes", ())) for check in checks}
    worded = [check for check in checks if not str(check.args[1]).startswith("Runtime assertion failed")]
    messages = {subjects[check]: check.args[1] for check in worded}
    for check in checks:
        if check not in worded and subjects[check] in messages:
            check.update_arg(1, messages[subjects[check]])
