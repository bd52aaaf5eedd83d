"""Which files a path means."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from distembed.experiment.data.errors import DataError
from distembed.experiment.data.reading.names import natural_order

_NOT_DATA = re.compile(r"(?i)[._~].*|(readme|licen[cs]e)(\..*)?|.*\.(md|crc|json|ya?ml)")


def find_files(pattern: str | Path) -> list[Path]:
    """One file, the data files in a folder and below it, or the matches of a glob; in natural order."""
    path = Path(pattern).expanduser()
    try:
        if not str(pattern):
            raise DataError("the path of the data is empty")
        if path.is_file():
            return [path]
        if path.is_dir():
            # A dead link stays, so that it is reported.
            below = (file for file in path.rglob("*") if file.is_file() or not file.exists())
            files = [
                file for file in below if not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts))
            ]
            fault = "the folder holds no data files"
        elif path.exists():
            files, fault = [], "not a regular file; save the data to one first"
        else:
            files = [file for file in map(Path, glob.glob(str(path), recursive=True)) if file.is_file()]
            fault = "no file matches" if glob.has_magic(str(path)) else "no such file or folder"
    except OSError as error:
        raise DataError.at(path, f"cannot be read: {error.strerror}") from error
    if not files:
        raise DataError.at(path, fault)
    return sorted(files, key=lambda file: natural_order(str(file)))
