"""How many warps of the lookup and the update fit on an H100's multiprocessor, by their compiled code."""

import math
import re
from itertools import product

import pytest
import torch

from distembed import flags
from distembed_kernels.lookup import lookup
from distembed_kernels.update import rules
from tests.kernels.cases import BF16, F16, F32, make
from tests.support import offline

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HYPER = rules.Hyper(lr=0.1, eps=0.1)
TWO_MOMENTS = (
    rules.ADAM,
    rules.ROWWISE_ADAM,
    rules.LAMB,
    rules.ROWWISE_LAMB,
    rules.RMSPROP_MOMENTUM,
    rules.FTRL,
)


def occupancy(registers, warps, shared):
    """The share of sm_90's 64 warps that are resident, for programs of `warps` warps and `shared` bytes.

    Each of four schedulers has 16,384 registers, which a warp takes in blocks of 256. A multiprocessor holds
    32 programs and 228 KiB of shared memory, of which every program takes 1 KiB more than it asks for.
    """
    by_registers = 4 * (16384 // (math.ceil(registers / 8) * 256)) // warps
    by_memory = 228 * 1024 // (math.ceil(shared / 128) * 128 + 1024)
    return min(by_registers, by_memory, 64 // warps, 32) * warps / 64


def test_occupancy_follows_each_limit():
    for registers, warps in {32: 64, 64: 32, 72: 28, 73: 24, 96: 20, 97: 16}.items():
        assert occupancy(registers, 2, 0) == warps / 64
    assert occupancy(32, 1, 0) == 32 / 64
    assert occupancy(72, 8, 0) == 24 / 64
    assert occupancy(32, 4, 48 * 1024) == 16 / 64


def launch(dtype, width, weighted, with_rules, cut=False):
    """Launches both lookups, and the update by each rule. `cut` makes the table a shard of some columns."""
    for length in 1, 3:
        case = make([(3, width, dtype)], lengths=[[length]], weighted=weighted)
        case.lookup(DEVICE)
    for rule in with_rules:
        case.update(DEVICE, rule, HYPER, sums=torch.ones(3, 3, device=DEVICE) if cut else None)


def assert_occupied(cases):
    with flags.override(backend="triton"), offline.record() as launches:
        for case in cases:
            launch(*case)
    binaries = offline.build([each for each in launches if each.name in ("_pool", "update_rows")], ["sm_90"])
    assert {built.name for built in binaries} == {"_pool", "update_rows"}
    for built in binaries:
        options = built.launch.options
        least = 0.3 if options.get("RULE") in TWO_MOMENTS else 0.4
        assert occupancy(built.registers, options["num_warps"], built.shared) >= least, built
        assert built.spilled == 0, built
        if (size := options["ALIGN"] * (16 if options["DTYPE"] else 32)) >= 64:
            assert built.load_bits("tl.load(rows") <= {size, 128}, built  # moments are float32
        # A number per row may change threads through shared memory, but the rows themselves may not.
        assert not re.search(r"convert_layout .*tensor<\d+x(?!1x)\d+x", built.layouts), built
        assert built.shared <= 8 * options["TILE"] * options["num_warps"] + 64, built


def test_the_costliest_kernels_keep_enough_warps_resident():
    assert_occupied(
        [
            (F32, 128, False, [rules.ROWWISE_ADAGRAD]),
            (F16, 128, True, [rules.ROWWISE_ADAGRAD, rules.ADAM]),
            (BF16, 16, True, [rules.LARS]),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_every_width_and_rule_keeps_enough_warps_resident(dtype):
    widths = 16, 32, 64, 128, 256, 512, 100, 130, 511  # the last three are not multiples of 16 bytes in half
    optimizers = [rule for rule in rules.KERNEL_RULES if rule != rules.ACCUMULATE]
    assert_occupied(
        [
            *((dtype, width, True, optimizers) for width in widths),
            *((dtype, width, False, [rules.ROWWISE_ADAGRAD]) for width in widths),
            (dtype, 128, True, [rules.ROWWISE_ADAGRAD, rules.LARS, rules.LAMB], True),
        ]
    )


@pytest.mark.slow
def test_a_half_precision_result_costs_the_lookup_no_warps_and_no_regrouping():
    with flags.override(backend="triton"), offline.record() as launches:
        for dtype, width, length, result in product([F32, BF16], [16, 100, 384], [1, 300], [F16, BF16]):
            case = make([(3, width, dtype)], lengths=[[length]])
            lookup(case.described(DEVICE), case.bags(DEVICE), case.grad.to(DEVICE, result))
    for built in offline.build(launches, list(offline.TARGETS)):
        assert built.spilled == 0, built
        if (built.name, built.target) == ("_pool", "sm_90"):
            assert occupancy(built.registers, built.launch.options["num_warps"], built.shared) >= 0.4, built
            assert not re.search(r"convert_layout .*tensor<\d+x(?!1x)\d+x", built.layouts), built
