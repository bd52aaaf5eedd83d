"""Turns a file's bytes into text, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from distembed.experiment.data.errors import DataError, Report

BLOCK_BYTES = 8 << 20
MAX_LINE = 8 << 20  # characters

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]1AY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    rb"\xfd7zXZ": "compressed with xz; unpack it, or use gzip, bzip2 or zstd",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive; unpack it",
}
_ENCODINGS = {
    rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([^\x00]\x00){2}": "utf-16-le",
    rb"(\x00[^\x00]){2}": "utf-16-be",
}
# Windows-1252, which is what "Latin-1" files hold, with Latin-1 itself for the five bytes it leaves out.
_WESTERN = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


def text_blocks(path: Path, encoding: str | None, report: Report) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each line ended by a newline alone, with the number of the run's first line."""
    line, rest = 1, ""
    decoder = None
    for data in _byte_blocks(path):
        if decoder is None:
            if kind := _first_match(_UNREADABLE, data):
                raise DataError.at(path, f"this is {kind}")
            decoder = _Decoder(encoding or _first_match(_ENCODINGS, data))
        try:
            text = rest + decoder.decode(data)
        except UnicodeDecodeError as error:
            before = _one_line_end(rest + error.object[: error.start].decode(error.encoding, "replace"))
            cause = (
                f"byte {error.object[error.start]:#04x} is not valid {error.encoding}, which the file "
                "otherwise is; save it in one encoding, or set data.encoding"
            )
            raise DataError.at(path, cause, line + before.count("\n")) from None
        if line == 1:
            text = text.removeprefix("\ufeff")
        held = "\r" if data and text.endswith("\r") else ""  # may be the first half of a CRLF
        text = _one_line_end(text.removesuffix(held))
        if text and not data and not text.endswith("\n"):
            text += "\n"
        end = text.rfind("\n") + 1
        if (text.find("\n") if end else len(text)) > MAX_LINE:  # later lines are shorter than a block
            raise DataError.at(path, f"the line is over the limit of {MAX_LINE:,} characters", line)
        text, rest = text[:end], text[end:] + held
        if text:
            yield line, text
            line += text.count("\n")
    if decoder is not None and decoder.western:
        report(f"{path}: not UTF-8, so read as Latin-1; set data.encoding if it is something else")


def _one_line_end(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _byte_blocks(path: Path) -> Iterator[bytes]:
    """The last block is empty."""
    with path.open("rb") as file:
        compression = _first_match(_COMPRESSIONS, file.read(8))
        file.seek(0)
        stream = pa.CompressedInputStream(file, compression) if compression else file
        while data := stream.read(BLOCK_BYTES):
            yield data
    yield b""


def _first_match(kinds: dict[bytes, str], data: bytes) -> str | None:
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, data)), None)


class _Decoder:
    """With no encoding given, the first bytes outside ASCII decide between UTF-8 and Latin-1."""

    def __init__(self, encoding: str | None) -> None:
        self._decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        self._undecided, self.western = encoding is None, False

    def decode(self, data: bytes) -> str:
        if not self.western:
            try:
                text = self._decoder.decode(data, final=not data)
                self._undecided &= text.isascii()
                return text
            except UnicodeDecodeError as error:
                if not self._undecided or not error.object[: error.start].isascii():
                    raise
                # Far more UTF-8 than stray bytes is a damaged file, which Latin-1 would garble.
                mended = error.object.decode("utf-8", "replace")
                stray = mended.count("\ufffd")
                if len(mended) - len(mended.encode("ascii", "ignore")) >= 2 * stray:
                    raise
                self.western, data = True, error.object
        return codecs.charmap_decode(data, "strict", _WESTERN)[0]
