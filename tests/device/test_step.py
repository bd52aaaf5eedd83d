"""What a step costs the host, and the order of events that lets its exchanges overlap the dense layers."""

import pytest
import torch

import distembed as de
from tests.support import stand_in

MIXED = ["row_wise", "row_wise", "column_wise", "data_parallel"]
# Ranks, placements, strategies, clipping; and the most waits and launches.
CASES = {
    "one device": (1, ["table_wise"], [None], False, 1, 18),
    "one device, clipping": (1, ["table_wise"], [None], True, 1, 32),
    "table-wise": (2, ["table_wise"], ["direct"], False, 1, 30),
    "row-wise": (2, ["row_wise"], ["direct"], False, 1, 30),
    "gather": (2, ["row_wise"], ["gather"], False, 1, 48),
    "mixed, clipping": (2, MIXED, ["direct", "gather", None, None], True, 2, 100),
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


@pytest.mark.parametrize("name", CASES)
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
        assert events[1].kind == "host wait"  # with the whole of the last step queued
        assert events[1].stream != "default"


def test_later_batches_are_copied_routed_and_sent_beside_the_step(steady_steps):
    for events in steady_steps:
        ahead = between(events, "stepped", "step")
        assert kinds(ahead, "collective") == ["collective"] * 3  # one's lengths and ids, the next's header
        assert "to device" in [each.name for each in ahead]
        assert "default" not in [each.stream for each in ahead]
        assert not kinds(between(events, "step", "the end"), "copy")


def test_rows_return_beside_the_dense_forward(steady_steps):
    for events in steady_steps:
        forward = between(events, "step", "dense forward")
        assert [each.kind for each in forward[-2:]] == ["collective", "launch"]
        assert forward[-1].name == "aten.addmm.default"
        assert between(events, "dense forward", "the end")[0].kind == "collective wait"


def test_gradients_travel_beside_the_dense_backward(steady_steps):
    for events in steady_steps:
        backward = between(events, "dense forward", "dense backward")
        sent = [each.kind for each in backward].index("collective")
        assert "aten.mm.default" in [each.name for each in backward[sent:]]
        assert not kinds(backward[sent:], "collective wait")
        assert between(events, "dense backward", "the end")[0].kind == "collective wait"
