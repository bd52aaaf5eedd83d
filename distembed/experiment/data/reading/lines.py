"""Reads a text file as blocks of whole lines, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa

from distembed.experiment.errors import DataError, Report
from distembed.experiment.locations import open_binary
from distembed.files import Location, detect_encoding

BLOCK_BYTES = 8 << 20
SAMPLE_BYTES = 8 << 20  # the encoding is detected in this much of the file's start
MAX_LINE = 8 << 20  # characters

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]1AY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    rb"\xfd7zXZ": "compressed with xz; unpack it, or use gzip, bzip2 or zstd",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive; unpack it",
    rb"PAR1\x15": "Parquet that was compressed again; unpack it",
    rb"ARROW1\x00\x00|\xff{4}.{1,3}\x00": "an Arrow or Feather file; save the table as Parquet",
    rb"(?s)ORC[\x00-\x1f].{0,64}\x00": "an ORC file; save the table as Parquet",
    rb"Obj\x01": "an Avro file; save the table as Parquet",
    rb"\x93NUMPY|\x89HDF": "a NumPy or HDF5 file; save the table as Parquet or CSV",
    rb"\x80[\x02-\x05]": "a pickle; save the table as Parquet or CSV",
    rb"SQLite format 3\x00": "an SQLite database; save the table as CSV",
}


def line_blocks(path: Location, encoding: str | None, report: Report) -> Iterator[tuple[int, str]]:
    """Yields (first line's number, text) for each block of whole lines. Every line ends with `\\n`."""
    blocks = _byte_blocks(path)
    head = list(islice(blocks, SAMPLE_BYTES // BLOCK_BYTES))
    sample = b"".join(head)
    if kind := _first_match(_UNREADABLE, sample):
        raise DataError.at(path, f"this is {kind}")
    if encoding is None:
        if len(sample) == SAMPLE_BYTES:  # it may end inside a character
            sample = sample.rpartition(b"\n")[0]
        encoding = detect_encoding(sample)
        if encoding == "cp1252" and _is_mostly_utf8(sample):
            encoding = "utf-8"
        elif encoding == "cp1252":
            report(f"{path}: not UTF-8, so read as Latin-1; set data.encoding if it is something else")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, rest = 1, ""
    for data in chain(head, blocks, [b""]):
        try:
            text = rest + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            cause = (
                f"byte {error.object[error.start]:#04x} is not valid {encoding}; save the file in one "
                "encoding, or set data.encoding, such as to cp1252"
            )
            raise DataError.at(path, cause, line + len(re.findall(r"\r\n?|\n", before))) from None
        if line == 1:
            text = text.removeprefix("\ufeff")
        if text and not data and not text.endswith("\n"):
            text += "\n"
        end = text.rfind("\n") + 1
        if (text.find("\n") if end else len(text)) > MAX_LINE:  # later lines are shorter than a block
            raise DataError.at(path, f"the line is over the limit of {MAX_LINE:,} characters", line)
        text, rest = text[:end], text[end:]
        if text:
            yield line, text
            line += text.count("\n")


def _is_mostly_utf8(data: bytes) -> bool:
    """Returns whether `data` is UTF-8 apart from stray bytes, so that Latin-1 would garble it."""
    text = data.decode("utf-8", "replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")


def _byte_blocks(path: Location) -> Iterator[bytes]:
    """Yields the file's bytes, decompressed if it starts like a compressed file."""
    with open_binary(path) as file:
        compression = _first_match(_COMPRESSIONS, file.read(8))
        file.seek(0)
        stream = pa.CompressedInputStream(file, compression) if compression else file
        while data := stream.read(BLOCK_BYTES):
            yield data


def _first_match(kinds: dict[bytes, str], data: bytes) -> str | None:
    """Returns the value in `kinds` of the first key, a regex, that matches the start of `data`; or None."""
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, data)), None)
