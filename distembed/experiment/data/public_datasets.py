"""The file layouts of Criteo, MovieLens and MovieTweetings, which `data.format` selects."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.config.schema import RANKING_TASKS, DataConfig
from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.parsing import as_ids
from distembed.experiment.data.reading.columns import WantedColumns
from distembed.experiment.data.reading.files import FoundFile, find_files, read_file
from distembed.experiment.errors import DataError, Report
from distembed.experiment.locations import located
from distembed.files import Location, PathOrUrl, exists

MOVIE_COLUMN: dict[str | None, str] = {"movielens": "movieId", "movietweetings": "movie"}
JOINED = ("year", "genres")

_MOVIE_LISTS = ("movies.csv", "movies.dat", "u.item")
# u.item has a column of 0 or 1 for each.
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary"),
    *("Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
)


def _rating_defaults(user: str, movie: str, positive_from: float) -> dict[str, Any]:
    """Returns the default `data` keys for a file of movie ratings with these user and movie columns."""
    columns = [user, movie, "rating", "timestamp"]
    return {
        "columns": columns,
        "sparse": [user, movie, *JOINED],
        "user": user,
        "item": movie,
        "label": "rating",
        "positive_from": positive_from,
    }


_COUNTS, _CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
_DEFAULTS: dict[str | None, dict[str, Any]] = {
    "criteo": {
        "columns": ["label", *_COUNTS, *_CATEGORIES],
        "sparse": _CATEGORIES,
        "dense": _COUNTS,
        "label": "label",
    },
    "movielens": _rating_defaults("userId", MOVIE_COLUMN["movielens"], 4),
    "movietweetings": _rating_defaults("user", MOVIE_COLUMN["movietweetings"], 8),
}
_RATING_FILES = ("ratings.csv", "ratings.dat", "u.data")


def with_defaults(config: DataConfig, kind: str = "binary") -> DataConfig:
    """Returns `config` with the unset keys filled in that `data.format` implies for the task `kind`."""
    if config.format not in _DEFAULTS or config.path is None:
        return config
    unset = {key: value for key, value in _DEFAULTS[config.format].items() if getattr(config, key) is None}
    if config.labels not in ([], ["rating"]) or kind != "binary":
        unset.pop("positive_from", None)
    if kind not in RANKING_TASKS:
        unset = {key: value for key, value in unset.items() if key not in ("user", "item")}
    elif config.positive_from is None:
        unset.pop("label", None)
    sparse = [*(config.sparse or ()), *config.dynamic]
    if "sparse" in unset:
        unset["sparse"] = [name for name in unset["sparse"] if name not in (config.dense or ())]
        if kind == "next_item":  # it knows a user by their items
            unset["sparse"] = [name for name in unset["sparse"] if name != unset.get("user", config.user)]
    if "dense" in unset:
        unset["dense"] = [name for name in unset["dense"] if name not in sparse]
    config = replace(config, **unset)
    if config.format in MOVIE_COLUMN:
        if "genres" in (*(config.sparse or ()), *config.dynamic):
            config.multi_hot = {"genres": "|", **config.multi_hot}
        if config.split == "time" or kind == "next_item":
            config.time = config.time or "timestamp"
    return config


def data_files(pattern: PathOrUrl, config: DataConfig) -> list[FoundFile]:
    """Like `find_files`, but in a public dataset's folder it lists only the files of labelled rows."""
    files, folder = find_files(pattern), located(pattern)
    if config.format is None or not folder.is_dir():
        return files
    if config.format == "criteo":
        return [file for file in files if file.path.name.startswith(("train.", "day_"))] or files
    ratings = [file for file in files if file.path.name.lower().removesuffix(".gz") in _RATING_FILES]
    ratings = [file for file in ratings if file.path.parent == folder] or ratings
    if len(ratings) != 1:
        raise DataError.at(folder, f"expected one of {', '.join(_RATING_FILES)} here, found {len(ratings)}")
    return ratings


def find_movies(ratings: Location, config: DataConfig) -> Location | None:
    """Returns the path of the movies file beside `ratings`, or None if year and genres are unused.

    Raises `DataError` if the file is needed and missing.
    """
    used = {*(config.sparse or ()), *(config.dense or ()), *config.multi_hot, *config.dynamic}
    if config.format not in MOVIE_COLUMN or used.isdisjoint(JOINED):
        return None
    names = sorted(_MOVIE_LISTS, key=lambda name: Path(name).suffix not in ratings.suffixes)
    for name in (name + ending for name in names for ending in ("", ".gz")):
        if exists(ratings.parent / name):
            return ratings.parent / name
    advice = "add one, or leave year and genres out of data.sparse"
    raise DataError.at(ratings, f"found none of {', '.join(_MOVIE_LISTS)} beside it; {advice}")


def read_movies(path: Location, config: DataConfig, report: Report) -> pa.Table:
    """Reads a list of movies as a table of text with the columns movie, year and genres."""
    key, flagged = MOVIE_COLUMN[config.format], path.name.startswith("u.item")
    genres = _GENRES if flagged else ("genres",)
    reading = DataConfig(columns=[key, "title", *genres], encoding=config.encoding)
    if flagged:
        columns = [key, "title", "released", "on video", "url", *genres]
        reading = replace(reading, columns=columns, separator="|", quoting=False)
    movies = []
    for block in read_file(FoundFile(path), WantedColumns([key, "title", *genres]), reading, report):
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


def join_movies(
    block: CellBlock, key: str, names: list[str], movies: pa.Table
) -> tuple[CellBlock, np.ndarray]:
    """Joins the columns `names` of `movies` onto a block, by the movie id in its column `key`.

    Returns (the new block, the indices of the rows whose movie is not in `movies`).
    """
    cells = block.columns[key]
    if cells.lengths is not None:
        raise block.error(0, key, "found a list, expected one movie")
    positions = pc.index_in(as_ids(cells.values, ".")[0], value_set=movies["movie"].combine_chunks())
    columns = dict(block.columns)
    for name in names:
        per_movie = Cells.of(movies[name].combine_chunks().take(positions))
        columns[name] = Cells(per_movie.values, per_movie.codes[cells.codes])
    unlisted = positions.is_null().to_numpy(zero_copy_only=False)[cells.codes]
    return replace(block, columns=columns), np.flatnonzero(unlisted)
