"""A dense column of vectors gives what one column for each of its numbers gives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment.data import DataError, Encoder
from tests.support.datafiles import everything, opened, samples, write

RANDOM = np.random.default_rng(0)
VECTORS = np.column_stack([RANDOM.normal(size=60), RANDOM.pareto(1, 60), np.arange(60) % 2]).round(3).tolist()
VECTORS[0] = VECTORS[7] = None
COMMON = {"user": [n % 7 for n in range(60)], "price": list(range(60)), "y": [0, 1] * 30}
SETTINGS = {"label": "y", "sparse": ["user"], "dense": ["vector", "price"]}


def parquet(path, vectors, kind=None):
    pq.write_table(pa.table(COMMON | {"vector": pa.array(vectors, kind)}), path)
    return path


def text(path, spell):
    cells = [spell(vector) if vector else "" for vector in VECTORS]
    return write(path, [(*COMMON, "vector"), *zip(*COMMON.values(), cells, strict=True)])


def json_lines(path):
    rows = pa.table(COMMON | {"vector": VECTORS}).to_pylist()
    return write(path, "".join(f"{json.dumps(row)}\n" for row in rows))


FORMS = {
    "Parquet": (lambda path: parquet(path, VECTORS), {"padding": "0"}),
    "fixed size": (lambda path: parquet(path, VECTORS, pa.list_(pa.float64(), 3)), {}),
    "JSON Lines": (json_lines, {}),
    "pandas": (lambda path: text(path, str), {}),
    "NumPy": (lambda path: text(path, lambda vector: str(np.array(vector))), {}),
    "separator": (lambda path: text(path, lambda v: "|".join(map(str, v))), {"multi_hot": {"vector": "|"}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_vector_is_its_numbers_in_columns_of_their_own(form, tmp_path):
    numbers = {f"v{at}": [vector and vector[at] for vector in VECTORS] for at in range(3)}
    pq.write_table(pa.table(COMMON | numbers), wide := tmp_path / "wide.parquet")
    expected = opened(wide, **SETTINGS | {"dense": [*numbers, "price"]})
    save, options = FORMS[form]
    found = opened(path := save(tmp_path / "vectors"), **SETTINGS, **options)
    assert everything(found) == everything(expected)
    assert [each.log for each in found.encoder.scalings] == [False, True, False, False]

    found.encoder.save(tmp_path / "encoder")
    dense = [row[0] for row in samples(Encoder.load(tmp_path / "encoder").read(path))]
    assert dense == [row[0] for row in samples(expected.encoder.read(wide))]
    assert dense[0][:3] == (0, 0, 0)


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1.0, 2.0], "row 10, column 'vector': found 2 numbers, expected a vector of 3"),
        ([1.0, float("inf"), 2.0], "row 10, column 'vector': 'inf' is infinite"),
    ],
)
def test_a_bad_vector_is_refused_with_its_row(vector, message, tmp_path):
    with pytest.raises(DataError, match=message):
        opened(parquet(tmp_path / "log", [*VECTORS[:9], vector, *VECTORS[10:]]), **SETTINGS)


def test_a_vector_past_the_limit_is_refused(tmp_path):
    with pytest.raises(DataError, match="10,001 numbers is over the limit"):
        opened(parquet(tmp_path / "log", [[0.5] * 10_001, *[None] * 59]), **SETTINGS)
