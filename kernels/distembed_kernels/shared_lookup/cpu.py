import numpy as np
from torch import Tensor

from distembed_kernels import simd, threads
from distembed_kernels.panels import LANES, Layout

_TASK_IDS = 32


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    scales, words, zeros = (packed.data_ptr() + start for start in layout.bounds[:3])
    threads.run(
        _read_rows,
        threads.count(out.numel()),
        (scales, words, 0 if layout.symmetric else zeros),
        (ids.data_ptr(), out.data_ptr()),
        (len(ids), layout.width, layout.bits, layout.group_size),
    )


@simd.jit
def _read_rows(
    queue: np.ndarray, matrix: tuple[int, ...], operands: tuple[int, ...], sizes: tuple[int, ...]
) -> int:
    scales, words, zeros = matrix
    ids, out = operands
    count, width, bits, group_size = sizes
    groups, mask = width // group_size, (1 << bits) - 1
    while True:
        first = simd.next_task(queue) * _TASK_IDS
        if first >= count:
            return 0
        for position in range(first, min(first + _TASK_IDS, count)):
            panel, lane = divmod(simd.read(ids, position, np.int64), LANES)
            word, target = panel * (width * bits // 16) * LANES + lane, position * width
            stream, held = np.int64(0), 0  # a row's words form one bit stream
            for group in range(groups):
                slot = (panel * groups + group) * LANES + lane
                scale = simd.read(scales, slot, np.float32)
                zero = np.int64(simd.read(zeros, slot, np.uint8)) if zeros else 1 << (bits - 1)
                for _ in range(group_size):
                    if held < bits:
                        stream |= np.int64(simd.read(words, word, np.uint16)) << held
                        word, held = word + LANES, held + 16
                    simd.write(out, target, scale * np.float32((stream & mask) - zero))
                    stream, held, target = stream >> bits, held - bits, target + 1
