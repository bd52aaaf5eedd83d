"""The `data.*` section of a config."""

import codecs
import math
from dataclasses import dataclass, field

from distembed.experiment.data.errors import DataError

MAX_TABLE_ROWS = 2**31 - 1  # ids are stored as int32
MAX_LIST_IDS = 2**16 - 1  # and list lengths as uint16
SPLITS = ("train", "validation", "test")

_CHOICES = {
    "format": (None, "criteo", "movielens", "movietweetings"),
    "split": ("random", "time"),
    "scaling": ("auto", "standard", "log"),
    "decimal": (None, ".", ","),
}


@dataclass
class GeneratedConfig:
    """The click log that is generated when there is no `data.path`."""

    samples: int = 200_000
    dense: int = 4
    rows: list[int] = field(default_factory=lambda: [20_000, 5_000, 200, 24, 5_000, 500])
    ids_per_sample: list[int] = field(default_factory=lambda: [1, 1, 1, 1, 8, 3])
    ragged: bool = True  # bags of several ids vary in length around `ids_per_sample`
    max_rows: int | None = None


@dataclass
class DataConfig:
    path: str | None = None  # a file, a folder or a glob
    eval_path: str | None = None
    format: str | None = None  # a publisher's layout, which also fills in the columns left unset

    columns: list[str] | None = None  # names for a file without a header
    label: str | None = None
    positive_from: float | None = None
    sparse: list[str] | None = None  # inferred when unset
    dense: list[str] | None = None  # inferred when `sparse` is unset too
    multi_hot: dict[str, str] = field(default_factory=dict)  # column to separator
    padding: str | None = None  # the value that pads lists

    split: str = "random"
    time: str | None = None  # the column that `split: time` orders by
    test_fraction: float = 0.2
    validation_fraction: float = 0.1  # of the rows that are not test rows

    min_count: int = 2  # rarer values share the row of unseen values, and so train it
    max_vocabulary: int = 250_000  # a column with more distinct values is hashed
    hash_rows: int = 1_000_000
    table_rows: dict[str, int] = field(default_factory=dict)
    scaling: str = "auto"

    # Found from each file unless set.
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    quoting: bool = True

    cache_dir: str | None = None  # keeps the encoded rows for later runs
    generated: GeneratedConfig = field(default_factory=GeneratedConfig)


def check(config: DataConfig) -> None:
    """Refuses settings that are wrong whatever the files hold."""
    for key, choices in _CHOICES.items():
        expected = "one of " + ", ".join(repr(choice) for choice in choices if choice)
        _expect(getattr(config, key) in choices, key, getattr(config, key), expected)
    _expect(0 < config.test_fraction < 1, "test_fraction", config.test_fraction, "above 0 and below 1")
    fraction = config.validation_fraction
    _expect(0 <= fraction < 1, "validation_fraction", fraction, "0 or more and below 1")
    if config.path is None:
        _check_generated(config)
    else:
        _check_files(config)


def _check_generated(config: DataConfig) -> None:
    for key, default in vars(DataConfig()).items():
        if key not in ("generated", "test_fraction", "validation_fraction") and vars(config)[key] != default:
            raise DataError(f"data.{key} is set but data.path is not: add data.path=FILE_OR_FOLDER")
    log = config.generated
    _within("generated.samples", log.samples, 3, 2**40)
    _within("generated.dense", log.dense, 0, 10_000)
    _expect(len(log.rows) > 0, "generated.rows", log.rows, "at least one table")
    expected = f"{len(log.rows)} numbers, as in data.generated.rows"
    _expect(
        len(log.ids_per_sample) == len(log.rows), "generated.ids_per_sample", log.ids_per_sample, expected
    )
    for rows in log.rows:
        _within("generated.rows", rows, 1, MAX_TABLE_ROWS)
    for ids in log.ids_per_sample:
        _within("generated.ids_per_sample", ids, 1, MAX_LIST_IDS // 2)
    if log.max_rows is not None:
        _within("generated.max_rows", log.max_rows, 1, MAX_TABLE_ROWS)


def _check_files(config: DataConfig) -> None:
    if config.generated != GeneratedConfig():
        raise DataError("data.generated is set, but the rows come from data.path: remove one of them")
    if config.label is None:
        raise DataError("data.label is not set: name the column to predict, as in data.label=click")
    if (config.split == "time") != (config.time is not None):
        raise DataError("data.split=time and data.time=COLUMN go together: set both or neither")
    if config.positive_from is not None:
        _expect(math.isfinite(config.positive_from), "positive_from", config.positive_from, "a finite number")
    for key, least in (("min_count", 1), ("max_vocabulary", 0), ("hash_rows", 3)):
        _within(key, getattr(config, key), least, MAX_TABLE_ROWS)
    for column, rows in config.table_rows.items():
        _within(f"table_rows.{column}", rows, 3, MAX_TABLE_ROWS)
    for column, joiner in config.multi_hot.items():
        _expect(bool(joiner), f"multi_hot.{column}", joiner, "a separator, such as '|'")
    if (separator := config.separator) is not None:
        usable = separator != "" and not set(separator) & set('"\r\n')
        _expect(usable, "separator", separator, "text without quotes or line ends")
    if config.encoding is not None:
        try:
            "".encode(codecs.lookup(config.encoding).name)
        except (LookupError, UnicodeError):
            _expect(False, "encoding", config.encoding, "a text encoding, such as utf-8 or cp1250")


def _within(key: str, value: int, least: int, most: int) -> None:
    _expect(least <= value <= most, key, value, f"{least} to {most:,}")


def _expect(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise DataError(f"data.{key} is {value!r}, expected {expected}")
