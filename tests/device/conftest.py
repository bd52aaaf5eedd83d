"""Tests on an accelerator: a GPU where there is one, and otherwise the stand-in (tests/support/stand_in).

DISTEMBED_TEST_DEVICE=gpu or DISTEMBED_TEST_DEVICE=stand-in insists on one of the two.
"""

import os

import pytest
import torch

from tests.support.device_ranks import GpuRank, StandInRank
from tests.support.pool import SIZE, RankPool


@pytest.fixture(scope="session")
def real_gpu():
    choice = os.environ.get("DISTEMBED_TEST_DEVICE") or ("gpu" if torch.cuda.is_available() else "stand-in")
    if choice not in ("gpu", "stand-in"):
        pytest.fail(f"DISTEMBED_TEST_DEVICE is {choice!r}, expected 'gpu' or 'stand-in'")
    if choice == "gpu" and not torch.cuda.is_available():
        pytest.fail("DISTEMBED_TEST_DEVICE=gpu, but torch finds no GPU")
    return choice == "gpu"


@pytest.fixture(scope="session")
def on_device(real_gpu):
    """`on_device(world, function, *args)` calls `function(group, device, *args)` on each rank, and returns
    the results with their tensors on the CPU. The group takes CPU tensors too. A fault fails the call."""
    pool = RankPool(GpuRank, min(SIZE, torch.cuda.device_count())) if real_gpu else RankPool(StandInRank)

    def run(world, function, *args):
        if real_gpu and world > pool.size:
            pytest.skip(f"needs {world} GPUs")
        return pool.run(world, function, *args)

    yield run
    pool.close()


@pytest.fixture(scope="session")
def on_stand_in(real_gpu, on_device):
    """`on_device`, for tests of counts, traces and faults, which a GPU does not report."""
    if real_gpu:
        pytest.skip("needs the stand-in device")
    return on_device
