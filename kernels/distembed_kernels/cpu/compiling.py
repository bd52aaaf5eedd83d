"""Compiles Numba kernels on first use and caches them on disk, through Numba's private hooks."""

import functools
import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

_log = logging.getLogger("distembed")


@functools.cache
def _sources() -> bytes:
    """A digest of all the source files that a CPU kernel can be built from."""
    digest = hashlib.blake2b(digest_size=16)
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if not path.name.startswith("gpu") and path.parent.name != "gpu":
            digest.update(path.read_bytes())
    return digest.digest()


class _CacheFiles(IndexDataCacheFile):
    """Cache files that each record which kernel they hold.

    Numba writes the index before the code, and reuses the names of stale files. So the index can name the
    wrong code, while another rank saves or after a save has failed.
    """

    def save(self, key: Any, data: Any) -> None:
        """Writes a compiled kernel to the disk cache, with a label that identifies it. Ignores `OSError`."""
        with suppress(OSError):  # a full disk only costs the next run a compilation
            super().save(key, (self._label(key), self._dump(data)))

    def load(self, key: Any) -> Any:
        """Returns the cached kernel for `key`, or None if it is absent or its file holds another kernel."""
        found = super().load(key)
        return pickle.loads(found[1]) if found and found[0] == self._label(key) else None

    def _label(self, key: Any) -> tuple[object, ...]:
        """Returns what identifies a cached kernel: Numba's version, the digest of the sources, and `key`."""
        return self._version, self._source_stamp, key


class _Cache(FunctionCache):
    """A cache that any edit to the package makes stale. Numba's own watches only the kernel's file."""

    announced = False

    def __init__(self, function: Callable[..., Any]) -> None:
        """Sets up the disk cache of `function`, stamped with a digest of its own and the package's source."""
        super().__init__(function)
        own_source = Path(function.__code__.co_filename).read_bytes()
        stamp = hashlib.blake2b(own_source, key=_sources()).digest()
        self._cache_file = _CacheFiles(self._cache_path, self._impl.filename_base, stamp)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Returns the cache key of a compiled kernel: its signature and the target CPU."""
        # Variants have names of their own. Their closures pickle differently in every process.
        return sig, codegen.magic_tuple()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Loads the kernel for `sig` from the cache. On a miss it announces compilation, and returns None."""
        found = super().load_overload(sig, target_context)
        if found is None:
            _announce("Each takes a few seconds, and is then kept for later runs.")
        return found


def _announce(advice: str) -> None:
    """Logs that kernels are being compiled, followed by `advice`; only once, and only on local rank 0."""
    if not _Cache.announced and os.environ.get("LOCAL_RANK", "0") == "0":
        _log.warning("distembed is compiling the CPU kernels that this job uses. %s", advice)
    _Cache.announced = True


def jit(function: Callable[..., Any], **options: bool) -> Any:
    """`numba.njit` for a kernel that Python calls: it releases the GIL, and is cached on disk."""
    kernel = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    try:
        kernel._cache = _Cache(function)
    except RuntimeError:  # no folder is writable
        _announce("To keep them for later runs, set NUMBA_CACHE_DIR to a folder that it can write to.")
    return kernel


class Variants:
    """Specialisations of a function, such as one per tile width. A job compiles only those that it uses.

    `make(*key)` returns a specialisation, whose arguments have the types of `examples` and whose result is an
    integer. A kernel is handed `address(*key)`, and runs it with `call(address, (arguments, ...))`.
    """

    def __init__(self, make: Callable[..., Callable[..., int]], *examples: object) -> None:
        """Keeps the factory `make`, and takes the specialisations' argument types from `examples`."""
        self._make, self._types = make, tuple(map(numba.typeof, examples))
        self._compiled: dict[tuple[Hashable, ...], tuple[int, object]] = {}
        self.call = _indirect_call(self._types)

    def address(self, *key: Hashable) -> int:
        """Returns the machine address of the function `make(*key)`, which is compiled on first use."""
        if key not in self._compiled:
            function = self._make(*key)
            function.__qualname__ = "_".join(map(str, (self._make.__name__, *key)))  # names its cache files
            kernel = jit(function, no_cpython_wrapper=True)
            kernel.compile(types.int64(*self._types))
            (result,) = kernel.overloads.values()
            address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
            self._compiled.setdefault(key, (address, kernel))
        return self._compiled[key][0]


def _indirect_call(argument_types: tuple[Any, ...]) -> Any:
    """Returns an intrinsic that calls a compiled function by its address."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the LLVM IR that calls the function at an address, and passes on any error."""
        convention, arguments = context.call_conv, cgutils.unpack_tuple(builder, values[1])
        kind = convention.get_function_type(types.int64, argument_types)
        function = builder.inttoptr(values[0], kind.as_pointer())
        status, result = convention.call_function(builder, function, types.int64, argument_types, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    @intrinsic
    def call(_: Context, address: Type, arguments: Type) -> tuple[Signature, Callable]:
        """Calls the compiled function at `address` with a tuple of arguments, and returns its int64."""
        return types.int64(types.int64, types.Tuple(argument_types)), emit

    return call
