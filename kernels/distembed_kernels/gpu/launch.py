"""The host side of a Triton launch: picks the device, and uploads small arrays without waiting."""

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

from distembed_kernels.memory import is_capturing, stream_id, to_device

_interpreter = threading.Lock()  # it keeps the running program in globals


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    from triton.runtime import interpreter

    def _patch_tensor_index(tensor: type, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
        """Patches Triton 3.6's interpreter, which fails on `range(tensor)` from NumPy 2.4 on."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor_index

if triton.knobs.runtime.interpret:
    from triton.runtime import interpreter

    def _splat(
        builder: Any,
        block: Any,
        scalar: Any,
        splat: Any = interpreter.InterpreterBuilder.create_splat,
    ) -> Any:
        """Broadcasts a scalar in Triton's interpreter, keeping a comparison's result boolean. The interpreter
        would broadcast it as integers, and from Triton 3.9 on loads and stores refuse such a mask.
        """
        is_flag = scalar.data.dtype == np.bool_
        return splat(builder, block, interpreter.TensorHandle(scalar.data, tl.int1) if is_flag else scalar)

    interpreter.InterpreterBuilder.create_splat = _splat


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that arguments annotated `tl.int32` or `tl.int64` never cause a recompilation.

    Triton otherwise compiles again when a size becomes 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters
    sizes = [name for name, p in parameters.items() if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def cdiv(count: Any, size: int) -> Any:
    """Divides and rounds up. `triton.cdiv` costs microseconds on the host."""
    return (count + size - 1) // size


def options_for_amd(options: dict[str, Any]) -> dict[str, Any]:
    """Adapts launch options to AMD GPUs: drops the register limit, which their compiler does not take, and
    halves the warps of tiled kernels, since a warp there has 64 threads.
    """
    options = {name: value for name, value in options.items() if name != "maxnreg"}
    if "BUFFER_ALIGN" in options:  # the tiles of `tiling.Kind`
        options["num_warps"] = max(options["num_warps"] // 2, 1)
    return options


def launch(
    function: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Launches a Triton kernel on the current stream of `device`. An empty grid launches nothing."""
    if 0 in grid:
        return
    if device.type != "cpu" and isinstance(function, triton.JITFunction):
        if torch.version.hip:
            options = options_for_amd(options)
        module = torch.get_device_module(device)
        if module.current_device() == device.index:
            function[grid](*arguments, **options)
        else:
            with module.device(device):
                function[grid](*arguments, **options)
    elif device.type == "cuda":  # the interpreter would follow the tables' device addresses on the host
        raise RuntimeError(f"TRITON_INTERPRET=1 needs CPU tensors, found {device}")
    else:
        with _interpreter, np.errstate(all="ignore"):  # masked lanes divide by zero, as they do on a GPU
            function[grid](*arguments, **options)


def upload_cached(device: torch.device, *arrays: np.ndarray) -> tuple[Tensor, ...]:
    """Returns read-only copies on `device` of small host arrays, cached by content. It never waits.

    It serves the ops of exported programs, which have no object to keep a launch plan in. Raises
    `RuntimeError` while a CUDA graph is being captured.
    """
    # A replay would read them after the cache has let them go.
    if is_capturing(device):
        raise RuntimeError("lookups in quantised tables cannot be captured in a CUDA graph")
    described = tuple((array.tobytes(), array.dtype, array.shape) for array in arrays)
    return _upload_once(described, device, stream_id(device))


@functools.lru_cache(maxsize=1024)
def _upload_once(
    described: tuple[tuple[bytes, np.dtype, tuple[int, ...]], ...], device: torch.device, stream: int
) -> tuple[Tensor, ...]:
    """Uploads arrays, given as bytes, dtype and shape, in one transfer. Each `stream` caches its own."""
    # Triton compiles again for a pointer that is not a multiple of 16.
    padded = [content + bytes(16 - len(content) % 16) for content, _, _ in described]
    whole = to_device(torch.frombuffer(bytearray().join(padded), dtype=torch.uint8), device)
    parts = whole.split_with_sizes([len(content) for content in padded])
    return tuple(
        part[: len(content)].view(torch.from_numpy(np.empty(0, dtype)).dtype).view(shape)
        for part, (content, dtype, shape) in zip(parts, described, strict=True)
    )
