"""Bytes to text, for every file that users write: data, configs and the flags file."""

from __future__ import annotations

import codecs
import io
import json
import re

# Windows-1252, which is what "Latin-1" files hold, with Latin-1 itself for the five bytes it leaves out.
_WINDOWS_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_SAMPLE_BYTES = 256
_SAMPLE = re.compile(rb"[\x80-\xff][ -\xff]{0,%d}" % (_SAMPLE_BYTES - 1))  # the first accent, and on


class Decoder:
    """Decodes a file block by block, strictly by default, and ends every line with a newline alone.

    Without an `encoding` the file is UTF-8, UTF-16, UTF-32 or Windows-1252. `json.detect_encoding` tells the
    Unicode forms apart by their first bytes. The other two agree up to the first byte outside ASCII, which
    may come gigabytes later; there chardet chooses between them. It is shown only the text from that byte on:
    given a whole table, it takes a header such as `BMI` for the mark of a binary format, and misses UTF-16.
    """

    def __init__(self, encoding: str | None = None, errors: str = "strict") -> None:
        self.guessed_windows_1252 = False
        self._encoding, self._errors = encoding, errors
        self._codec: codecs.IncrementalDecoder | None = None
        self._undecided = False
        self._held = b""
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)

    def decode(self, data: bytes, final: bool) -> str:
        data, self._held = self._held + data, b""
        if self._codec is None:
            encoding = self._encoding or json.detect_encoding(data)
            self._undecided = self._encoding is None and encoding == "utf-8"
            self._codec = codecs.getincrementaldecoder(encoding)(self._errors)
        if self._undecided and not data.isascii() and (sample := _SAMPLE.search(data)):
            if sample.end() == len(data) and len(sample[0]) < _SAMPLE_BYTES and not final:
                data, self._held = data[: sample.start()], sample[0]  # it may end in half a character
            else:
                self._undecided = False
                self.guessed_windows_1252 = _is_windows_1252(sample[0]) and not _is_mostly_utf8(data)
        if self.guessed_windows_1252:
            text = codecs.charmap_decode(data, "strict", _WINDOWS_1252)[0]
        else:
            text = self._codec.decode(data, final)
        return self._newlines.decode(text, final)


def _is_windows_1252(sample: bytes) -> bool:
    import chardet

    found = chardet.detect(sample, include_encodings=["utf-8", "cp1252"], compat_names=False)
    return found["encoding"] == "cp1252"


def _is_mostly_utf8(data: bytes) -> bool:
    """Such a file is damaged UTF-8. It must be refused at its stray byte: Windows-1252 would garble it."""
    text = data.decode("utf-8", "replace")
    outside_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return outside_ascii >= 2 * text.count("\ufffd")
