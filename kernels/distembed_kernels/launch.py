"""The host side of a Triton launch: the right device, and small tables sent there without waiting."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_interpreter = threading.Lock()  # it keeps the running program in globals


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    from triton.runtime import interpreter

    def _mend(tensor: type, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
        """That interpreter fails on `range(tensor)` from NumPy 2.4 on."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _mend


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that arguments annotated `tl.int32` or `tl.int64` never cause a recompilation.

    Triton otherwise compiles again when a size becomes 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters
    sizes = [name for name, p in parameters.items() if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def cdiv(count: Any, size: int) -> Any:
    """Rounds up; `triton.cdiv` costs microseconds on the host."""
    return (count + size - 1) // size


def launch(
    function: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Runs a kernel on the current stream of `device`, which need not be the current device."""
    if 0 in grid:
        return
    if device.type != "cuda":
        with _interpreter, np.errstate(all="ignore"):  # masked lanes divide by zero, as they do on a GPU
            function[grid](*arguments, **options)
    elif isinstance(function, triton.JITFunction):
        if torch.version.hip:
            options.pop("maxnreg", None)  # NVIDIA's alone
        with torch.cuda.device(device):
            function[grid](*arguments, **options)
    else:  # the interpreter would follow the tables' device addresses on the host
        raise RuntimeError(f"TRITON_INTERPRET=1 needs CPU tensors, found {device}")


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A read-only copy on `device` of a small host array, cached on its content. Never waits."""
    array = values.numpy() if isinstance(values, Tensor) else values
    stream = 0
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():  # a replay would read it after the cache has let it go
            raise RuntimeError("distembed's kernels cannot be captured in a CUDA graph")
        # A copy per stream: only the stream that made one is sure to find it written, and not yet reused.
        stream = torch.cuda.current_stream(device).cuda_stream
    return _upload(array.tobytes(), array.dtype, array.shape, device, stream)


@functools.lru_cache(maxsize=1024)
def _upload(
    content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: torch.device, stream: int
) -> Tensor:
    host = torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.clone()
