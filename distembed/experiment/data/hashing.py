"""Hashes that are the same in every process and release: saved encoders and splits depend on them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from distembed.experiment.data.encoded_rows import concatenated_ranges

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on a uint64 array."""
    keys = keys + _GOLDEN
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def stream_seed(*key: int) -> np.ndarray:
    """Hashes a key of any length to one uint64, which seeds a counter-based random stream."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = mix(state + np.uint64(part))
    return state


def permutation(size: int, *key: int) -> np.ndarray:
    """Returns a permutation of `range(size)` that depends only on `key`.

    NumPy's generators may change between releases, which would move test rows into a resumed run's training.
    """
    return np.argsort(mix(np.arange(size, dtype=np.uint64) + stream_seed(*key)))


def uniform_draws(count: int, size: int, *key: int) -> np.ndarray:
    """Returns `count` uniform draws from `range(size)`, with replacement."""
    return (mix(np.arange(count, dtype=np.uint64) + stream_seed(*key)) % np.uint64(size)).astype(np.int64)


def text_offsets(values: pa.StringArray) -> np.ndarray:
    """Returns a view of the array's `[values + 1]` byte offsets into its data buffer."""
    if len(values) == 0:
        return np.zeros(1, np.int32)
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)


def text_bytes(values: pa.StringArray) -> tuple[bytes, np.ndarray]:
    """Returns the UTF-8 bytes of all `values`, and their `[values + 1]` offsets."""
    if len(values) == 0:
        return b"", np.zeros(1, np.int64)
    offsets, data = text_offsets(values).astype(np.int64), values.buffers()[2]
    return data[offsets[0] : offsets[-1]].to_pybytes(), offsets - offsets[0]


def hash_text(values: pa.StringArray) -> np.ndarray:
    """Returns a uint64 hash of each value.

    It is `mix(size + sum(mix(word + position * golden)))` over the value's 8-byte little-endian words.
    """
    data, offsets = text_bytes(values)
    sizes = np.diff(offsets)
    if not (sizes & ~8).any():  # one word or none, as in 32-bit ids in hexadecimal; aligned reads are faster
        words = np.frombuffer(data + bytes(8), "<u8").take(offsets[:-1] >> 3)
        words *= sizes.view(np.uint64) >> np.uint64(3)
        return mix(mix(words) + sizes.view(np.uint64))
    word_at = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))
    sums = mix(word_at[offsets[:-1]] & _MASKS[np.minimum(sizes, 8)])
    if len(long := np.flatnonzero(sizes > 8)):
        counts = (sizes[long] - 1) >> 3
        position = concatenated_ranges(np.ones_like(counts), counts)
        words = word_at[np.repeat(offsets[long], counts) + 8 * position]
        ends = np.cumsum(counts)
        words[ends - 1] &= _MASKS[sizes[long] - 8 * counts]
        sums[long] += np.add.reduceat(mix(words + position.astype(np.uint64) * _GOLDEN), ends - counts)
    return mix(sums + sizes.astype(np.uint64))
