"""`de.capture` against the plain loop on the same device, whose tables it must equal bit for bit."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import distembed as de
from distembed.cuda_graph_variables import Variables
from tests.support import stand_in

ROWS, WIDTH, SAMPLES = 20, 4, 3


class Model(nn.Module):
    def __init__(self, weighted=False, **settings):
        super().__init__()
        tables = [de.EmbeddingBagConfig(ROWS, WIDTH, name, **settings) for name in "ab"]
        self.tables = de.EmbeddingBagCollection(tables, is_weighted=weighted)
        self.top = nn.Linear(2 * WIDTH, 1)

    def forward(self, features):
        return self.top(self.tables(features).values()).squeeze(1)


class Run:
    """A model, its optimizers and its step, which `captured` turns into a graph."""

    def __init__(self, group, device, captured, rule="Adam", clips=False, plan=None, dense=None, **settings):
        torch.manual_seed(0)
        model = Model(**settings)
        plan = plan and de.plan(model, de.Topology(1), **plan)
        self.model = de.shard(model, plan, group=group, device=device).to(device)
        options = {"lr": torch.tensor(0.1, device=device), "capturable": True} if dense is None else dense
        self.dense = torch.optim.Adam(self.model.top.parameters(), **options)
        self.optimizer = de.optim.Combined(getattr(de.optim, rule)(self.model, lr=0.1), self.dense)
        self.device, self.clips = device, clips
        self.step = de.capture(self.learn, self.model, self.optimizer) if captured else self.plain_step

    def learn(self, features, labels):
        loss = (self.model(features) - labels).square().sum()
        loss.backward()
        if self.clips:
            de.optim.clip_grad_norm_(self.model, 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def plain_step(self, features, labels):
        return self.learn(features.to(self.device), labels.to(self.device))

    def results(self, losses):
        stats = self.step.stats() if hasattr(self.step, "stats") else None
        return {"losses": torch.stack(losses), **de.full_state_dict(self.model)}, stats


def draw(seed, ids=None, weighted=False, high=ROWS, samples=SAMPLES):
    generator = torch.Generator().manual_seed(seed)
    ids = 7 + seed % 5 if ids is None else ids
    lengths = torch.randint(2 * samples, (ids,), generator=generator).bincount(minlength=2 * samples)
    values, weights = torch.randint(high, (ids,), generator=generator), torch.rand(ids, generator=generator)
    features = de.KeyedJaggedTensor(["a", "b"], values, weights if weighted else None, lengths)
    return features, torch.rand(samples, generator=generator)


def assert_equals_plain_loop(on_device, function, *args):
    """Returns the captured step's `stats()`."""
    ((found, stats),), ((expected, _),) = (on_device(1, function, captured, *args) for captured in (1, 0))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return stats


def scheduled(group, device, captured, settings):
    run = Run(group, device, captured, **settings)
    scheduler, losses = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.7), []
    high = 2**40 if "dynamic" in settings else ROWS
    for seed in range(5):
        losses.append(run.step(*draw(seed, weighted="weighted" in settings, high=high)))
        scheduler.step()
    return run.results(losses)


@pytest.mark.parametrize(
    "settings",
    [
        {"weighted": True, "clips": True},
        {"data_type": de.DataType.BF16, "rule": "RowWiseAdagrad", "pooling": de.PoolingType.MEAN},
        {"dynamic": de.Dynamic(), "rule": "SGD"},
        *(
            pytest.param({"rule": rule, "data_type": de.DataType.FP16}, marks=pytest.mark.slow)
            for rule in ("Adagrad", "AdamW", "PartialRowWiseAdam", "LAMB", "PartialRowWiseLAMB", "LARS")
        ),
        *(pytest.param({"rule": rule}, marks=pytest.mark.slow) for rule in ("RMSprop", "FTRL")),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_changing_numbers_of_ids_under_a_scheduler(on_device, settings):
    assert assert_equals_plain_loop(on_device, scheduled, settings) == {"replays": 3, "eager_steps": 2}


def with_bad_batches(group, device, captured):
    run, losses = Run(group, device, captured, "SGD"), []
    for seed in range(4):
        losses.append(run.step(*draw(seed)))
        if captured and seed in (0, 2):  # before the capture, and after it
            features, labels = draw(seed)
            features.values()[2] = ROWS
            with pytest.raises(de.InputError, match=f"id {ROWS} is out of range"):
                run.step(features, labels)
            features.values()[2], features.lengths()[0] = 0, 50
            with pytest.raises(de.InputError, match="length"):
                run.step(features.to(device), labels)
    return run.results(losses)


def test_a_bad_batch_raises_and_changes_nothing(on_device):
    assert assert_equals_plain_loop(on_device, with_bad_batches) == {"replays": 2, "eager_steps": 2}


def rewound(group, device, captured, folder):
    run = Run(group, device, captured)
    losses = [run.step(*draw(seed)) for seed in range(3)]
    de.save(folder / str(captured), run.model, run.optimizer)
    losses.append(run.step(*draw(3)))
    de.load(folder / str(captured), run.model, run.optimizer)
    losses += [run.step(*draw(seed)) for seed in (3, 4)]
    assert losses[3].item() == losses[4].item()
    return run.results(losses)


def test_a_save_and_a_load_between_replays(on_device, tmp_path):
    assert assert_equals_plain_loop(on_device, rewound, tmp_path)["replays"] >= 3


def outgrown(group, device, captured):
    run = Run(group, device, captured, "SGD")
    batches = [draw(seed, ids) for seed, ids in enumerate([8, 8, 8, 90, 91, 0])] + [draw(0, samples=2)]
    return run.results([run.step(*batch) for batch in batches])


@pytest.mark.slow
def test_a_batch_that_no_graph_fits_gets_another(on_device):
    assert assert_equals_plain_loop(on_device, outgrown) == {"replays": 3, "eager_steps": 4}


class Counting(Run):
    def learn(self, features, labels):
        return super().learn(features, labels + features.values().float().mean())


def reading_ids(group, device, captured):
    run = Counting(group, device, captured, "SGD")
    return run.results([run.step(*draw(seed, ids)) for seed, ids in enumerate([8, 8, 7, 8])])


def test_a_function_that_reads_the_ids_never_sees_padding(on_device):
    assert assert_equals_plain_loop(on_device, reading_ids) == {"replays": 2, "eager_steps": 2}


class Habits(Run):
    """A model with a setting and a buffer of its own, and a step that `habit` varies."""

    def __init__(self, group, device, captured, habit):
        super().__init__(group, device, False, "SGD")
        self.habit, self.rate, top = habit, torch.tensor(0.125, device=device), self.model.top
        self.model.factor = 1.0
        self.model.register_buffer("total", torch.zeros((), device=device))
        self.tables = de.optim.SGD(self.model, lr=0.1, in_backward=habit == "in_backward")
        groups = [{"params": [top.weight]}, {"params": [top.bias]}]
        self.dense = torch.optim.Adam(groups, lr=self.rate, capturable=True)
        if habit == "resumed":  # from a file that was read with map_location="cpu"
            saved = self.dense.state_dict()
            saved["param_groups"] = [{**each, "lr": each["lr"].cpu()} for each in saved["param_groups"]]
            self.dense.load_state_dict(saved)
        given = {"dense_outside": [self.tables], "forgets": [self.dense], "in_backward": [self.dense]}
        if captured:
            self.step = de.capture(self.learn, self.model, *given.get(habit, [self.tables, self.dense]))

    def learn(self, features, labels):
        if self.habit == "clears_first":
            self.dense.zero_grad()
        loss = (self.model(features) * self.model.factor - labels).square().sum()
        loss.backward()
        if self.habit != "in_backward":
            self.tables.step()
        if self.habit != "dense_outside":
            self.dense.step()
        if self.habit not in ("dense_outside", "clears_first"):
            self.dense.zero_grad(set_to_none=self.habit != "zeroes")
        if self.habit == "replaces":
            self.model.total = self.model.total + loss.detach()
        return loss.detach()


def between_replays(group, device, captured, habit):
    run, losses = Habits(group, device, captured, habit), []
    for seed in range(8 if habit in ("dense_outside", "zeroes") else 5):
        losses.append(run.step(*draw(seed, 8)))
        if habit == "dense_outside" and seed % 2:  # which accumulates over two batches
            run.dense.step()
            run.dense.zero_grad()
        elif habit == "zeroes" and seed == 4:
            run.model.zero_grad()
        elif habit == "clears_first":
            losses.append(run.model.top.bias.grad.sum())
        elif habit == "anneals" and seed == 2:
            run.model.factor = 0.5
        elif habit == "assigns":
            for number, each in enumerate(run.dense.param_groups):
                each["lr"] = run.rate / (2 + seed + number)
        elif habit == "resumed":
            for each in run.dense.param_groups:
                each["lr"] = torch.tensor(0.5**seed, device="cpu" if captured else device)
    return run.results(losses)


@pytest.mark.parametrize(
    "habit",
    [
        "dense_outside",
        "assigns",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("anneals", "zeroes", "clears_first", "resumed")
        ),
    ],
)
def test_what_a_loop_does_between_replays(on_device, habit):
    assert assert_equals_plain_loop(on_device, between_replays, habit)["replays"] >= 2


WEIGHT = 1.0


def with_a_counter_in_reach(group, device, captured):
    """The step hands on an object that counts the calls, and so might read the count."""
    run, losses = Run(group, device, False, "SGD"), []

    def learn(features, labels):
        return Run.learn(run, features, labels)

    step = de.capture(learn, run.model, run.optimizer) if captured else learn
    with pytest.warns(match="runs eagerly, since 'calls' changes") if captured else nullcontext():
        for run.calls in range(7):
            losses.append(step(*(each if captured else each.to(device) for each in draw(run.calls, 8))))
    run.step = step
    return run.results(losses)


def test_a_step_that_is_never_replayed_names_the_variable_that_keeps_changing(on_device):
    assert assert_equals_plain_loop(on_device, with_a_counter_in_reach) == {"replays": 0, "eager_steps": 7}


def test_the_search_for_variables_follows_get_and_survives_odd_objects():
    class Slotted:
        __slots__ = ()

        def __getattr__(self, name):
            return {"weight": 1.0}[name]

    config, settings, variables = Slotted(), {"step": 0}, Variables()
    traced = torch.jit.trace(nn.Sequential(nn.Linear(1, 1)), torch.ones(1))
    variables.follow(lambda rows: traced.head(rows) * config.weight * settings.get("scale", 1))
    assert [key for holder, key in variables.found.values() if holder is settings] == ["scale"]


def weighted(loss):
    return loss * WEIGHT


class Tempered(nn.Linear):
    def forward(self, rows):
        return super().forward(rows) * WEIGHT


def with_a_python_variable(group, device, captured, place):
    """A weight of the loss changes once. Counters that the step does not read change at every call."""
    global WEIGHT
    run, losses = Run(group, device, False, "SGD"), []
    WEIGHT = weight = run.weight = 1.0
    settings, terms = {"weight": 1.0, "step": 0}, [1.0]
    if place == "forward":
        run.model.top.__class__ = Tempered

    def learn(trainer, features, labels):
        loss = (trainer.model(features) - labels).square().sum()
        loss = loss * weight * trainer.weight * settings["weight"] * sum(each for each in terms)
        (weighted(loss) if place == "global" else loss).backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        trainer.has_learnt = True
        return loss.detach()

    function = run.learn if place == "forward" else partial(learn, run)
    step = de.capture(function, run.model, run.optimizer) if captured else function
    for seed in range(6):
        run.step = settings["step"] = seed
        losses.append(step(*(each if captured else each.to(device) for each in draw(seed, 8))))
        if seed == 2:
            weight, run.weight, settings["weight"], terms[0] = (
                0.5 if place == each else 1.0 for each in ("closure", "attribute", "dict", "list")
            )
            WEIGHT = 0.5 if place in ("global", "forward") else 1.0
    run.step = step
    return run.results(losses)


@pytest.mark.parametrize(
    "place",
    [
        "closure",
        "global",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("attribute", "dict", "list", "forward")),
    ],
)
def test_a_replay_follows_the_python_variables_that_the_step_reads(on_device, place):
    stats = assert_equals_plain_loop(on_device, with_a_python_variable, place)
    assert stats == {"replays": 3, "eager_steps": 3}


def refused_habit(group, device, habit, message):
    run = Habits(group, device, True, habit)
    total = sum(run.step(*draw(seed, 8)) for seed in range(2 * (habit == "replaces")))
    with pytest.raises(RuntimeError, match=message):
        run.step(*draw(2, 8))
    assert run.model.total == total


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("forgets", "steps SGD.*pass it to capture"),
        ("in_backward", "steps the optimizer of table 'a'.*pass it to capture"),
        ("replaces", "assigns a new tensor to 'total'.*in place"),
    ],
)
def test_what_a_replay_would_leave_out_is_refused(on_device, habit, message):
    on_device(1, refused_habit, habit, message)


def work_of_a_replay(group, device):
    run = Run(group, device, True, "SGD")
    for seed in range(4):
        with stand_in.watch() as trace:
            run.step(*draw(seed))
    return [each.name for each in trace if each.kind == "launch"], trace.waits.total()


def test_a_replay_is_one_launch_and_no_wait(on_stand_in):
    assert on_stand_in(1, work_of_a_replay) == [(["graph replay", "aten.clone.default"], 0)]


def in_own_graph(group, device, captured):
    run, api = Run(group, device, False), torch.get_device_module(device)
    features, labels = (each.to(device) for each in draw(0, 8))
    if not captured:
        return run.results([run.step(*draw(seed, 8)) for seed in range(3)][1:])
    side, graph, losses = api.Stream(), api.CUDAGraph(), []
    side.wait_stream(api.current_stream())
    with api.stream(side):
        run.learn(features, labels)
    api.current_stream().wait_stream(side)
    with api.graph(graph, stream=side):
        loss = run.learn(features, labels)
    for seed in (1, 2):
        new, new_labels = draw(seed, 8)
        features.values().copy_(new.values())
        features.lengths().copy_(new.lengths())
        labels.copy_(new_labels)
        graph.replay()
        losses.append(loss.clone())
    return run.results(losses)


def test_a_users_own_graph(on_device):
    assert_equals_plain_loop(on_device, in_own_graph)


def refusals(group, device):
    with pytest.raises(RuntimeError, match="table 'a' is cached"):
        Run(group, device, True, plan={"storage": {"a": de.Host(cache_rows=16)}})
    with pytest.raises(RuntimeError, match="Adam is not capturable; give it capturable=True"):
        Run(group, device, True, dense={"lr": 0.1})

    run = Run(group, device, True, "SGD", dense={"lr": 0.1, "capturable": True})
    run.step(*draw(0))
    run.dense.param_groups[0]["lr"] = 0.2
    with pytest.raises(RuntimeError, match=r"lr has changed from 0\.1 to 0\.2.*torch\.tensor"):
        run.step(*draw(1))

    run, scaler = Run(group, device, False, "SGD"), de.optim.GradScaler(device.type)

    def scaled(features, labels):
        scaler.scale(run.model(features).sum()).backward()
        scaler.step(run.optimizer)

    with pytest.raises(RuntimeError, match="loss scaling"):
        de.capture(scaled, run.model, run.optimizer)(*draw(0))
    only_backward = de.capture(lambda each, _: run.model(each).sum().backward(), run.model, run.optimizer)
    with pytest.raises(RuntimeError, match="leaves a gradient of table 'a'"):
        only_backward(*draw(0))


def test_what_a_replay_would_get_wrong_is_refused(on_device):
    on_device(1, refusals)


def on_two_ranks(group, device):
    model = de.shard(Model(), group=group, device=device).to(device)
    with pytest.raises(RuntimeError, match="several ranks"):
        de.capture(print, model, de.optim.SGD(model, lr=0.1))


def test_several_ranks_are_refused(on_device):
    on_device(2, on_two_ranks)


def test_on_a_cpu_it_calls_the_function():
    runs = [Run(None, torch.device("cpu"), captured, dense={"lr": 0.1}) for captured in (True, False)]
    (found, stats), (expected, _) = (run.results([run.step(*draw(n)) for n in range(3)]) for run in runs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert stats == {"replays": 0, "eager_steps": 3}
