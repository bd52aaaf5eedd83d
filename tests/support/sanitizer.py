"""Watches the memory accesses of interpreted Triton kernels for faults that only a GPU would show."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


@contextlib.contextmanager
def watch(reachable):
    """Fails a launch that leaves its buffers, claims a false alignment, or has programs that race.

    Its buffers are its arguments and the list `reachable`. Programs race if one writes, other than
    atomically, where another reads or writes. Races within a program go unseen.
    """
    builder = interpreter.interpreter_builder
    load, store, run = (
        builder.create_masked_load,
        builder.create_masked_store,
        interpreter.InterpretedFunction.run,
    )
    spans, accesses = np.zeros((2, 1), np.uint64), []

    def note(pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        span = spans[0].searchsorted(addresses, "right") - 1
        assert (addresses < spans[1][span]).all(), "an access outside every buffer"
        accesses.append((addresses, hash(builder.grid_idx), writes))

    def watched_load(pointers, mask, *rest, **options):
        note(pointers, mask, False)
        return load(pointers, mask, *rest, **options)

    def watched_store(pointers, value, mask, *rest):
        note(pointers, mask, True)
        return store(pointers, value, mask, *rest)

    def watched_hint(handle, name, values):
        assert name != "tt.divisibility" or not (handle.data % values[-1]).any(), "a false alignment"

    def watched_run(kernel, *arguments, **options):
        nonlocal spans
        tensors = [t for t in tree_leaves((reachable, arguments, options)) if isinstance(t, torch.Tensor)]
        edges = sorted([(0, 0), *((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)])
        spans = np.maximum.accumulate(np.array(edges, np.uint64).T, axis=1)
        accesses.clear()
        run(kernel, *arguments, **options)
        _assert_no_race(kernel.__name__, accesses)

    with (
        mock.patch.multiple(builder, create_masked_load=watched_load, create_masked_store=watched_store),
        mock.patch.object(interpreter.TensorHandle, "set_attr", watched_hint),
        mock.patch.object(interpreter.InterpretedFunction, "run", watched_run),
    ):
        yield


def _assert_no_race(name, accesses):
    if not accesses:
        return
    parts, programs, writes = zip(*accesses, strict=True)
    addresses, sizes = np.concatenate(parts), [len(part) for part in parts]
    order = addresses.argsort()
    addresses, programs, writes = (
        addresses[order],
        np.repeat(programs, sizes)[order],
        np.repeat(writes, sizes)[order],
    )
    shared = addresses[1:][(addresses[1:] == addresses[:-1]) & (programs[1:] != programs[:-1])]
    assert not np.isin(addresses[writes], shared).any(), f"programs of {name} race"
