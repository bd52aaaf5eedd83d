"""The stand-in's graphs. Each check is shown a planted fault, and the same code without the fault."""

import threading

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn

from tests.support import stand_in


def faults():
    return {fault.kind for fault in stand_in.take_faults()}


def capture(device, work, **options):
    """The graph, and what `work` returned while it was captured."""
    api = torch.get_device_module(device)
    graph = api.CUDAGraph()
    with api.graph(graph, **options):
        assert api.is_current_stream_capturing()
        result = work()
    assert not api.is_current_stream_capturing()
    return graph, result


@triton.jit
def _add_by_address(addresses, out, amount):
    source = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)) + amount)


def address_of(tensor):
    return torch.tensor([tensor.data_ptr()], device=tensor.device)


def replay_with_frozen_arguments(group, device):
    values, total, out = (torch.zeros(4, device=device) for _ in range(3))
    address, settings = address_of(values), {"amount": 1.0, "scale": torch.tensor(2.0)}

    def work():
        _add_by_address[(1,)](address, out, settings["amount"])
        total.add_(out * settings["scale"])
        grown = torch.empty(0, device=device)
        torch.cumsum(total, 0, out=grown)
        return grown, (total.long() // out.long()).flip(0)

    _add_by_address[(1,)](address, torch.empty_like(out), 1.0)  # a GPU compiles here
    graph, results = capture(device, work)
    found = [total.tolist(), out.tolist()]
    settings["amount"] = 100.0
    settings["scale"].fill_(100)
    for start in 0, 10:
        values.copy_(torch.arange(4.0) + start)
        graph.replay()
        found += [each.tolist() for each in results]
    return found


def test_only_a_replay_runs_and_it_keeps_its_plain_arguments(on_device):
    not_run, first, second = [[0] * 4] * 2, [[2, 6, 12, 20], [2] * 4], [[24, 52, 84, 120], [2] * 4]
    assert on_device(1, replay_with_frozen_arguments) == [not_run + first + second]


def train(group, device, captured):
    api = torch.get_device_module(device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Dropout(0.3), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1, device=device), capturable=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    ids, side = torch.zeros(5, dtype=torch.int64, device=device), api.Stream(device)

    def step():
        loss = model(ids).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    side.wait_stream(api.current_stream(device))
    with api.stream(side):
        losses = [step().item()]
    graph, loss = capture(device, step, stream=side) if captured else (None, None)
    for _ in range(3):
        ids.copy_(torch.randint(9, (5,)))
        graph.replay() if captured else (loss := step())
        losses.append(loss.item())
        schedule.step()
    api.synchronize()
    return losses, list(model.parameters())


def test_a_captured_training_step_equals_the_plain_one(on_device):
    torch.testing.assert_close(on_device(1, train, True), on_device(1, train, False), rtol=0, atol=0)


def count(group, device):
    there, pinned = torch.ones(4, device=device), torch.ones(4).pin_memory()
    with stand_in.watch() as capturing:
        graph, _ = capture(device, lambda: there.copy_(pinned, non_blocking=True).neg().sum())
    with stand_in.watch() as replaying:
        graph.replay()
    assert not capturing.launches and len(capturing.positions("captured")) == 3
    assert replaying.launches == {"graph replay": 1} and not replaying.waits


def test_a_replay_is_one_launch(on_stand_in):
    on_stand_in(1, count)


def refuse(group, device):
    api = torch.get_device_module(device)
    there, here = torch.ones(4, device=device), torch.ones(4)
    pinned, index, side = here.pin_memory(), there.long(), api.Stream(device)
    before, layer = api.current_stream(device).record_event(), nn.Linear(4, 1, device=device)
    refused = [
        lambda: there[0].item(),
        there.tolist,
        there.nonzero,
        lambda: there[there > 0],
        lambda: there[[0, 1]],
        lambda: there.__setitem__(0, 5),
        lambda: there.__setitem__(index, 5),
        lambda: torch.tensor([1], device=device),
        lambda: here.to(device, non_blocking=True),
        lambda: pinned.to(device),
        lambda: pinned[::2].to(device, non_blocking=True),
        lambda: here.copy_(there, non_blocking=True),
        api.synchronize,
        lambda: api.current_stream(device).synchronize(),
        lambda: api.current_stream(device).query(),
        lambda: api.current_stream(device).record_event().synchronize(),
        before.query,
        before.wait,
        lambda: api.current_stream(device).wait_stream(side),
        lambda: api.default_stream(device).wait_stream(api.current_stream(device)),
        lambda: dist.all_reduce(there, group=group),
    ]
    for work in refused:
        with pytest.raises(RuntimeError, match="not permitted while a stream is capturing"):
            capture(device, work)
    assert there.tolist() == [1] * 4
    capture(device, lambda: (there.__setitem__(slice(2), 5), there.__setitem__(there > 0, 5)))

    def swallow_the_error():
        with pytest.raises(RuntimeError):
            there.tolist()

    with pytest.raises(RuntimeError, match="the capture has failed"):
        capture(device, swallow_the_error)
    with pytest.raises(RuntimeError, match="non-default stream"):
        capture(device, there.neg, stream=api.default_stream(device))
    with pytest.raises(RuntimeError, match="capturable is False"):
        capture(device, torch.optim.Adam(layer.parameters()).step)
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        api.CUDAGraph().replay()
    _, event = capture(device, lambda: api.current_stream(device).record_event())
    for use in event.query, event.wait:
        with pytest.raises(RuntimeError, match="recorded in a capture"):
            use()


def test_a_capture_refuses_what_cuda_refuses(on_stand_in):
    on_stand_in(1, refuse)


def wait_meanwhile(group, device, mode, on_another_thread):
    api, errors = torch.get_device_module(device), []
    event = api.current_stream(device).record_event()

    def wait():
        try:
            event.synchronize()
        except RuntimeError as error:
            errors.append(error)

    def on_a_thread():
        (waiter := threading.Thread(target=wait)).start()
        waiter.join()

    try:
        capture(device, on_a_thread if on_another_thread else wait, capture_error_mode=mode)
    except RuntimeError as error:
        errors.append(error)
    return len(errors)


def test_the_error_mode_rules_on_waits_for_other_work(on_stand_in):
    for mode, errors in {"global": [2, 2], "thread_local": [2, 0], "relaxed": [0, 0]}.items():
        assert [on_stand_in(1, wait_meanwhile, mode, other)[0] for other in (False, True)] == errors


def backward_after_a_warm_up(group, device, keeps_the_loss, on_capture_stream):
    api = torch.get_device_module(device)
    leaf, side = torch.ones(2, device=device, requires_grad=True), api.Stream(device)
    api.synchronize()
    with api.stream(side if on_capture_stream else None):
        loss = leaf.square().sum()
        loss.backward()
    api.synchronize()
    if not keeps_the_loss:
        del loss
    try:
        capture(device, lambda: leaf.square().sum().backward(), stream=side)
    except RuntimeError as error:
        return "AccumulateGrad" in str(error)


def test_a_gradient_accumulator_on_the_default_stream_breaks_a_capture(on_stand_in):
    assert on_stand_in(1, backward_after_a_warm_up, True, False) == [True]
    assert on_stand_in(1, backward_after_a_warm_up, False, False) == [None]
    assert on_stand_in(1, backward_after_a_warm_up, True, True) == [None]


def copy_pinned(group, device, awaited):
    api, kept = torch.get_device_module(device), torch.zeros(2).pin_memory()

    def work():
        staged = torch.ones(2).pin_memory().to(device, non_blocking=True)
        return (staged + kept.to(device, non_blocking=True)).to("cpu", non_blocking=True)

    graph, result = capture(device, work)
    found = []
    for value in 10, 20:
        kept.fill_(value)
        torch.full((2,), 7.0).pin_memory()  # would take the staging block, if that were recycled
        graph.replay()
        if awaited:
            api.synchronize()
        found.append(result.tolist()[0])
    return found, faults()


def test_a_replay_copies_what_pinned_memory_holds_by_then(on_stand_in):
    assert on_stand_in(1, copy_pinned, True) == [([11, 21], set())]
    assert on_stand_in(1, copy_pinned, False)[0][1] == {"pinned refill", "pinned read"}


def free_before_replay(group, device, use, freed):
    tensors, out = [torch.ones(4, device=device)], torch.zeros(4, device=device)
    address = address_of(tensors[0])
    work = {
        "op": lambda: out.add_(tensors[0] * 2),
        "write": lambda: out.copy_(tensors[0].fill_(2)),
        "kernel": lambda: _add_by_address[(1,)](address, out, 1.0),
    }[use]
    graph, _ = capture(device, work)
    if freed:
        tensors[0] = torch.zeros(4, device=device)  # as an assignment in place of `copy_` does
    graph.replay()
    return out.tolist(), faults()


def test_a_replay_that_touches_freed_memory_is_reported(on_stand_in):
    for use in "op", "write", "kernel":
        assert on_stand_in(1, free_before_replay, use, True)[0][1] == {"replay"}
        assert on_stand_in(1, free_before_replay, use, False) == [([2] * 4, set())]


def read_pool_memory(group, device, order, shared):
    there = torch.ones(2, device=device)
    first, _ = capture(device, lambda: there.neg().sum())
    second, result = capture(device, lambda: there + 1, pool=first.pool() if shared else None)
    for graph in order:
        {"first": first, "second": second}[graph].replay()
    return result.tolist() == [2, 2], faults()


def test_a_graphs_results_last_from_its_replay_until_its_pool_is_used_again(on_stand_in):
    right, wrong = [(True, set())], [(False, {"graph pool"})]
    assert on_stand_in(1, read_pool_memory, [], False) == wrong
    assert on_stand_in(1, read_pool_memory, ["second", "first"], True) == wrong
    assert on_stand_in(1, read_pool_memory, ["second", "first"], False) == right
    assert on_stand_in(1, read_pool_memory, ["first", "second"], True) == right


def branch(group, device, mistake):
    api = torch.get_device_module(device)
    side, out = api.Stream(device), torch.zeros(4, device=device)
    ones = torch.ones(4, device=device)
    address = address_of(ones)

    def work():
        main, temporary = api.current_stream(device), ones.neg()
        side.wait_stream(main)
        with api.stream(side):
            assert api.is_current_stream_capturing()
            temporary.sum()
            _add_by_address[(1,)](address, out, 1.0)
        if mistake == "early free":
            del temporary
        (ones if mistake == "race" else torch.empty_like(ones)).fill_(1)
        if mistake == "no join":
            temporary.record_stream(side)
        else:
            main.wait_stream(side)

    try:
        graph, _ = capture(device, work)
    except RuntimeError as error:
        return "was not joined" in str(error)
    graph.replay()
    return out.tolist(), faults()


def test_side_streams_are_joined_and_ordered(on_stand_in):
    assert on_stand_in(1, branch, None) == [([2] * 4, set())]
    assert on_stand_in(1, branch, "no join") == [True]
    assert on_stand_in(1, branch, "race")[0][1] == {"race"}
    assert on_stand_in(1, branch, "early free")[0][1] == {"freed"}


def fill_on_a_side_stream(group, device, ordered):
    api = torch.get_device_module(device)
    there, side = torch.ones(2, device=device), api.Stream(device)
    graph, _ = capture(device, there.sum)
    with api.stream(side):
        there.fill_(2)
    if ordered:
        api.current_stream(device).wait_stream(side)
    graph.replay()
    api.synchronize()
    return faults()


def test_a_replay_is_ordered_like_any_launch(on_stand_in):
    assert on_stand_in(1, fill_on_a_side_stream, False) == [{"race"}]
    assert on_stand_in(1, fill_on_a_side_stream, True) == [set()]
