"""A call begun ahead of its `forward`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from distembed.engine.call import Call, Engine
from distembed.errors import InputError
from distembed.jagged import is_batch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Prefetched:
    """Pass it to the same collection's `forward` in place of the batch."""

    def __init__(self, engine: Engine, features: Any, parameters: Sequence[Tensor]) -> None:
        self._engine, device = engine, parameters[0].device
        self._stream = _side_stream(device) if device.type == "cuda" else None
        self._outcome: Call | InputError
        if self._stream is not None:
            found = features.values() if is_batch(features) else None
            if isinstance(found, Tensor) and found.is_cpu:  # needs nothing that the GPU is working on
                with self._aside():
                    features = features.to(device, non_blocking=True)
            else:
                self._stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with self._aside():
                self._outcome = call = engine.start(features, parameters)
        except InputError as error:  # it belongs to this batch's step, not to the one under way
            self._outcome = error
        else:
            if engine.cached:  # on the main stream, whose kernels write the cache
                self._hand_over(call)
                call.warm()

    def claim(self, engine: Engine) -> Call:
        if engine is not self._engine:
            raise InputError("the batch was prefetched by another collection")
        if isinstance(self._outcome, InputError):
            raise self._outcome
        self._hand_over(self._outcome)
        return self._outcome

    def _aside(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _hand_over(self, call: Call) -> None:
        if self._stream is None:
            return
        with self._aside():
            made = call.arrive()
        main = torch.cuda.current_stream(self._stream.device)
        main.wait_stream(self._stream)
        for tensor in tree_leaves(made):
            if isinstance(tensor, Tensor) and tensor.is_cuda:
                tensor.record_stream(main)  # or the next prefetch could be given memory still in use
        self._stream = None
