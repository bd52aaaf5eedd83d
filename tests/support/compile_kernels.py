"""Fills Numba's cache on two cores. Left to the tests, every worker and rank would compile the same kernels.

python -m tests.support.compile_kernels
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from distembed.experiment.diagnostics import kernel_cases

SLOWEST = "distembed::update", "distembed::packed_lookup", "distembed::lookup"
CALLS = list(kernel_cases.calls(4))


def run(name):
    for op, arguments in CALLS:
        if op.name() == name:
            op(*tree_map_only(np.ndarray, torch.from_numpy, arguments))


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(run, dict.fromkeys([*SLOWEST, *(op.name() for op, _ in CALLS)])))
