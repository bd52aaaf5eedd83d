import random
import zlib

import pytest

from distembed_kernels.host.checksum import crc32


@pytest.mark.parametrize("size", [0, 4800, 4808, 4823, 2348 * 8, 2349 * 8, 2**20 + 3])
def test_it_equals_zlibs(size):
    data = memoryview(random.Random(size).randbytes(size + 8))
    for start in range(8):
        some = data[start : start + size]
        assert crc32(some, start * 0x1F2E3D4C) == zlib.crc32(some, start * 0x1F2E3D4C)
