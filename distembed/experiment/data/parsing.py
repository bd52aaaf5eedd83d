"""Parses a column's distinct texts as numbers, ids or labels. A `decimal_mark` is ".", "," or UNKNOWN."""

from __future__ import annotations

import re
import unicodedata
from decimal import Context

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.data.hashing import text_bytes
from distembed.experiment.errors import quoted_value

UNKNOWN = ""
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-")

_MISSING_ARRAY = pa.array(MISSING, pa.string())
_TRUTH = {"true": "1", "false": "0"}
_ANSWERS = {**_TRUTH, "yes": "1", "no": "0", "y": "1", "n": "0", "t": "1", "f": "0"}
_AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_CANONICAL = r"^(?:0|-?[1-9][0-9]*|)$"
_EXACT = Context(prec=400)


class BadValue(Exception):
    """The value at `index` among those being parsed is wrong, for the reason `cause`.

    `CellBlock.convert` turns it into a `DataError` with its line.
    """

    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


class AmbiguousNumber(BadValue):
    """A number such as 1,250, in a column whose decimal mark is not known."""


def _number_pattern(decimal_mark: str, grouping: str) -> str:
    """Returns a regular expression for a number with this decimal mark and thousands separator."""
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '][0-9]{{3}})+"
    return (
        rf"^[+-]?(?:(?:{whole})(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,3}})?$"
    )


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def matches(values: pa.StringArray, pattern: str) -> np.ndarray:
    """Returns a mask of the values in which the regular expression `pattern` is found."""
    return pc.match_substring_regex(values, pattern).to_numpy(zero_copy_only=False)


def is_empty(values: pa.StringArray) -> np.ndarray:
    return pc.binary_length(values).to_numpy() == 0


def is_missing(values: pa.StringArray) -> np.ndarray:
    """Returns a mask of the values that are empty or a word such as NA."""
    missing = is_empty(values)
    short = np.flatnonzero(pc.binary_length(values).to_numpy() <= max(map(len, MISSING)))
    words = pc.ascii_lower(values.take(short))
    missing[short] = pc.is_in(words, _MISSING_ARRAY).to_numpy(zero_copy_only=False)
    return missing


def detect_decimal_mark(values: pa.StringArray) -> str | None:
    """Returns the decimal mark under which more values are numbers.

    If neither wins, it returns UNKNOWN where values hold commas, and otherwise None.
    """
    data = text_bytes(values)[0]
    if b"." not in data and b"," not in data:
        return None
    point, comma = (matches(values, _NUMBER[mark]) for mark in ".,")
    if point.sum() == comma.sum() or (point | comma | is_missing(values)).mean() <= 0.5:
        return UNKNOWN if b"," in data else None
    return "." if point.sum() > comma.sum() else ","


def plain_number(text: str, decimal_mark: str) -> str | None:
    """Rewrites a number in Python's syntax, such as "1234.5" for "1.234,5". Returns None for other text."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    return (
        text.translate(_PLAIN[decimal_mark or "."]) if re.match(_NUMBER[decimal_mark or "."], text) else None
    )


def parse_numbers(values: pa.StringArray, decimal_mark: str, required: bool = False) -> np.ndarray:
    """Parses values as float64, with NaN for missing ones. Raises `BadValue` for any other text.

    `required` only changes the advice in errors.
    """
    if not pa.types.is_string(values.type):  # see `Cells.without_dedup`
        return _check_finite(
            values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), values, required
        )
    data = text_bytes(values)[0]
    if (
        decimal_mark == UNKNOWN
        and (b"." in data or b"," in data)
        and (unsure := matches(values, _AMBIGUOUS)).any()
    ):
        text = values[i := int(unsure.argmax())].as_py()
        cause = f"{quoted_value(text)} may be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}"
        raise AmbiguousNumber(
            i, f"{cause}; name the decimal mark with data.decimal=. or 'data.decimal=\",\"'"
        )
    parsed = None
    if decimal_mark != "," or b"." not in data:  # else points group thousands, which pyarrow would misread
        pointed = pc.replace_substring(values, ",", ".") if decimal_mark == "," else values
        parsed = _try_cast(pointed, is_empty(values))
        if parsed is None:
            parsed = _try_cast(pointed, is_missing(values))
    if parsed is None:
        parsed = _parse_formatted_numbers(values, decimal_mark)
    return _check_finite(parsed, values, required)


def _check_finite(parsed: np.ndarray, values: pa.Array, required: bool) -> np.ndarray:
    """Returns `parsed`, or raises `BadValue` if a number is infinite or too large for float32."""
    if (huge := np.abs(parsed) > np.finfo(np.float32).max).any():
        i = int(huge.argmax())
        advice = "fix it or remove the row" if required else "leave the cell empty if it is unknown"
        cause = f"{quoted_value(str(values[i].as_py()))} is infinite or too large"
        raise BadValue(i, f"{cause}; {advice}")
    return parsed


def try_plain_numbers(values: pa.StringArray) -> np.ndarray | None:
    """A fast `parse_numbers` for plainly written values such as "1.5". Returns None if any is not."""
    parsed = _try_cast(values, is_empty(values))
    return None if parsed is None or (np.abs(parsed) > np.finfo(np.float32).max).any() else parsed


def _try_cast(values: pa.StringArray, missing: np.ndarray) -> np.ndarray | None:
    """Casts text to float64, with NaN where `missing`. Returns None if pyarrow cannot parse a value."""
    parsed = np.full(len(values), np.nan)
    try:
        parsed[~missing] = values.filter(~missing).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return parsed


def _parse_formatted_numbers(values: pa.StringArray, decimal_mark: str) -> np.ndarray:
    """Parses to float64 what pyarrow cannot: thousands separators, Unicode digits, and yes or no."""
    parsed, present, answers = np.full(len(values), np.nan), ~is_missing(values), []
    for i, text in zip(np.flatnonzero(present).tolist(), values.filter(present).to_pylist(), strict=True):
        if (plain := _ANSWERS.get(text.lower())) is not None:
            answers.append(i)
        elif (plain := plain_number(text, decimal_mark)) is None:
            other = plain_number(text, "." if decimal_mark == "," else ",")
            hint = (
                f" with {decimal_mark or '.'!r} as the decimal mark, which other cells use" if other else ""
            )
            raise BadValue(i, f"{quoted_value(text)} is not a number{hint}")
        parsed[i] = float(plain)
    if answers and (present & (parsed != 0) & (parsed != 1)).sum() > len(answers):
        raise BadValue(answers[0], f"{quoted_value(values[answers[0]].as_py())} is not a number")
    return parsed


def as_ids(values: pa.StringArray, decimal_mark: str) -> tuple[pa.StringArray, np.ndarray]:
    """Returns (canonical text of each value, mask of the values that are numbers or missing).

    A number takes its shortest exact form (7 for 07.0), a missing value becomes "", and other text stays.
    """
    numeric = matches(values, _CANONICAL)
    if numeric.all():
        return values, numeric
    values = pc.replace_substring_regex(values, rf"^0*([0-9]+)(?:[{decimal_mark or '.'}]0*)?$", r"\1")
    numeric = matches(values, _CANONICAL)
    others = ~numeric
    texts = values.filter(others).to_pylist()
    spellings = [_as_id(text, decimal_mark) for text in texts]
    numeric[others] = [spelling is not None for spelling in spellings]
    rewritten = [
        text if spelling is None else spelling for text, spelling in zip(texts, spellings, strict=True)
    ]
    return pc.replace_with_mask(values, others, pa.array(rewritten, pa.string())), numeric


def _as_id(text: str, decimal_mark: str) -> str | None:
    """Returns a number's shortest exact text, "" for a missing value, or None if `text` is not a number."""
    word = text.lower()
    if word in MISSING:
        return ""
    # Programs write an exponent with a sign or a point: 12345e10 is hexadecimal.
    if len(text) > _EXACT.prec or re.fullmatch("[0-9]+e[0-9]+", word):
        return None
    plain = _TRUTH.get(word) or plain_number(text, decimal_mark)
    return plain and format(_EXACT.normalize(_EXACT.plus(_EXACT.create_decimal(plain))), "f")


def parse_required_numbers(values: pa.StringArray, decimal_mark: str, noun: str = "label") -> np.ndarray:
    """Like `parse_numbers`, but raises `BadValue`, "the <noun> is missing", for a missing value."""
    parsed = parse_numbers(values, decimal_mark, required=True)
    if (missing := np.isnan(parsed)).any():
        raise BadValue(int(missing.argmax()), f"the {noun} is missing; fill it in or remove the row")
    return parsed


def parse_weights(values: pa.StringArray, decimal_mark: str) -> np.ndarray:
    """Parses row weights to float32. Raises `BadValue` for a missing or negative one."""
    parsed = parse_required_numbers(values, decimal_mark, "weight").astype(np.float32)
    if (negative := parsed < 0).any():
        i = int(negative.argmax())
        raise BadValue(i, f"the weight is {quoted_value(values[i].as_py())}, expected 0 or more")
    return parsed


def parse_labels(values: pa.StringArray, decimal_mark: str, positive_from: float | None) -> np.ndarray:
    """Parses binary labels to float32, or raises `BadValue`. With `positive_from`, that or more is 1."""
    try:
        parsed = parse_numbers(values, decimal_mark, required=True)
    except BadValue as error:
        raise BadValue(error.index, f"{error.cause}; a label is 0 or 1, yes or no, or a rating") from None
    if np.isnan(parsed).any():
        raise BadValue(int(np.isnan(parsed).argmax()), "the label is missing; fill it in or remove the row")
    if positive_from is not None:
        return (parsed >= positive_from).astype(np.float32)
    if (other := (parsed != 0) & (parsed != 1)).any():
        i = int(other.argmax())
        cause = f"the label is {quoted_value(values[i].as_py())}, expected 0 or 1"
        raise BadValue(i, f"{cause}; set data.positive_from to the least value that counts as 1")
    return parsed.astype(np.float32)
