"""What a step costs the host, and the order of events that lets its exchanges overlap the dense layers."""

import pytest
import torch

import distembed as de
from tests.support import stand_in

MIXED = ["row_wise", "row_wise", "column_wise", "data_parallel"]
# Ranks, placements, strategies, clipping; and the most waits and launches.
CASES = {
    "one device": (1, ["table_wise"], [None], False, 1, 12),
    "one device, clipping": (1, ["table_wise"], [None], True, 1, 19),
    "table-wise": (2, ["table_wise"], ["direct"], False, 1, 22),
    "row-wise": (2, ["row_wise"], ["direct"], False, 1, 23),
    "gather": (2, ["row_wise"], ["gather"], False, 1, 34),
    "mixed, clipping": (2, MIXED, ["direct", "gather", None, None], True, 1, 94),
}


def build(group, device, kinds, strategies, tables=4, rows=400):
    names = [f"t{number}" for number in range(tables)]
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(rows, 8, name) for name in names], device="meta")
    sharding = {name: kinds[number % len(kinds)] for number, name in enumerate(names)}
    strategy = {name: each for n, name in enumerate(names) if (each := strategies[n % len(strategies)])}
    plan = de.plan(model, de.Topology(group.size()), sharding=sharding, strategy=strategy)
    model = de.shard(model, plan, group=group, device=device)
    return model, de.optim.RowWiseAdagrad(model, lr=0.1)


def draw(seed, tables=4, rows=400, bags=20, length=4):
    ids = torch.randint(rows, (tables * bags * length,), generator=torch.Generator().manual_seed(seed))
    lengths = torch.full((tables * bags,), length)
    return de.KeyedJaggedTensor([f"t{number}" for number in range(tables)], ids, lengths=lengths)


def second_step(group, device, kinds, strategies, clips, tables=4, bags=20):
    """With new ids and a new rate, and by default enough ids for the kernels of long bags and long runs."""
    model, optimizer = build(group, device, kinds, strategies, tables)
    for step in range(2):
        batch = draw(2 * step + group.rank(), tables, bags=bags).to(device)
        optimizer.param_groups[0]["lr"] = 0.1 + torch.rand(()).item()
        with stand_in.watch() as trace:
            output = model(batch).values()
            output.backward(output.detach())
            if clips:
                de.optim.clip_grad_norm_(model, 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return trace


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("mixed" in n)) for n in CASES])
def test_waits_and_launches(on_stand_in, name):
    world, *case, waits, launches = CASES[name]
    for trace in on_stand_in(world, second_step, *case):
        assert trace.waits.total() <= waits, trace.waits
        assert trace.launches.total() <= launches, trace.launches


def test_more_tables_and_ranks_add_no_launch(on_stand_in):
    case = ["row_wise"], ["direct"], False
    few, many = (on_stand_in(world, second_step, *case, tables, 1)[0] for world, tables in ((2, 2), (3, 6)))
    assert few.launches == many.launches


def pipelined(group, device):
    model, tables = build(group, device, ["row_wise"], ["direct"], tables=1)
    bottom = torch.nn.Linear(2, 8).to(device)
    bottom.weight.register_hook(lambda grad: stand_in.mark("dense backward"))
    optimizer = de.optim.Combined(torch.optim.SGD(bottom.parameters(), lr=0.1), tables)
    batches = [(torch.ones(2, 2), draw(step, tables=1, bags=2)) for step in range(5)]
    with stand_in.watch() as trace:
        for dense, sparse in de.pipeline(model, batches):
            stand_in.mark("step")
            pooled = model(sparse)
            hidden = bottom(dense)
            stand_in.mark("dense forward")
            (hidden * pooled.values()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            stand_in.mark("stepped")
    return trace


@pytest.fixture(scope="module")
def steady_steps(on_stand_in):
    """Each rank's events from the end of its first step to the end of its second."""
    traces = on_stand_in(2, pipelined)
    return [trace[slice(*trace.positions("mark", "stepped")[:2])] for trace in traces]


def between(events, first, last):
    marks = {each.name: position for position, each in enumerate(events) if each.kind == "mark"}
    return events[marks[first] + 1 : marks.get(last)]


def kinds(events, *wanted):
    return [each.kind for each in events if each.kind in wanted]


def test_the_host_waits_only_for_a_header_sent_before_the_last_step(steady_steps):
    for events in steady_steps:
        assert kinds(events, "host wait") == ["host wait"]
        (wait,) = (each for each in between(events, "stepped", "step") if each.kind == "host wait")
        assert wait.stream != "default"  # and the whole of the last step is queued


def test_later_batches_are_copied_routed_sent_and_sorted_beside_the_step(steady_steps):
    for events in steady_steps:
        ahead = between(events, "stepped", "step")
        assert kinds(ahead, "collective") == ["collective"] * 2  # the next batch's lengths and ids
        assert "to device" in [each.name for each in ahead]
        assert "default" not in [each.stream for each in ahead]
        own = [each for each in between(events, "step", "the end") if each.stream == "default"]
        assert not kinds(own, "copy")
        assert not [each for each in own if "sort" in each.name]


def test_rows_return_beside_the_dense_forward(steady_steps):
    for events in steady_steps:
        forward = between(events, "step", "dense forward")
        assert kinds(forward, "collective") == ["collective"] * 2  # the rows, and only then a later header
        assert "default" not in [each.stream for each in forward if each.kind == "collective wait"]
        assert forward[-1].name == "aten.addmm.default"
        assert between(events, "dense forward", "the end")[0].kind == "collective wait"


def test_gradients_travel_beside_the_dense_backward(steady_steps):
    for events in steady_steps:
        backward = between(events, "dense forward", "dense backward")
        sent = [each.kind for each in backward].index("collective")
        assert "aten.mm.default" in [each.name for each in backward[sent:]]
        assert not kinds(backward[sent:], "collective wait")
        assert between(events, "dense backward", "the end")[0].kind == "collective wait"


def order_of_pipelined_work(group, device):
    """Whether a later batch's copy waits for the last gradients, and this step's rows for its routing."""
    model, optimizer = build(group, device, ["row_wise"], ["direct"], tables=1)
    with stand_in.watch() as trace:
        for sparse in de.pipeline(model, [draw(step, tables=1, bags=2) for step in range(6)]):
            stand_in.mark("begin")
            model(sparse).values().sum().backward()
            optimizer.step()
            stand_in.mark("stepped")
    starts, ends = trace.positions("mark", "begin"), trace.positions("mark", "stepped")
    last, ahead, this = trace[starts[1] : ends[1]], trace[ends[1] : starts[2]], trace[starts[2] : ends[2]]
    gradients = [each for each in last if each.kind == "collective"][-1]
    rows = next(each for each in this if each.kind == "collective")
    copy = next(each for each in ahead if each.name == "to device")
    header = next(each for each in ahead if each.name == "triton _write_header")
    return copy.waits_for(gradients), header.waits_for(gradients), rows.waits_for(gradients)


def test_routing_does_not_wait_for_the_last_steps_gradients(on_stand_in):
    assert on_stand_in(2, order_of_pipelined_work) == [(False, False, True)] * 2


def read_on_another_stream(group, device):
    api = torch.get_device_module(device)
    model, _ = build(group, device, ["row_wise"], ["direct"], tables=1)
    batch, side = draw(group.rank(), tables=1, bags=2).to(device), api.Stream(device)
    side.wait_stream(api.current_stream())
    with torch.no_grad():
        with api.stream(side):
            pooled = model(batch)
        api.current_stream().wait_stream(side)
        return pooled.values(), model(batch).values()


def test_a_result_may_first_be_read_on_another_stream(on_device):
    for found, expected in on_device(2, read_on_another_stream):
        assert torch.equal(found, expected)


def step_after_backward_on_another_stream(group, device, on_side):
    torch.manual_seed(0)
    api = torch.get_device_module(device)
    model, optimizer = build(group, device, ["row_wise" if group.size() > 1 else "table_wise"], [None], 1)
    batch, side = draw(group.rank(), tables=1, bags=2).to(device), api.Stream(device)
    side.wait_stream(api.current_stream())
    with api.stream(side if on_side else api.current_stream()):
        loss = model(batch).values().square().sum()
        loss.backward()
    optimizer.step()
    api.synchronize()
    return de.full_state_dict(model)


@pytest.mark.parametrize("world", [1, 2])
def test_a_step_waits_for_a_backward_on_another_stream(on_device, world):
    found, expected = (on_device(world, step_after_backward_on_another_stream, each)[0] for each in (1, 0))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
