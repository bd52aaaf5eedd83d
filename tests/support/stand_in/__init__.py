"""A stand-in accelerator, `pretend`, that computes on the host and checks what a GPU leaves to chance.

Importing this package changes nothing. `install()` registers the device for the life of the process, so tests
reach it through the `on_device` and `on_stand_in` fixtures of tests/device/conftest.py:

    def step(group, device):                       # runs on each rank, in a worker process
        with stand_in.watch() as trace:
            ...
            stand_in.mark("dense layers")
        return trace

    def test_step(on_stand_in):
        for trace in on_stand_in(2, step):
            assert trace.waits.total() == 1 and trace.launches.total() <= 30
            assert trace.positions("collective")[0] < trace.positions("mark")[0]

`python -m tests.support.stand_in [-m module | script.py] [arguments]` runs a program on it, also under
torchrun. `simulate(size, function, *args)` runs ranks as threads of one worker.

A launch is a Triton kernel, a torch op that computes or copies, or a collective. The host waits when it
synchronises, reads a value, runs an op whose output size depends on data, or makes a copy that blocks.

Mixed devices, `.numpy()`, and a kernel that is given host memory or leaves its tensors raise at once. These
faults are collected, and fail the test or the program unless `take_faults()` has taken them:

- `race`: two streams use the same bytes, one of them writing, with nothing to order them. Allocating
  counts as writing, since the stream's earlier work may still use that memory.
- `collective`: the same, where the first use is an async collective that has not been waited for.
- `freed`: memory is freed while another stream than its own may use it, with no `record_stream`.
- `pinned refill`: pinned memory changes before its copy to the device is awaited.
- `pinned read`: the host uses pinned memory before the copy into it is awaited.
- `replay`: a graph's replay uses memory that has been freed since the capture.
- `graph pool`: memory that a capture allocated is read before any replay has written it, or after the
  replay of a graph that was captured earlier into the same pool.

Graphs are captured with `torch.cuda`'s names, on `torch.get_device_module(device)`. Captured work does not
run, and a trace lists it as `captured`. A replay is one launch. It repeats that work on the same addresses
with the same plain arguments, and copies what pinned memory holds by then. What CUDA refuses in a capture
raises: a host wait, a copy of pageable memory, a side stream that is not joined, a wait for work outside
the capture, and an `AccumulateGrad` node that was left on the default stream. So does a collective.

Unlike a GPU, it runs backward on the caller's current stream, makes that stream wait for DDP's collectives at
once, and has no sparse tensors or `torch.compile`. Take streams and events from
`torch.get_device_module(device)`: `torch.Stream` and `torch.Event` order nothing here.
"""

from tests.support.stand_in.backend import install
from tests.support.stand_in.collectives import simulate
from tests.support.stand_in.record import StreamFault, mark, raise_faults, take_faults, watch
from tests.support.stand_in.streams import NAME

__all__ = ["NAME", "StreamFault", "install", "mark", "raise_faults", "simulate", "take_faults", "watch"]
