import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")

if find_spec("hypothesis"):  # benchmarks/gpu_report.py runs its tests with pytest alone
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request):
    """Runs the test on each backend, and gives the device to use: Triton takes a GPU where there is one."""
    from distembed import flags

    with flags.override(backend=request.param):
        yield torch.device("cuda:0" if request.param == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def data_dir():
    if "DISTEMBED_TEST_DATA" not in os.environ:
        pytest.skip("set DISTEMBED_TEST_DATA to the folder that holds the public data sets")
    return Path(os.environ["DISTEMBED_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(world, function, *args)` calls `function(group, *args)` on real gloo ranks; see `RankPool`."""
    from tests.support.pool import RankPool

    pool = RankPool()
    yield pool.run
    pool.close()
