"""Public data sets as their publishers lay them out."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.files import find_files
from distembed.experiment.data.movies import JOINED, MOVIE_COLUMN


def _ratings(user: str, movie: str, positive_from: float) -> dict[str, Any]:
    columns = [user, movie, "rating", "timestamp"]
    return {
        "columns": columns,
        "sparse": [user, movie, *JOINED],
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
    "movielens": _ratings("userId", MOVIE_COLUMN["movielens"], 4),
    "movietweetings": _ratings("user", MOVIE_COLUMN["movietweetings"], 8),
}
_RATINGS = ("ratings.csv", "ratings.dat", "u.data")


def with_defaults(config: DataConfig) -> DataConfig:
    """Fills in what `data.format` knows and the user left unset."""
    if config.format not in _DEFAULTS or config.path is None:
        return config
    unset = {key: value for key, value in _DEFAULTS[config.format].items() if getattr(config, key) is None}
    if config.label not in (None, "rating"):
        unset.pop("positive_from", None)
    if "sparse" in unset:
        unset["sparse"] = [name for name in unset["sparse"] if name not in (config.dense or ())]
    if "dense" in unset:
        unset["dense"] = [name for name in unset["dense"] if name not in (config.sparse or ())]
    config = replace(config, **unset)
    if config.format in MOVIE_COLUMN:
        if "genres" in (config.sparse or ()):
            config.multi_hot = {"genres": "|", **config.multi_hot}
        if config.split == "time":
            config.time = config.time or "timestamp"
    return config


def data_files(pattern: str | Path, config: DataConfig) -> list[Path]:
    """In a publisher's folder, only the files of labelled rows."""
    files, folder = find_files(pattern), Path(pattern).expanduser()
    if config.format is None or not folder.is_dir():
        return files
    if config.format == "criteo":
        return [file for file in files if file.name.startswith(("train.", "day_"))] or files
    ratings = [file for file in files if file.name.lower().removesuffix(".gz") in _RATINGS]
    ratings = [file for file in ratings if file.parent == folder] or ratings
    if len(ratings) != 1:
        raise DataError.at(folder, f"expected one of {', '.join(_RATINGS)} here, found {len(ratings)}")
    return ratings
