"""Gives each rating of MovieLens or MovieTweetings its movie's year and genres."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.data.cells import Block, Cells
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError, Report
from distembed.experiment.data.reading import Wanted, read_file
from distembed.experiment.data.values import as_ids

MOVIE_COLUMN: dict[str | None, str] = {"movielens": "movieId", "movietweetings": "movie"}
JOINED = ("year", "genres")

_NAMES = ("movies.csv", "movies.dat", "u.item")
# u.item has a column of 0 or 1 for each.
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary"),
    *("Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
)


def find_movies(ratings: Path, config: DataConfig) -> Path | None:
    """The publisher's list of movies beside `ratings`, if the config uses it."""
    used = {*(config.sparse or ()), *(config.dense or ()), *config.multi_hot}
    if config.format not in MOVIE_COLUMN or used.isdisjoint(JOINED):
        return None
    names = sorted(_NAMES, key=lambda name: Path(name).suffix not in ratings.suffixes)
    for name in (name + ending for name in names for ending in ("", ".gz")):
        if (ratings.parent / name).is_file():
            return ratings.parent / name
    cause = (
        f"found none of {', '.join(_NAMES)} beside it; add one, or leave year and genres out of data.sparse"
    )
    raise DataError.at(ratings, cause)


def read_movies(path: Path, config: DataConfig, report: Report) -> pa.Table:
    """A table of text: movie, year, genres."""
    key, flagged = MOVIE_COLUMN[config.format], path.name.startswith("u.item")
    genres = _GENRES if flagged else ("genres",)
    reading = DataConfig(columns=[key, "title", *genres], encoding=config.encoding)
    if flagged:
        columns = [key, "title", "released", "on video", "url", *genres]
        reading = replace(reading, columns=columns, separator="|", quoting=False)
    movies = []
    for block in read_file(path, Wanted([key, "title", *genres]), reading, report):
        ids = as_ids(block.columns[key].values, ".")[0].take(block.columns[key].codes).to_pylist()
        texts = (block.columns[name] for name in ("title", *genres))
        for movie, title, *marks in zip(
            ids, *(c.values.take(c.codes).to_pylist() for c in texts), strict=True
        ):
            years = re.findall(r"\(([0-9]{4})[-–0-9 ]*\)", title)
            if flagged:
                marks = [genre for genre, mark in zip(genres, marks, strict=True) if mark == "1"]
            movies.append({"movie": movie, "year": years[-1] if years else "", "genres": "|".join(marks)})
    if not movies:
        raise DataError.at(path, "the file has no rows")
    return pa.Table.from_pylist(movies)


def join_movies(block: Block, key: str, names: list[str], movies: pa.Table) -> tuple[Block, np.ndarray]:
    """Adds the columns `names`, and says which rows' movies are not listed: their new cells are empty."""
    cells = block.columns[key]
    if cells.lengths is not None:
        raise block.error(0, key, "found a list, expected one movie")
    places = pc.index_in(as_ids(cells.values, ".")[0], value_set=movies["movie"].combine_chunks())
    columns = dict(block.columns)
    for name in names:
        per_movie = Cells.of(movies[name].combine_chunks().take(places))
        columns[name] = Cells(per_movie.values, per_movie.codes[cells.codes])
    unlisted = places.is_null().to_numpy(zero_copy_only=False)[cells.codes]
    return replace(block, columns=columns), np.flatnonzero(unlisted)
