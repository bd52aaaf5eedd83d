"""Named ranges for `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext

import torch

_NOTHING = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """A range costs as much as a small lookup, so it exists only while a profiler runs."""
    return (
        torch.profiler.record_function(f"distembed.{name}")
        if torch.autograd._profiler_enabled()
        else _NOTHING
    )
