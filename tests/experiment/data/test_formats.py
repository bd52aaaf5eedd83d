"""Public data sets, in the forms that their publishers use."""

import csv
import gzip
import random

import pytest

from distembed.experiment.data import DataError, Encoder
from tests.support.datafiles import as_csv, decoded, everything, opened, samples, write

MOVIES = [
    (1, "Misérables, Les (1995)", ["Drama", "Musical"]),
    (2, '"2001" (2001: A Space Odyssey) (1968) ', ["Sci-Fi"]),
    (3, "No year", []),
]
FLAGS = {"Drama": 8, "Musical": 12, "Sci-Fi": 15}
RATINGS = [(i % 7, i % 4 + 1, i % 5 + 1, 10**9 + i) for i in range(60)]  # movie 4 is not listed


def joined(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode("latin-1")


def movielens(folder, form):
    movies = [(movie, title, "|".join(genres)) for movie, title, genres in MOVIES]
    if form == "100k":
        items = [
            (
                movie,
                title,
                "01-Jan-1995",
                "",
                "link",
                *(int(at in map(FLAGS.get, genres)) for at in range(19)),
            )
            for movie, title, genres in MOVIES
        ]
        write(folder / "u.item", joined(items, "|"))
        write(folder / "u1.base", joined(RATINGS[:9], "\t"))
        return write(folder / "u.data", joined(RATINGS, "\t"))
    if form == "1m":
        write(folder / "movies.dat", joined(movies, "::"))
        return write(folder / "ratings.dat", joined(RATINGS, "::"))
    write(folder / "movies.csv", as_csv([("movieId", "title", "genres"), *movies], lineterminator="\r\n"))
    rows = [("userId", "movieId", "rating", "timestamp"), *((u, m, r + 0.5, t) for u, m, r, t in RATINGS)]
    return write(folder / "ratings.csv", as_csv(rows, lineterminator="\r\n"))


@pytest.mark.parametrize("form", ["100k", "1m", "latest"])
def test_movielens(tmp_path, form):
    ratings = movielens(tmp_path, form)
    data = opened(tmp_path, format="movielens", split="time")
    about = {1: [["1995"], ["Drama", "Musical"]], 2: [["1968"], ["Sci-Fi"]], 3: [[""], []], 4: [[""], []]}
    expected = [[[str(user)], [str(movie)], *about[movie]] for user, movie, *_ in RATINGS[48:]]
    assert decoded(data.encoder, data.batches("test", 99)) == expected
    assert next(data.batches("test", 99)).labels.tolist() == [rating >= 4 for *_, rating, _ in RATINGS[48:]]
    assert "no year or genres for 15 rows" in data.notes[-1]
    assert everything(opened(ratings, format="movielens", split="time")) == everything(data)


@pytest.mark.parametrize("content", ["3::0002::5::99\n", "3::2::99\n", "3\t2\n", "movieId,userId\n2,3\n"])
def test_the_encoder_remembers_the_movies(tmp_path, content):
    opened(movielens(tmp_path / "set", "1m"), format="movielens").encoder.save(tmp_path / "encoder")
    encoder = Encoder.load(tmp_path / "encoder")
    assert decoded(encoder, encoder.read(write(tmp_path / "new", content))) == [
        [["3"], ["2"], ["1968"], ["Sci-Fi"]]
    ]


def test_ratings_without_their_movies(tmp_path):
    ratings = write(tmp_path / "ratings.dat", joined(RATINGS, "::"))
    with pytest.raises(DataError, match=r"found none of movies\.csv"):
        opened(ratings, format="movielens")
    assert len(opened(ratings, format="movielens", sparse=["userId", "movieId"]).encoder.features) == 2


def test_criteo(tmp_path):
    pick = random.Random(0)
    rows = [
        [
            i % 2,
            *pick.choices(["", -1, 0, 7, 900], k=13),
            *pick.choices(["", "12345e10", "00000007", "ab12cd34"], k=26),
        ]
        for i in range(100)
    ]
    rows[0][1] = ""  # so that the unlabelled file starts with a tab
    write(tmp_path / "set/train.txt", joined(rows, "\t"))
    unlabelled = write(tmp_path / "set/test.txt", joined([row[1:] for row in rows], "\t"))
    header = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    copy = write(tmp_path / "copy.csv.gz", gzip.compress(joined([header, *rows], ",")))

    data = opened(tmp_path / "set", format="criteo")
    assert data.encoder.dense == header[1:14]
    assert everything(opened(copy, format="criteo")) == everything(data)
    assert decoded(data.encoder, data.encoder.read(unlabelled)) == [
        [[cell] for cell in row[14:]] for row in rows
    ]
    assert [row[:2] for row in samples(data.encoder.read(unlabelled))] == [
        row[:2] for row in samples(data.encoder.read(copy))
    ]
    with pytest.raises(DataError, match="line 1: found 39 fields, expected 40"):
        opened(unlabelled, format="criteo")


def test_avazu_needs_only_its_label(tmp_path):
    rows = [[10**19 + i, i % 2, 14102100 + i % 24, ["1fbe01fe", "85751e10"][i % 2]] for i in range(200)]
    data = opened(write(tmp_path / "train", [["id", "click", "hour", "site_id"], *rows]), label="click")
    assert [(feature.column, feature.rows) for feature in data.encoder.features] == [
        ("hour", 26),
        ("site_id", 4),
    ]
    assert data.encoder.dense == []


def test_movietweetings(data_dir):
    folder = data_dir / "movietweetings-100k"
    ratings, movies = (
        [line.split("::") for line in (folder / name).read_text("utf-8").splitlines()]
        for name in ("ratings.dat", "movies.dat")
    )
    about = {movie: [[title[-5:-1]], genres.split("|") if genres else []] for movie, title, genres in movies}
    data = opened(folder, format="movietweetings", min_count=1)
    assert data.rows == {"train": 72_000, "validation": 8_000, "test": 20_000}
    positives = sum(batch.labels.sum() for split in data.rows for batch in data.batches(split, 10**5))
    assert positives == sum(int(rating) >= 8 for _, _, rating, _ in ratings)
    complete, every_tenth = 0, list(data.encoder.read(folder, 1000))[::10]
    chosen = [rating for at, rating in enumerate(ratings) if at % 10_000 < 1000]
    for found, (user, movie, *_) in zip(decoded(data.encoder, every_tenth), chosen, strict=True):
        if not any(None in values for values in found):
            assert found == [[user], [str(int(movie))], *about[movie]]
            complete += 1
    assert complete > 9000


def test_coupons(data_dir):
    (path,) = (data_dir / "uci-coupon").glob("*.csv")
    encoder = opened(path, label="Y").encoder
    assert len(encoder.features) == 25
    with path.open(newline="") as file:
        expected = [
            [[row[f.column]] for f in encoder.features] for row in csv.DictReader(file, delimiter=";")
        ]
    assert decoded(encoder, list(encoder.read(path, 10_000))[1:]) == expected[10_000:]
