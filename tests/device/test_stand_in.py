"""The stand-in device itself. Each check is shown a planted fault, and the same code without the fault."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn

from distembed_kernels.accelerator import default_accelerator
from tests.support import stand_in
from tests.support.device_ranks import StandInRank

ROOT = Path(__file__).parents[2]


def faults():
    return {fault.kind for fault in stand_in.take_faults()}


def test_the_pytest_process_does_not_get_the_device(on_stand_in):
    assert on_stand_in(2, describe) == [("pretend", 0, 0), ("pretend", 1, 1)]
    assert not hasattr(torch, "pretend")


def describe(group, device):
    bare = (
        torch.ones(1).to(device.type),
        torch.tensor([1], device=device.type),
        torch.ones(1, device=device.type),
    )
    assert {tensor.device for tensor in bare} == {device}
    module = torch.get_device_module(device)
    assert module.current_stream(device) == module.current_stream() != module.Stream(device, priority=-1)
    assert default_accelerator() == torch.device(device.type)
    return torch.accelerator.current_accelerator().type, module.current_device(), device.index


def tensor_work(group, device):
    def work(device):
        values = torch.tensor([[3.0, -1.0, 2.0], [0.5, 8.0, -4.0]], device=device)
        grown, saved = torch.empty(0, device=device), io.BytesIO()
        torch.cumsum(values, 1, out=grown)
        values.t()[1].mul_(2)
        values[values < 0] = 7
        torch.save(values[1:], saved)
        saved.seek(0)
        assert values[1].data_ptr() - values.data_ptr() == 12
        assert values[1].untyped_storage().nbytes() == 24
        twin = copy.deepcopy(values).neg_()
        return grown, values.view(torch.int32), *values.sort(), values[values > 2], twin, torch.load(saved)

    assert {result.device for result in work(device)} == {device}
    return work(device), work("cpu")


def test_tensors_behave_as_on_the_cpu(on_device):
    [(got, want)] = on_device(1, tensor_work)
    torch.testing.assert_close(got, want)


def train(group, device):
    def run(device):
        torch.manual_seed(group.rank())
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        parallel = nn.parallel.DistributedDataParallel(model.to(device), process_group=group)
        for _ in range(3):
            parallel(torch.randn(4, 3).to(device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    return run(device), run("cpu")


def test_ddp_trains_as_on_the_cpu(on_device):
    (first, want), (second, _) = on_device(2, train)
    torch.testing.assert_close(first, want)
    torch.testing.assert_close(second, want)


def draw(group, device):
    torch.manual_seed(0)
    on_cpu = torch.rand(3)
    torch.manual_seed(0)
    first = torch.rand(3, device=device)
    assert torch.equal(torch.rand(3), on_cpu)  # the device has a generator of its own
    torch.get_device_module(device).manual_seed(0)
    assert torch.equal(torch.rand(3, device=device), first)
    own = [torch.rand(3, device=device, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)]
    assert torch.equal(*own) and not torch.equal(own[0], first)


def test_random_numbers_follow_their_seed(on_device):
    on_device(1, draw)


def autocast(group, device):
    layer = nn.Linear(2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        output = layer(torch.ones(1, 2, device=device))
    output.sum().backward()
    return output.dtype, layer.weight.grad.tolist()


def test_autocast_lowers_matrix_products(on_device):
    assert on_device(1, autocast) == [(torch.bfloat16, [[1, 1], [1, 1]])]


def fail_in_backward(group, device):
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda context, tensor: tensor + 1)
        backward = staticmethod(lambda context, grad: {}["backward"])

    leaf = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(KeyError, match="backward"):
        Failing.apply(leaf).sum().backward()
    assert leaf.grad is None
    leaf.register_hook(lambda grad: {}["hook"])
    with pytest.raises(KeyError, match="hook"):
        leaf.sum().backward()


def test_an_error_in_backward_reaches_the_caller(on_device):
    on_device(1, fail_in_backward)


@triton.jit
def _copy_by_address(addresses, out):
    source = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))


def address_of(tensor, device):
    return torch.tensor([tensor.data_ptr()], device=device)


def refuse(group, device):
    there, here = torch.ones(4, device=device), torch.ones(4)
    for other in here, torch.ones(4, device=f"{device.type}:3"):
        with pytest.raises(RuntimeError, match="same device"):
            there + other
    assert (there + torch.tensor(2.0)).tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="same device"):
        dist.all_to_all_single(there, here, group=group)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="with a tensor on cpu"):
        _copy_by_address[(1,)](address_of(there, device), here)
    with pytest.raises(RuntimeError, match="in no tensor of"):
        _copy_by_address[(1,)](address_of(here, device), there)
    short = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="in no tensor of"):
        _copy_by_address[(1,)](address_of(short, device), there)


def test_it_refuses_what_a_gpu_refuses(on_stand_in):
    on_stand_in(1, refuse)


def count(group, device):
    there, here = torch.ones(4, 4, device=device), torch.ones(4, 4)
    pinned, mask, address = here.pin_memory(), there > 0, address_of(there, device)
    cases = [  # waits, blocking uploads among them, launches
        (lambda: (there.view(-1)[1:], there.t(), torch.empty_like(there), here + 1), 0, 0, 0),
        (lambda: (there + 1).sum(), 0, 0, 2),
        (lambda: torch.zeros(2, device=device), 0, 0, 1),
        (lambda: _copy_by_address[(1,)](address, there), 0, 0, 1),
        (lambda: dist.all_reduce(there, group=group), 0, 0, 1),
        (lambda: there[0, 0].item(), 1, 0, 0),
        (lambda: there.tolist(), 1, 0, 0),
        (lambda: there.cpu(), 1, 0, 0),
        (lambda: there[mask], 1, 0, 0),
        (lambda: there.nonzero(), 1, 0, 0),
        (lambda: here.to(device), 1, 1, 1),
        (lambda: torch.tensor([1], device=device), 1, 1, 1),
        (lambda: pinned.to(device, non_blocking=True), 0, 0, 1),
        (lambda: there.to("cpu", non_blocking=True), 0, 0, 1),
        (lambda: pinned.copy_(there, non_blocking=True), 0, 0, 1),
        (lambda: here.copy_(there, non_blocking=True), 1, 0, 0),
        (lambda: pinned[:, 1].to(device, non_blocking=True), 1, 0, 1),
        (lambda: pinned[:, 1].copy_(there[0], non_blocking=True), 1, 0, 0),
        (lambda: torch.accelerator.synchronize(), 1, 0, 0),
    ]
    for work, *want in cases:
        with stand_in.watch() as trace:
            work()
        line = f"device/test_stand_in.py:{work.__code__.co_firstlineno}"
        assert [trace.waits.total(), trace.blocking_uploads.total(), trace.launches.total()] == want, line
        assert set(trace.waits) <= {line}


def test_waits_and_launches_are_counted(on_stand_in):
    on_stand_in(1, count)


def overlap(group, device):
    module = torch.get_device_module(device)
    side, pinned = module.Stream(device), torch.ones(2).pin_memory()
    leaf = torch.ones(2, device=device, requires_grad=True)
    side.wait_stream(module.current_stream(device))
    with stand_in.watch() as trace, module.stream(side):
        sent = pinned.to(device, non_blocking=True)
        work = dist.all_reduce(sent, group=group, async_op=True)
        stand_in.mark("dense")
        (-leaf).backward(leaf.detach())
        work.wait()
        earlier, later = side.record_event(), side.record_event()
        assert not earlier.query() and not work.is_completed()
        earlier.synchronize()
        assert earlier.query() and work.is_completed() and not later.query()
    return trace, sent


def test_the_trace_gives_the_order_and_the_streams(on_stand_in):
    for trace, total in on_stand_in(2, overlap):
        assert total.tolist() == [2, 2]
        assert trace.positions("launch", "neg") == [3, 4]
        assert [(entry.kind, entry.name, entry.stream.partition(" ")[0]) for entry in trace] == [
            ("copy", "to device", "side"),
            ("collective", "all_reduce", "group"),
            ("mark", "dense", ""),
            ("launch", "aten.neg.default", "side"),
            ("launch", "aten.neg.default", "side"),
            ("collective wait", "all_reduce", "side"),
            ("host wait", "Event.synchronize", "side"),
        ]


def two_streams(group, device, first, second, ordering):
    module = torch.get_device_module(device)
    main, side = module.current_stream(device), module.Stream(device)
    shared, other = torch.ones(8, device=device), torch.ones(4, device=device)
    to_shared, to_other = address_of(shared, device), address_of(other, device)
    uses = {
        "read": lambda: shared[:4].sum(),
        "write": lambda: shared[2:6].add_(1),
        "write elsewhere": lambda: shared[6:].add_(1),
        "kernel read": lambda: _copy_by_address[(1,)](to_shared, torch.empty_like(other)),
        "kernel write": lambda: _copy_by_address[(1,)](to_other, shared),
    }
    side.wait_stream(main)
    too_early = main.record_event()
    uses[first]()
    {
        "none": lambda: None,
        "early event": lambda: side.wait_event(too_early),
        "wrong way": lambda: main.wait_stream(side),
        "stream": lambda: side.wait_stream(main),
        "event": lambda: main.record_event().wait(side),
        "host": main.synchronize,
    }[ordering]()
    with module.stream(side):
        uses[second]()
    main.wait_stream(side)
    return faults()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("write", "read"),
        ("read", "write"),
        ("write", "write"),
        ("write", "kernel read"),
        ("kernel write", "read"),
    ],
)
def test_a_tensor_on_two_streams_needs_an_ordering(on_stand_in, first, second):
    for ordering in "none", "early event", "wrong way":
        assert on_stand_in(1, two_streams, first, second, ordering) == [{"race"}]
    for ordering in "stream", "event", "host":
        assert on_stand_in(1, two_streams, first, second, ordering) == [set()]


@pytest.mark.parametrize("uses", [("read", "read"), ("read", "kernel read"), ("write", "write elsewhere")])
def test_uses_that_do_not_conflict_need_no_ordering(on_stand_in, uses):
    assert on_stand_in(1, two_streams, *uses, "none") == [set()]


def exchange(group, device, early):
    sent = torch.arange(2.0, device=device) + 10 * group.rank()
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, [1, 1], [1, 1], group=group, async_op=True)
    uses = {"read output": received.sum, "write input": sent.zero_, "read input": sent.sum}
    uses[early]()
    del sent, uses["write input"], uses["read input"]  # the collective keeps its input alive
    work.wait()
    return received.tolist(), faults()


def exchange_on_threads(group, device, early):
    return stand_in.simulate(2, exchange, device, early)


@pytest.mark.parametrize("early", ["read output", "write input", "read input"])
def test_an_async_collective_must_be_waited_for(on_stand_in, early):
    found = set() if early == "read input" else {"collective"}
    want = [([0, 10], found), ([1, 11], found)]
    assert on_stand_in(2, exchange, early) == want
    assert on_stand_in(1, exchange_on_threads, early) == [want]


def collectives(group, device):
    mine = torch.tensor([group.rank() + 1], device=device)
    total, last, joined, parts = mine.clone(), mine.clone(), mine.new_empty(2), [mine.clone(), mine.clone()]
    dist.all_reduce(total, group=group)
    dist.broadcast(last, group=group, group_src=1)
    dist.all_gather_into_tensor(joined, mine, group=group)
    dist.all_gather(parts, mine, group=group, async_op=True).wait()
    dist.barrier(group)
    names = [f"rank {group.rank()}"]
    dist.broadcast_object_list(names, group=group, group_src=0, device=device)
    return torch.cat([total, last, joined, *parts]).tolist(), names


def test_collectives_move_the_data(on_device):
    assert on_device(2, collectives) == [([3, 2, 1, 2, 1, 2], ["rank 0"])] * 2


def free(group, device, care):
    module = torch.get_device_module(device)
    main, side = module.current_stream(device), module.Stream(device)
    with module.stream(side):
        tensor = torch.ones(4, device=device)
    main.wait_stream(side)
    view = tensor[1:]
    view.sum()
    del tensor
    assert not faults()
    {
        "none": lambda view: None,
        "wrong stream": lambda view: view.record_stream(side),
        "record_stream": lambda view: view.record_stream(main),
        "wait": lambda view: side.wait_stream(main),
        "host": lambda view: main.synchronize(),
    }[care](view)
    del view
    return faults()


def test_memory_used_on_another_stream_is_freed_with_care(on_stand_in):
    for care in "none", "wrong stream":
        assert on_stand_in(1, free, care) == [{"freed"}]
    for care in "record_stream", "wait", "host":
        assert on_stand_in(1, free, care) == [set()]


def refill(group, device, how, awaited):
    pinned = torch.zeros(8, pin_memory=True)
    array = pinned.numpy()
    source = torch.from_numpy(array) if how == "from_numpy" else pinned
    assert source[1:].is_pinned() and not pinned.clone().is_pinned()
    there = source[:4].to(device, non_blocking=True)
    event = torch.get_device_module(device).current_stream(device).record_event()
    if awaited:
        event.synchronize()
    if how == "torch":
        pinned.fill_(1).zero_()
    elif how == "free":
        del pinned, source, array
    else:
        array[4 if how == "beside" else 3] = 1
    assert there.tolist() == [0] * 4
    return faults()


def test_pinned_memory_is_refilled_only_after_its_copy(on_stand_in):
    for how in "torch", "numpy", "from_numpy":
        assert on_stand_in(1, refill, how, False) == [{"pinned refill"}]
        assert on_stand_in(1, refill, how, True) == [set()]
    for how in "beside", "free":
        assert on_stand_in(1, refill, how, False) == [set()]


def read_back(group, device, how, awaited):
    pinned = torch.zeros(2, dtype=torch.int64, pin_memory=True)
    array, there = pinned.numpy(), torch.tensor([5, 6], device=device)
    pinned.copy_(there, non_blocking=True)
    fresh, last = there.to("cpu", non_blocking=True), pinned[1:]
    if awaited:
        torch.accelerator.synchronize()
    value = {
        "item": last.item,
        "tolist": lambda: fresh.tolist()[1],
        "numpy": lambda: pinned.numpy()[1],
        "op": lambda: torch.cat([fresh, torch.zeros(1)]).max(),
        "earlier array": lambda: array[1],
    }[how]()
    return int(value) == 6, faults()


def test_pinned_memory_is_read_only_after_the_copy_into_it(on_stand_in):
    for how in "item", "tolist", "numpy", "op":
        assert on_stand_in(1, read_back, how, False)[0][1] == {"pinned read"}
        assert on_stand_in(1, read_back, how, True) == [(True, set())]
    assert on_stand_in(1, read_back, "earlier array", False) == [(False, set())]  # unseen, but garbage
    assert on_stand_in(1, read_back, "earlier array", True) == [(True, set())]


def fill_new_memory(group, device, ordered):
    module = torch.get_device_module(device)
    main, side = module.current_stream(device), module.Stream(device)
    torch.ones(4, device=device).sum()
    buffer = torch.empty(4, device=device)  # a GPU's allocator hands out the memory of the ones again
    if ordered:
        side.wait_stream(main)
    with module.stream(side):
        buffer.zero_()
    main.wait_stream(side)
    return faults()


def test_new_memory_is_ordered_with_its_own_stream(on_stand_in):
    assert on_stand_in(1, fill_new_memory, False) == [{"race"}]
    assert on_stand_in(1, fill_new_memory, True) == [set()]


def leave_a_fault(group, device):
    torch.ones(1, device=device).to("cpu", non_blocking=True).tolist()


def call_as_a_worker(group, device):
    worker = StandInRank()
    worker.device = device
    with pytest.raises(stand_in.StreamFault, match=r"test_stand_in.py:\d+: pinned read"):
        worker.call(leave_a_fault, group)
    with pytest.raises(stand_in.StreamFault, match="pinned read"):
        stand_in.simulate(2, leave_a_fault, device)


def test_a_fault_fails_the_call(on_stand_in):
    on_stand_in(1, call_as_a_worker)


PROGRAM = """
import sys
import torch
import torch.distributed as dist

device = torch.device(torch.accelerator.current_accelerator().type, 0)
backend = dist.get_default_backend_for_device(device)
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
dist.barrier(device_ids=[0])
tensor = torch.ones(1, device=device)
work = dist.all_reduce(tensor, async_op=True)
if sys.argv[1:] == ["--wait"]:
    work.wait()
print(tensor.item())
dist.destroy_process_group()
sys.exit(0)
"""


@pytest.mark.parametrize("arguments", [[], pytest.param(["--wait"], marks=pytest.mark.slow)])
def test_a_fault_fails_a_program(tmp_path, real_gpu, arguments):
    if real_gpu:
        pytest.skip("needs the stand-in device")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "tests.support.stand_in", tmp_path / "program.py", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout == "1.0\n", done.stderr
    assert done.returncode == (0 if arguments else 1)
    assert ("program.py:14: collective" in done.stderr) == (not arguments)
