"""The presets of public data sets learn a planted signal from files in their publishers' forms."""

import gzip
import random

import pytest

from tests.experiment.runs import train
from tests.support.datafiles import as_csv, write


def test_criteo(tmp_path):
    pick, lines = random.Random(0), []
    for _ in range(2000):
        counts = pick.choices(["", -1, 0, 7, 900], k=13)
        categories = pick.choices(["", "12345e10", "00000007", "ab12cd34"], k=26)
        clicked = pick.random() < 0.05 + 0.45 * (counts[0] == 900) + 0.45 * (categories[0] == "12345e10")
        lines.append("\t".join(map(str, [int(clicked), *counts, *categories])) + "\n")
    for day in range(2):
        write(tmp_path / f"set/day_{day}.gz", gzip.compress("".join(lines[day::2]).encode()))
    result = train(None, "criteo", f"data.path={tmp_path / 'set'}", f"output={tmp_path / 'run'}")
    assert result["rows_total"] == 2000 and result["auc"] > 0.75  # the true probabilities give 0.85


@pytest.mark.parametrize("edition", ["1m", "latest"])
def test_movielens(tmp_path, edition):
    pick = random.Random(0)
    movies = [(n, f"Été, L' ({1990 + n % 9})", ["Drama", "Comedy|War"][n % 2]) for n in range(1, 60)]
    pairs = [(pick.randint(1, 40), pick.randint(1, 59)) for _ in range(1500)]
    ratings = [(user, movie, pick.randint(1, 3) + user % 2 + movie % 2, 10**9) for user, movie in pairs]
    for name, header, rows in (
        ("movies", ("movieId", "title", "genres"), movies),
        ("ratings", ("userId", "movieId", "rating", "timestamp"), ratings),
    ):
        if edition == "1m":
            text = "".join("::".join(map(str, row)) + "\n" for row in rows)
            write(tmp_path / f"set/{name}.dat", text.encode("latin-1"))
        else:
            write(tmp_path / f"set/{name}.csv", as_csv([header, *rows], lineterminator="\r\n"))
    result = train(
        None, "movielens", f"data.path={tmp_path / 'set'}", "train.epochs=2", f"output={tmp_path / 'run'}"
    )
    assert result["rows_total"] == 1500 and result["auc"] > 0.7  # the true probabilities give 0.78
