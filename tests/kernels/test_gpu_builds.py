"""The Triton kernels as a GPU would get them: compiled with their launchers' real arguments."""

import re
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distembed as de
from distembed import flags
from distembed_kernels.blocks import Blocks, sum_blocks
from distembed_kernels.check_batch import check_batch, count_bad_ids
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.header import write_header
from distembed_kernels.initial import initialise
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import Constants
from distembed_kernels.route import Routing, route
from distembed_kernels.tables import Table, Tables
from distembed_kernels.unique import RowBlocks, unique
from distembed_kernels.update import NewStep, StepState, count_step, rules, sort_runs, update
from distembed_kernels.weight_grad import weight_grad
from tests.kernels.cases import BF16, F16, F32, copied, ints, make, no_faults
from tests.support import offline
from tests.support.batches import bags

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HYPER = rules.Hyper(lr=0.1, eps=0.1)
ROW_KERNELS = {"_pool", "_pool_long", "_dot", "update_rows"}


@pytest.fixture(autouse=True)
def triton_backend():
    with flags.override(backend="triton"):
        yield


def run_every_op(case):
    """On a case of two tables."""
    bags, grad, faults, rule = case.bags(DEVICE), case.grad.to(DEVICE), no_faults(DEVICE), rules.ROWWISE_ADAM
    tables = Tables([*map(Table, *copied([case.tables, *case.state(rule)], DEVICE))], DEVICE)
    batch, (first, second) = int(case.segments.numpy()[0, 2]), map(len, case.tables)
    state, new_step = StepState(1, 2, DEVICE), NewStep(Constants(np.zeros(2, np.int64)), no_faults(DEVICE))
    state.settings.copy_(torch.tensor([HYPER._replace(beta2=0.9)], dtype=torch.float64))
    check_batch(bags.ids, bags.offsets.diff(), None, torch.int32, False, "triton")
    count_bad_ids(tables, bags, faults)
    lookup(tables, bags, torch.empty_like(grad), faults)
    weight_grad(tables, bags, grad)
    gradient_norm(tables, bags, grad, 2.0)
    update(tables, bags, grad, rule, state, new_step)
    count_step(state, rule, new_step, "triton")
    unique(
        bags,
        RowBlocks([first, second], np.array([0, first // 2, first, first + second])),
        torch.int32,
        faults,
    )
    pieces = np.array([(0, first // 2, 2 * batch), (first // 2, first, 0), (0, second, batch)])
    split = Routing(np.array([(0, batch, 0, 2), (batch, batch, 2, 1)]), pieces, 3 * batch)
    for routing in split, Routing(np.array([(batch, batch, 0, 1)]), pieces[2:], 2 * batch):
        route(bags, routing, torch.int32, True, faults, False)
    words = ints([(source, 0, 1) for source in range(5)], 3).to(DEVICE)
    write_header(words, faults, bags.offsets, bags.offsets.clone(), None, "triton")
    blocks = Blocks(np.array([(0, 4, 0, 4, batch, 4, 0), (4 * batch, 4, 0, 4, batch, 4, 0)]))
    sum_blocks(grad, torch.zeros_like(grad), blocks, bags.offsets, "triton")
    initialise(tables[0].weight, 3, 0, None, 0, -1.0, 1.0)


def assert_fast(launches, targets=tuple(offline.TARGETS)):
    assert {type(size) for launch in launches for size in launch.grid} == {int}  # the interpreter takes any
    binaries = offline.build(launches, targets)
    for built in binaries:
        assert built.spilled == 0, built
        options = built.launch.options
        if built.name in ROW_KERNELS and options["ALIGN"] == (8 if options["DTYPE"] else 4):
            assert built.load_bits("tl.load(rows") == {128}, built
        if built.name in ("_dot", "update_rows", "sum_pieces", "_norm") and options["BUFFER_ALIGN"] == 4:
            assert built.load_bits("tl.load(grad") == {128}, built
        if built.name == "_sum" and options["ALIGN"] == 4:
            assert built.load_bits("tl.load(source") == {128}, built
        assert not re.search(r"(atom|red)\.\S*f32|atomic_add_f32", built.assembly), built
    return binaries


@pytest.mark.parametrize("targets", [["sm_90"], pytest.param(list(offline.TARGETS), marks=pytest.mark.slow)])
def test_every_kernel_builds(targets):
    with offline.record() as launches:
        run_every_op(make([(9, 128, F32)] * 2, lengths=[[300, 1], [2, 3]], weighted=True))
        half = make([(3, 128, BF16)], lengths=[[1, 1]], dtype=torch.int32)
        half.lookup(DEVICE)
        half.update(DEVICE, rules.ROWWISE_ADAGRAD, HYPER)
    binaries = assert_fast(launches, targets)
    others = {"_write_entries", "_count_runs", "_write_runs", "sum_pieces", "_norm", "_sum", "_fill"}
    others |= {"_check", "_find_blocks", "_place", "_copy", "_write_header", "_count_bad_ids", "_count_step"}
    assert {(built.name, built.target) for built in binaries} == {
        (name, target) for name in ROW_KERNELS | others for target in targets
    }
    wide = [built for built in binaries if built.name in ROW_KERNELS]
    assert all(built.load_bits("tl.load(rows") == {128} for built in wide)


@pytest.mark.parametrize("targets", [["sm_90"], pytest.param(list(offline.TARGETS), marks=pytest.mark.slow)])
def test_the_kernels_of_dynamic_tables_build(targets):
    tables = [de.EmbeddingBagConfig(4, 8, "t", dynamic=de.Dynamic())]
    model = de.shard(de.EmbeddingBagCollection(tables, is_weighted=True), device=DEVICE)
    optimizer, weights = de.optim.Adam(model), torch.ones(1, device=DEVICE, requires_grad=True)
    with offline.record() as launches:
        model(bags(weights, t=[[-1]]).to(DEVICE)).values().sum().backward()
        de.optim.clip_grad_norm_(model, 1)
        optimizer.step()
    wanted = {"_find", "_sort_keys", "_admit", "_addresses", "_pool_initial", "_reset_rows"}
    binaries = assert_fast([launch for launch in launches if launch.name in wanted], targets)
    assert {built.name for built in binaries} == wanted


def test_the_other_branches_build():
    with offline.record() as launches:
        odd = make([(3, 1, F32), (3, 16, F16)], lengths=[[2, 1]] * 2)  # width 1 misaligns the pooled rows
        odd.lookup(DEVICE)
        odd.update(DEVICE, rules.LARS, HYPER)
        make([(2, 4100, F32)], lengths=[[1]]).update(DEVICE, rules.LAMB, HYPER)
        for measure in range(3):
            sums = torch.ones(1, 3, device=DEVICE)
            make([(2, 32, F32)], lengths=[[1]]).update(DEVICE, rules.LAMB, HYPER, sums=sums, measure=measure)
        wide = make([(2, 4100, F32)], lengths=[[1]])
        wide.update(DEVICE, rules.LAMB, HYPER, sums=torch.ones(1, 3, device=DEVICE))
        case = make([(2, 32, F32)], lengths=[[1]])
        case.update(DEVICE, rules.ACCUMULATE, HYPER)
        one = case.bags(DEVICE)
        runs = sort_runs(one, case.shapes(), distinct=True)
        for order in (1.5, torch.inf):
            gradient_norm(case.shapes(), one, case.grad.to(DEVICE), order, runs)
        check_batch(one.ids, one.offsets.diff(), one.offsets, None, False, "triton")
        check_batch(one.ids, one.ids.new_zeros(2**16 + 1), None, None, True, "triton")
        for dtype in (F16, BF16):
            initialise(
                torch.empty(2, 10, dtype=dtype, device=DEVICE), 0, 0, torch.arange(2).to(DEVICE), 0, 0, 1
            )
    assert_fast(launches, ["sm_90"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width"), [*product([F32, BF16], [1, 10, 16, 64, 256, 1025, 4104]), (F32, 4), (F16, 128)]
)
def test_every_shape_builds_for_every_target(dtype, width):
    with offline.record() as launches:
        case = make([(3, width, dtype)], lengths=[[257]], weighted=True)
        case.lookup(DEVICE)
        case.weight_grad(DEVICE)
        make([(3, width, dtype)], lengths=[[1]]).lookup(DEVICE)
        for rule in (
            rules.KERNEL_RULES if (dtype, width) == (F32, 64) else (rules.ROWWISE_ADAGRAD, rules.LAMB)
        ):
            case.update(DEVICE, rule, HYPER)
    assert_fast(launches)


def test_no_batch_size_compiles_anything_new():
    def keys(batch, rows):
        with offline.record() as launches:
            run_every_op(make([(rows, 8, F32)] * 2, lengths=[[2] * batch, [3] * batch]))
        return offline.keys(launches)

    seen = keys(52, 9)
    for batch, rows in (1, 2), (16, 16), (3, 33):
        assert keys(batch, rows) <= seen


def test_more_tables_add_no_launch():
    def names(count):
        case = make([(3, width, F32) for width in (20, 24, 32)] * count, lengths=[[2]] * 3 * count)
        with offline.record() as launches:
            case.lookup(DEVICE)
            case.weight_grad(DEVICE)
            case.update(DEVICE, rules.SGD, HYPER)
        return [launch.name for launch in launches]

    sort = ["_write_entries", "_count_runs", "_write_runs"]
    assert names(1) == names(3) == ["_pool", "_write_entries", "_dot", *sort, "update_rows"]


class Waits(TorchDispatchMode):
    """Counts the torch ops that need a value from the device before they can return."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in op.tags or op.overloadpacket.__name__ in (
            "nonzero",
            "masked_select",
            "repeat_interleave",
            "_unique2",
            "bincount",
        )
        return op(*args, **(kwargs or {}))


def test_no_op_makes_the_host_wait():
    case = make([(9, 8, F32)] * 2)
    with Waits() as waits:
        run_every_op(case)
    assert waits.count == 0
