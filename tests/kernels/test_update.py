import numpy as np
import pytest
import torch
import triton.language as tl

from distembed import flags
from distembed_kernels import registry
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.memory import Constants
from distembed_kernels.tables import Table, Tables
from distembed_kernels.update import NewStep, StepState, count_step, rules, sort_runs, update
from distembed_kernels.update.rules import NEEDS, Hyper
from tests.kernels import oracle
from tests.kernels.cases import BF16, CASES, F16, F32, copied, ints, is_defined, make, mixed, state_with

NAMES = (
    "SGD",
    "MOMENTUM",
    "ADAGRAD",
    "ROWWISE_ADAGRAD",
    "ADAM",
    "ROWWISE_ADAM",
    "LAMB",
    "ROWWISE_LAMB",
    "LARS",
    "RMSPROP_MOMENTUM",
    "FTRL",
)
RULES = {name: getattr(rules, name) for name in NAMES}
# No two numbers are alike, so none can stand in for another.
EVERYTHING = Hyper(0.1, 0.5, 0.02, 0.03, 1e-2, 0.9, 0.15, 0.8, 0.25, 1.3, 1.7, 0.05, 0.0, 0.4, l1=2.0, l2=0.7)
ADAGRAD = Hyper(lr=0.1, eps=1e-8)


def assert_updated(case, rule, hypers, state, results):
    expected, named = oracle.update(case, rule, hypers, state)
    for before, after, wanted in zip((case.tables, *state), results, expected, strict=True):
        for t, (old, new, exact) in enumerate(zip(before, after, wanted, strict=True)):
            step = torch.finfo(new.dtype).eps  # rounding may go to either neighbour
            np.testing.assert_allclose(new.double(), exact, rtol=step + 2e-5, atol=2e-5)
            others = [row for row in range(len(old)) if (t, row) not in named]
            assert torch.equal(new[others], old[others])


def check(case, device, rule, hyper):
    hypers = [hyper] * len(case.tables) if isinstance(hyper, Hyper) else hyper
    assert_updated(case, rule, hypers, case.state(rule), case.update(device, rule, hypers))


def norm_of(case, device, order):
    bags, shapes = case.bags(device), case.shapes()
    runs = sort_runs(bags, shapes) if order == 2 else None
    return torch.linalg.vector_norm(
        gradient_norm(shapes, bags, case.grad.to(device), order, runs), order
    ).item()


def test_changed_bits_are_set_for_the_rows_named_and_never_cleared(backend):
    case = make([(100, 4, F32), (9, 4, F32), (64, 4, F32)], lengths=[[40, 30], [2, 1], [90, 0]])
    words = [
        each and torch.tensor(each, dtype=torch.int32).to(backend) for each in ([0, 0, 0, 256], None, [0, 0])
    ]
    tables = [Table(each, changed=own) for each, own in zip(copied(case.tables, backend), words, strict=True)]
    state = state_with([ADAGRAD] * 3, backend)
    update(Tables(tables, backend), case.bags(backend), case.grad.to(backend), rules.SGD, state)
    named = oracle.update(case, rules.SGD, [ADAGRAD] * 3, case.state(rules.SGD))[1]
    bits = {t: np.unpackbits(words[t].cpu().numpy().view(np.uint8), bitorder="little") for t in (0, 2)}
    found = {(t, int(row)) for t, each in bits.items() for row in np.flatnonzero(each)}
    assert found == {(t, row) for t, row in named if t != 1} | {(0, 104)}


@pytest.mark.parametrize("rule", [rules.MOMENTUM, rules.ADAGRAD, rules.ADAM, rules.LAMB])
def test_a_step_is_counted_and_gives_each_table_its_hyper_parameters(backend, rule):
    """Forty tables take several programs on a GPU. Every fourth is another optimizer's."""
    settings = [EVERYTHING._replace(lr_decay=0.5), ADAGRAD._replace(beta1=0.0, beta2=0.999)]
    counts = [(t % 2 if t % 4 < 3 else -1, 1000 * (t % 3), t % 3) for t in range(40)]
    state, idle = StepState(2, 40, backend), np.arange(40) % 5 // 4
    state.settings.copy_(torch.tensor(settings, dtype=torch.float64))
    state.counts.copy_(torch.tensor(counts))
    count_step(state, rule, NewStep(Constants(idle)), registry.backend(backend))
    for t, (group, steps, idle_steps) in enumerate(counts):
        if group < 0:
            assert state.counts[t].tolist() == list(counts[t]) and not state.hyper[t].any()
            continue
        assert state.counts[t].tolist() == [group, steps + 1, idle_steps + idle[t]]
        h, step = (
            settings[group],
            steps + 1 if rule == rules.LAMB else max(steps + 1 - idle_steps - idle[t], 1),
        )
        h = h._replace(lr=h.lr / (1 + (step - 1) * h.lr_decay))
        if rule in (rules.ADAM, rules.LAMB):
            h = h._replace(bias_correction1=1 / (1 - h.beta1**step), bias_correction2=1 / (1 - h.beta2**step))
        h = h._replace(grad_weight1=1) if rule == rules.MOMENTUM and step == 1 else h
        np.testing.assert_allclose(state.hyper[t].cpu(), h, rtol=1e-6)


@pytest.mark.parametrize("word", [None, 0, 200])
def test_a_fault_on_the_device_leaves_every_row_as_it_was(backend, word):
    case, faults = mixed(), torch.zeros(300, dtype=torch.int64, device=backend)
    faults[slice(0) if word is None else word] = -3
    tables, state = case.described(backend), StepState(1, 5, backend)
    state.settings.copy_(torch.tensor([ADAGRAD], dtype=torch.float64))
    new_step = NewStep(Constants(np.zeros(5, np.int64)), faults)
    update(tables, case.bags(backend), case.grad.to(backend), rules.SGD, state, new_step)
    changed = [not torch.equal(tables[t].weight.cpu(), before) for t, before in enumerate(case.tables)]
    assert changed == [word is None and t != 2 for t in range(5)]
    assert state.counts[:, rules.STEPS].tolist() == [1] * 5


def test_padding_changes_no_bit(backend):
    case = mixed(weighted=True, longest=30)
    padding = torch.tensor([3, -1, 2**40] * 200)
    padded = case.but(
        ids=torch.cat([case.ids, padding]), weights=torch.cat([case.weights, padding * torch.nan])
    )
    results = [
        (each.update(backend, rules.ADAM, EVERYTHING), norm_of(each, backend, 2.0)) for each in (case, padded)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_runs_are_numbered_across_spans_of_several_tiles(backend, monkeypatch):
    for module in "entries", "runs":
        monkeypatch.setattr(f"distembed_kernels.gpu.{module}.BLOCK", tl.constexpr(4))
    case = make([(9, 4, F32), (2, 4, F32), (30, 4, F32), (5, 4, F32), (7, 4, F32)], batch=6)
    assert len(case.ids) > 3 * 4 * 4
    check(case, backend, rules.ROWWISE_ADAGRAD, ADAGRAD)


def test_every_rule_is_listed():
    assert set(RULES.values()) == set(NEEDS) - {rules.ACCUMULATE, *rules.CUSTOM}


@pytest.mark.parametrize("name", CASES)
def test_any_input_matches_the_oracle(backend, name):
    if is_defined(name, backend):
        check(CASES[name](), backend, rules.ROWWISE_ADAGRAD, ADAGRAD)
    else:
        CASES[name]().update(backend, rules.ROWWISE_ADAGRAD, ADAGRAD)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_matches_the_oracle(backend, rule):
    shapes = [(9, 12, F32), (6, 12, BF16), (5, 10, F16), (7, 12, F32)]
    case = make(shapes, [(3, 0), (1, 1), (0, 0), (2, 0)], weighted=True)
    nesterov = EVERYTHING._replace(nesterov=float(rule == rules.MOMENTUM), weight_decay=0.0, lr=0.2)
    check(case, backend, rule, [EVERYTHING, nesterov, EVERYTHING._replace(decoupled_decay=0.0), nesterov])


@pytest.mark.parametrize("rule", ["ADAM", "ROWWISE_LAMB", "LARS"])
def test_rows_wider_than_a_tile(backend, rule):
    check(make([(2, 2052, F32)], lengths=[[3]]), backend, RULES[rule], EVERYTHING)


@pytest.mark.parametrize("rule", ["LAMB", "ROWWISE_LAMB", "LARS"])
def test_a_zero_norm_gives_a_trust_of_one(backend, rule):
    case = make([(2, 3, F32)], lengths=[[1, 1]]).but(ids=torch.tensor([0, 1]))
    case.tables[0][0] = case.grad[3:] = 0
    state = [[torch.zeros_like(t) for t in kept] for kept in case.state(RULES[rule])]
    hyper = EVERYTHING._replace(weight_decay=0.0, decoupled_decay=0.0)
    assert_updated(case, RULES[rule], [hyper], state, case.update(backend, RULES[rule], hyper, state))


def test_columns_past_the_width_stay_out_of_the_norms(backend):
    hyper = EVERYTHING._replace(eps=0.0, initial_accumulator_value=0.0)  # they hold 0 / 0
    check(make([(4, 5, F32)]), backend, rules.LAMB, hyper)


def runs(lengths, width=4):
    """Row `r` is named `lengths[r]` times, in shuffled order, by 50 bags."""
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    sizes = [len(part) for part in ids.tensor_split(50)]
    return make([(len(lengths), width, F32)], lengths=[sizes], weighted=True).but(ids=ids)


@pytest.mark.parametrize(
    "lengths",
    [[63, 64, 1, 65, 127, 128, 0, 256, 257, 2, 600], [64], pytest.param([3, 40_000], marks=pytest.mark.slow)],
)
def test_long_runs_of_one_id(backend, lengths):
    check(runs(lengths), backend, rules.SGD, Hyper(lr=0.01))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_programs_take_several_tiles_when_there_are_many(backend, monkeypatch):
    monkeypatch.setattr("distembed_kernels.gpu.tiling.MAX_PROGRAMS", 2)
    case = make([(1, 128, F32), (30, 128, F32), (2, 128, F32), (9, 128, F32)], batch=7)
    check(case, backend, rules.ROWWISE_ADAGRAD, ADAGRAD)
    kinds = make([(rows, (128, 64)[t % 2], F32) for t, rows in enumerate((3, 25, 30, 2, 9, 11))], batch=7)
    check(kinds, backend, rules.ROWWISE_ADAGRAD, ADAGRAD)  # each launch passes over the other's tables
    np.testing.assert_allclose(case.weight_grad(backend), oracle.weight_grad(case), atol=1e-4)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_cache_that_renumbers_rows_gets_the_same_bits(backend, dtype):
    case = runs([70, 3, 0, 300, 1, 40], width=8)
    case = case.but(tables=[case.tables[0].to(dtype)])
    held = torch.tensor([3, 5, 2, 1, 4, 0])  # the row in each slot
    state = case.state(rules.ROWWISE_ADAM)
    cache = case.but(tables=[case.tables[0][held]], ids=held.argsort()[case.ids])
    resident = case.update(backend, rules.ROWWISE_ADAM, EVERYTHING, state)
    cached_state = [[kept[0][held]] for kept in state]
    cached = cache.update(backend, rules.ROWWISE_ADAM, EVERYTHING, cached_state, row_ids=[held])
    for (whole,), (slots,) in zip(resident, cached, strict=True):
        assert torch.equal(whole[held], slots)


@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if NEEDS[rule].rounds])
def test_a_row_cut_by_columns_gets_the_whole_rows_update(backend, rule):
    rule = RULES[rule]
    whole = make([(6, 11, F32)], lengths=[[2, 1, 0, 3]]).but(ids=torch.tensor([4, 0, 5, 2, 4, 0]))
    state = whole.state(rule)

    def run(columns, sums, measure):
        def cut(tensor):
            return tensor[:, columns].contiguous() if tensor.dim() == 2 else tensor

        width = columns.stop - columns.start
        grad, segments = cut(whole.grad.view(4, 11)).flatten(), ints([(0, 0, 4, 0, width, 0)], 6)
        part = whole.but(tables=[cut(whole.tables[0])], segments=segments, grad=grad)
        before = [[cut(tensor) for tensor in kept] for kept in state]
        after = part.update(backend, rule, EVERYTHING, before, [(0, 0, columns.start, 11)], (), sums, measure)
        if measure:
            torch.testing.assert_close(after, [part.tables, *before], rtol=0, atol=0)
        return after

    cuts, sums = (slice(0, 8), slice(8, 11)), torch.zeros(4, 3, device=backend)
    for measure, measured in [(1, slice(0, 2)), (2, slice(2, 3))][: NEEDS[rule].rounds]:
        parts = [sums.clone() for _ in cuts]
        for columns, part in zip(cuts, parts, strict=True):
            run(columns, part, measure)
        sums[:, measured] = sum(parts)[:, measured]
    results = [
        [torch.cat([a, b], 1) if a.dim() == 2 else a for a, b in zip(left, right, strict=True)]
        for left, right in zip(*(run(columns, sums, 0) for columns in cuts), strict=True)
    ]
    assert_updated(whole, rule, [EVERYTHING], state, results)


@pytest.mark.parametrize("width", [8, 2052])
def test_whole_tables_take_their_own_sums_beside_cut_ones(backend, width):
    case = make([(3, width, F32)] * 2, lengths=[[2, 1]] * 2)
    places, state = [(0, 0, 0, width, -1), (0, 0, 0, width, 1)], case.state(rules.LAMB)
    sums = torch.full((4, 3), torch.nan, device=backend)
    for measure in (1, 2, 0):
        results = case.update(backend, rules.LAMB, EVERYTHING, state, places, (), sums, measure)
    assert_updated(case, rules.LAMB, [EVERYTHING] * 2, state, results)
    assert sums[0].isnan().all() and sums[1, 1:].isfinite().all()


def test_accumulating_marks_the_rows_named_even_by_a_zero_gradient(backend):
    case = make([(30, 8, F32), (9, 5, F32)], [(0, 1), (1, 0)], weighted=True)
    case.grad[:13] = 0
    check(case, backend, rules.ACCUMULATE, EVERYTHING)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *(("bad ids", order) for order in (1.0, 0.5, np.inf)),
        ("mixed", 2.0),
        ("long bags", 2.0),
        ("no segments", 2.0),
    ],
)
def test_the_gradient_norm_matches_the_oracle(backend, name, order):
    case = CASES[name]()
    expected = np.linalg.norm(np.concatenate([[0], *oracle.row_gradients(case).values()]), order)
    assert norm_of(case, backend, order) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("order", [2.0, np.inf])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_gradient_norm_keeps_what_is_not_finite(backend, order, value):
    case = make([(9, 4, F32)], lengths=[[2, 3]])
    case.grad[1] = value
    np.testing.assert_equal(norm_of(case, backend, order), value)


def stepped(device, weights, steps, key=3, first_row=0, first_column=0):
    """`weights - steps`, [rows, width], as the update rounds it."""
    case = make([(*weights.shape, weights.dtype)], lengths=[[1] * len(weights)])
    case = case.but(tables=[weights], ids=torch.arange(len(weights)), grad=steps.flatten())
    places = [(key, first_row, first_column, weights.shape[1])]
    return case.update(device, rules.SGD, Hyper(lr=1.0), places=places)[0][0]


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(BF16, 1.0, 2**-7), (F16, -1.0, -(2**-10)), (F16, 3 * 2**-24, 2**-24), (F16, 0.0, -(2**-24))],
)
def test_rounding_is_unbiased(backend, dtype, start, spacing):
    shape = (8, 2048)
    result = stepped(backend, torch.full(shape, start, dtype=dtype), torch.full(shape, -0.3 * spacing))
    moved = (result.double() - start) / spacing
    assert moved.unique().tolist() == [0, 1]
    assert moved.mean().item() == pytest.approx(0.3, abs=4 * (0.3 * 0.7 / moved.numel()) ** 0.5)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
def test_rounding_has_the_references_bits(backend, dtype):
    random = torch.Generator().manual_seed(0)
    steps = torch.randn(8, 200, generator=random) * 2.0 ** torch.randint(-30, 18, (8, 200), generator=random)
    steps[0, :7] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, 65519.0, 3.4e38, 2**-14])
    steps[1, :2] = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(F32)  # NaNs that noise overflows
    arguments = (torch.zeros(8, 200, dtype=dtype), steps, -(2**62) - 5, 2**33 + 1, 70)
    result = stepped(backend, *arguments)
    with flags.override(backend="reference"):
        torch.testing.assert_close(result, stepped("cpu", *arguments), rtol=0, atol=0, equal_nan=True)


def test_overlapping_bags_stay_in_bounds(backend):
    """Bad offsets can make bags hold more ids than there are; some may then be dropped."""
    case = make([(9, 4, F32)], lengths=[[100, 0, 0, 0, 0]]).but(
        offsets=torch.tensor([0, 100, 0, 100, 0, 100])
    )
    case = case.but(ids=case.ids % 8, grad=torch.ones(20))
    (table,), _, _ = case.update(backend, rules.SGD, Hyper(lr=1.0))
    times = (case.tables[0] - table)[:, 0].round()
    counts = torch.bincount(case.ids, minlength=9)
    assert ((counts <= times) & (times <= 3 * counts)).all()


def test_state_needs_no_alignment(backend):
    case = make([(9, 8, F16)])
    state = case.state(rules.ADAM)
    kept = [[torch.cat([t.new_zeros(1), t.flatten()]).to(backend)[1:].view(9, 8)] for (t,) in state]
    tables = [case.tables[0].to(backend, copy=True)]
    described = Tables([Table(*tables, *kept[0], *kept[1])], backend)
    update(
        described, case.bags(backend), case.grad.to(backend), rules.ADAM, state_with([EVERYTHING], backend)
    )
    assert_updated(case, rules.ADAM, [EVERYTHING], state, [[t.cpu()] for (t,) in (tables, *kept)])


def test_state_that_does_not_suit_the_rule_is_refused(backend):
    case = mixed()
    with pytest.raises(ValueError, match="state"):
        case.update(backend, rules.ADAGRAD, ADAGRAD, case.state(rules.ROWWISE_ADAGRAD))
    with pytest.raises(ValueError, match="state"):
        case.update(backend, rules.ADAM, ADAGRAD, case.state(rules.ADAGRAD))


@pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
def test_a_segment_outside_the_gradient_is_refused(backend):
    case = mixed()
    with pytest.raises(ValueError, match="outside"):
        case.but(grad=case.grad[:-1]).update(backend, rules.SGD, ADAGRAD)
