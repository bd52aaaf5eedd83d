"""The fast conversions of streamed columns give what the plain ones do."""

import numpy as np
import pyarrow as pa
import pytest

from distembed.experiment.data.cells import Cells
from distembed.experiment.data.hashing import hash_text


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("start", [0, 3, 11])
@pytest.mark.parametrize("blanks", [[], [None]])
def test_counts_keep_their_values(dtype, start, blanks):
    limits = np.iinfo(dtype)
    counts = [n for n in (0, 1, -1, 255, 256, 257, limits.min, limits.max) if limits.min <= n <= limits.max]
    counts = (counts + blanks) * 4
    cells = Cells.of_integers(pa.array(counts, pa.from_numpy_dtype(dtype))[start:])
    np.testing.assert_array_equal(cells.values.to_numpy()[cells.codes], np.array(counts[start:], float))


@pytest.mark.parametrize("start", [0, 3, 11])
@pytest.mark.parametrize("stored", ["plain", "dictionary", "nulls that hold bytes"])
def test_null_text_is_empty(start, stored):
    texts = ["a", None, "", " b", None] * 4
    column = pa.array(texts)
    if stored == "dictionary":
        column = column.dictionary_encode()
    elif stored != "plain":
        buffers = [column.buffers()[0], *column.fill_null("left over").buffers()[1:]]
        column = pa.Array.from_buffers(pa.string(), len(texts), buffers)
    assert Cells.without_dedup(column[start:]).to_text().to_pylist() == [
        (text or "").strip() for text in texts[start:]
    ]


def test_a_hash_does_not_depend_on_the_other_values():
    texts = ["", "68fd1e64", "", "80e26c9b", ""]
    np.testing.assert_array_equal(hash_text(pa.array(texts)), hash_text(pa.array([*texts, "odd"]))[:-1])
