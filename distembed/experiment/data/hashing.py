"""Hashes that are the same in every process and release: saved encoders depend on them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on a uint64 array."""
    keys = keys + _GOLDEN
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def text_bytes(values: pa.StringArray) -> tuple[bytes, np.ndarray]:
    """The UTF-8 bytes of all `values`, and each value's offset in them: [values + 1]."""
    if len(values) == 0:
        return b"", np.zeros(1, np.int64)
    _, offsets, data = values.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset).astype(np.int64)
    return data[offsets[0] : offsets[-1]].to_pybytes(), offsets - offsets[0]


def hash_text(values: pa.StringArray) -> np.ndarray:
    """mix(size + sum of mix(word ^ mix(position))) over each value's 8-byte little-endian words."""
    data, offsets = text_bytes(values)
    sizes = np.diff(offsets)
    counts = np.maximum((sizes + 7) >> 3, 1)
    firsts = np.cumsum(counts) - counts
    position = np.arange(counts.sum()) - np.repeat(firsts, counts)
    word_at = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))
    words = word_at[np.repeat(offsets[:-1], counts) + 8 * position]
    masks = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
    words[firsts + counts - 1] &= masks[sizes - 8 * (counts - 1)]
    words ^= mix(np.arange(counts.max(initial=1), dtype=np.uint64))[position]
    return mix(np.add.reduceat(mix(words), firsts) + sizes.astype(np.uint64))
