"""Fills Numba's cache on two cores. Left to the tests, every worker and rank would compile the same kernels.

python -m tests.support.compile_kernels
"""

from concurrent.futures import ProcessPoolExecutor

from distembed.diagnostics import kernel_cases
from distembed_kernels.lookup import cpu as lookup
from distembed_kernels.update import cpu_rows, rules

SLOWEST = "update", "lookup", "packed_lookup"
CALLS = list(kernel_cases.calls(4))
WIDTHS = 2, 4, 8, 16, 32, 64, 128, 256


def run(wanted):
    for name, function, arguments in CALLS:
        if name == wanted:
            function(*arguments)
    for width in WIDTHS:
        if wanted == "update":
            cpu_rows.variant(rules.SGD, width, 0)
        elif wanted == "lookup":
            for weighted in False, True:
                lookup.tiles_for(width, 0, weighted)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(run, dict.fromkeys([*SLOWEST, *(name for name, *_ in CALLS)])))
