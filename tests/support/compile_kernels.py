"""Fills Numba's cache on two cores. Left to the tests, every worker and rank would compile the same kernels.

python -m tests.support.compile_kernels
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from distembed.experiment.diagnostics import kernel_cases
from distembed_kernels.lookup import cpu as lookup
from distembed_kernels.update import cpu_rows, rules

SLOWEST = "distembed::update", "distembed::lookup", "distembed::packed_lookup"
CALLS = list(kernel_cases.calls(4))
WIDTHS = 2, 4, 8, 16, 32, 64, 128, 256


def run(name):
    for op, arguments in CALLS:
        if op.name() == name:
            op(*tree_map_only(np.ndarray, torch.from_numpy, arguments))
    for width in WIDTHS:
        if name == "distembed::update":
            cpu_rows.variant(rules.SGD, width, 0, False)
        elif name == "distembed::lookup":
            for weighted in False, True:
                lookup._tiles(np.array([0, 1, width, 0]).tobytes(), weighted)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(run, dict.fromkeys([*SLOWEST, *(op.name() for op, _ in CALLS)])))
