"""However a served copy is called or copied, `apply_changes` in another thread never shows it a mix."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import distembed as de
from tests.support.interrupts import interrupt_at

BATCH = de.KeyedJaggedTensor(["item"], torch.tensor([0]), lengths=torch.tensor([1]))
meanwhile = []  # what to do once, between a call's lookup and its dense layer


def pause():
    if meanwhile:
        meanwhile.pop()()


@torch.library.custom_op("test_gate::pause", mutates_args=())
def pause_in_graph(rows: torch.Tensor) -> torch.Tensor:
    pause()
    return rows.clone()


pause_in_graph.register_fake(torch.empty_like)


class Top(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, pooled):
        return pause_in_graph(pooled.values()) + 10 * self.bias

    def __getstate__(self):
        pause()
        return super().__getstate__()


def tables():
    return de.EmbeddingBagCollection([de.EmbeddingBagConfig(10, 1, "item")], device="meta")


class Model(nn.Module):
    """Answers 11 on the first day and 22 on the second. A mix gives 12 or 21."""

    def __init__(self):
        super().__init__()
        self.add_module("0", tables())
        self.add_module("1", Top())

    def forward(self, batch):
        return self.score(batch)

    def score(self, batch):
        lookup, top = self.children()
        return top(lookup(batch))

    def get_extra_state(self):
        return {"notes": [1, "a"]}

    def set_extra_state(self, state):
        """`apply_changes` calls this while the other methods are held back."""

    def refresh(self, path):
        return de.apply_changes(self, path)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return save_days(tmp_path_factory.mktemp("days"), de.shard(Model()))


def save_days(folder, model):
    for day in 1, 2:
        de.write_rows(model, "item", [0], [[day]])
        nn.init.constant_(model.get_parameter("1.bias"), day)
        de.save(folder / str(day), model)
    de.save_changes(folder / "changes", folder / "2", since=folder / "1")
    return folder


def first_day(days, model=None):
    return de.quantize(model or Model(), de.DataType.FP32, checkpoint=days / "1")


def during_a_change(served, days, work):
    """The result of `work`, in the middle of which another thread starts to apply the changes."""
    with ThreadPoolExecutor(1) as pool:
        changes, done = [], threading.Event()

        def start():
            changes.append(pool.submit(de.apply_changes, served, days / "changes"))
            changes[0].add_done_callback(lambda _: done.set())
            done.wait(0.2)

        meanwhile.append(start)
        result = work()
        changes[0].result(60)
    return result


def compiled(function, graphs, **options):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, **options)


def compiled_in_place(served, graphs):
    served.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    return served


@pytest.mark.parametrize("method", ["__call__", "forward", "score"])
def test_any_method_sees_one_day(method, days):
    call = getattr(served := first_day(days), method)
    assert during_a_change(served, days, lambda: call(BATCH)) == 11
    assert call(BATCH) == 22


COMPILED = {
    "module": lambda served, graphs: compiled(served, graphs, fullgraph=True),
    "torch's own forward": lambda served, graphs: compiled(served, graphs, fullgraph=True),
    "method": lambda served, graphs: compiled(served.forward, graphs, fullgraph=True),
    "in place": compiled_in_place,
    "wrapper": lambda served, graphs: compiled(nn.Sequential(served), graphs),
    "function": lambda served, graphs: compiled(lambda batch: served(batch), graphs),
}


@pytest.mark.parametrize(
    "how",
    [pytest.param(how, marks=() if how in ("module", "function") else pytest.mark.slow) for how in COMPILED],
)
def test_a_compiled_call_sees_one_day_and_is_still_compiled(how, days, tmp_path):
    torch.compiler.reset()
    model = Model()
    if how == "torch's own forward":
        model = nn.Sequential(tables(), Top())
        days = save_days(tmp_path, de.shard(copy.deepcopy(model)))
    served = first_day(days, model)
    call = COMPILED[how](served, graphs := [])
    assert call(BATCH) == 11
    assert during_a_change(served, days, lambda: call(BATCH)) == 11
    assert call(BATCH) == 22
    code = "".join(graph.code for graph in graphs)
    assert "packed_lookup" in code and "pause" in code


def test_a_change_is_refused_where_a_callers_whole_graph_holds_the_copy(days):
    served = first_day(days)
    call = torch.compile(lambda batch: served(batch), backend="eager", fullgraph=True)
    assert call(BATCH) == 11
    with pytest.raises(RuntimeError, match="compile the copy itself"):
        de.apply_changes(served, days / "changes")
    assert call(BATCH) == 11


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_holds_one_day_and_can_follow(copier, days):
    served = first_day(days)
    made = during_a_change(served, days, lambda: copier(served))
    assert made(BATCH) == 11 and de.version_of(made) == de.version_of(days / "1")
    assert made.refresh(days / "changes").dense == ["1.bias"]
    assert made(BATCH) == served(BATCH) == 22 and isinstance(made, Model)


def test_a_state_dict_keeps_its_day_and_rows_are_otherwise_written_in_place(days):
    served, other = first_day(days), first_day(days)
    state, addresses = served.state_dict(), [each.data_ptr() for each in other.buffers()]
    other.state_dict()  # dropped at once
    for each in served, other:
        de.apply_changes(each, days / "changes")
    assert [each.data_ptr() for each in other.buffers()] == addresses
    other.load_state_dict(state)
    assert (other(BATCH), served(BATCH)) == (11, 22)


def test_iterating_across_a_change_raises(days, monkeypatch):
    monkeypatch.setattr(de.inference.encoding, "CHUNK_ELEMENTS", 5)
    chunks = de.iter_rows(served := first_day(days), "item")
    next(chunks)
    de.apply_changes(served, days / "changes")
    with pytest.raises(RuntimeError, match="changed during iter_rows"):
        next(chunks)


def test_a_change_from_inside_a_forward_is_refused(days):
    served = first_day(days)
    meanwhile.append(lambda: de.apply_changes(served, days / "changes"))
    with pytest.raises(RuntimeError, match="inside a call"):
        served(BATCH)
    assert served(BATCH) == 11


def test_ctrl_c_leaves_a_whole_day(days):
    answers, line = set(), 0
    while True:
        served, line = first_day(days), line + 23
        with interrupt_at(line) as outcome:
            de.apply_changes(served, days / "changes")
        if not outcome.fired:
            break
        answers.add((served(BATCH).item(), de.version_of(served)))
    assert answers == {(11, de.version_of(days / "1")), (22, de.version_of(days / "2"))}


def test_a_copy_lives_as_long_as_its_bound_method_and_no_longer(days):
    forward = first_day(days).forward
    gc.collect()
    assert forward(BATCH) == 11
    gc.disable()
    try:
        served = weakref.ref(forward.__self__)
        del forward
        assert served() is None
    finally:
        gc.enable()
