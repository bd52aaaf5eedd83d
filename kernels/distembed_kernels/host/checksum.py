"""zlib's CRC-32, about three times as fast, so that checksums do not make a save slower than torch's.

The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and so also that polynomial in x^64. A 64-bit
word of the message can therefore be dropped, if it is added to four later ones. That needs only exclusive
ors, and leaves 300 words for zlib. (Russell, "Chorba: A novel CRC32 implementation", 2024.)
"""

import zlib

import numpy as np

from distembed_kernels.cpu import simd

_LEFT, _BLOCK = 300, 2048  # words


@simd.jit
def _fold(words: np.ndarray, first: np.uint64, window: np.ndarray) -> None:
    """Leaves the last 300 words that it drops at the start of `window`. `first` is added to the first."""
    window[0] = first  # which nothing else reads
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        for at in range(len(block)):
            window[at + 300] = block[at] ^ window[at + 155] ^ window[at + 117] ^ window[at + 89] ^ window[at]
        for at in range(_LEFT):
            window[at] = window[at + len(block)]


def crc32(data: bytes | memoryview, crc: int = 0) -> int:
    buffer = np.frombuffer(data, np.uint8)
    start = -buffer.ctypes.data % 8
    count = (len(buffer) - start) // 8
    if count <= 2 * _LEFT:
        return zlib.crc32(data, crc)
    words, window = buffer[start : start + 8 * count].view("<u8"), np.zeros(_LEFT + _BLOCK, np.uint64)
    words.flags.writeable = False  # one compiled version for every kind of buffer
    _fold(words[:-_LEFT], np.uint64(zlib.crc32(data[:start], crc) ^ 0xFFFFFFFF), window)
    left = words[-_LEFT:].copy()
    for power in 155, 117, 89, 0:
        left[: _LEFT - power] ^= window[power:_LEFT]
    return zlib.crc32(data[start + 8 * count :], zlib.crc32(left.data, 0xFFFFFFFF))
