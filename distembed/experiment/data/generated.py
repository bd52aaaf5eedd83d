"""A generated click log: long-tailed ids, multi-hot features, dense features and a planted signal.

A row is a function of the seed and its number, so a rank generates only the rows it trains on.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from distembed.experiment.config.schema import DataConfig, GeneratedConfig
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges, transpose_bags
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.features import DenseFeature, SparseFeature, default_capacity
from distembed.experiment.data.hashing import mix, stream_seed
from distembed.experiment.data.reading.columns import match_column
from distembed.experiment.errors import DataError, quoted_value

_ZIPF = 1.05
_SCATTER = 2_654_435_761  # a prime above every table size, so multiplying by it permutes the rows
_LENGTH, _ID, _EFFECT, _TASTE, _DENSE, _SLOPE, _LABEL = range(7)


def generated_encoder(log: GeneratedConfig) -> Encoder:
    """Returns the encoder of a generated log. Its ids are row indices already, so it has no vocabulary."""
    sparse = [
        SparseFeature(
            name=f"C{number}",
            column=f"C{number}",
            rows=min(rows, log.max_rows or rows),
            ids_per_sample=float(ids),
            mapping="index",
            numeric=True,
            multi_hot=ids > 1,
        )
        for number, (rows, ids) in enumerate(zip(log.rows, log.ids_per_sample, strict=True), 1)
    ]
    dense = [DenseFeature(f"I{number + 1}") for number in range(log.dense)]
    lists = {feature.column: "|" for feature in sparse if feature.multi_hot}
    return Encoder(sparse, dense, DataConfig(label="label", multi_hot=lists))


def with_dynamic_tables(encoder: Encoder, config: DataConfig, training_rows: int) -> Encoder:
    """Returns a generated log's encoder with dynamic tables for the features in `data.dynamic`."""
    features = {feature.column: feature for feature in encoder.features}
    dynamic = [match_column([*features], name) for name in config.dynamic]
    given = {match_column([*features], name): rows for name, rows in config.table_rows.items()}
    for column in given.keys() - set(dynamic):
        raise DataError(
            f"data.table_rows.{column} is not in data.dynamic; data.generated.rows sizes the other tables"
        )
    for column in dynamic:
        if column not in features:
            raise DataError(
                f"data.dynamic holds {quoted_value(column)}, but the generated log's sparse columns are "
                f"C1 to C{len(features)}; for your own data add data.path=FILE_OR_FOLDER"
            )
        if dynamic.count(column) > 1:
            raise DataError(f"data.dynamic holds {column!r} twice")
        feature = features[column]
        most_ids = min(feature.rows, int(training_rows * feature.ids_per_sample))
        rows = given.get(column) or default_capacity(most_ids)
        features[column] = replace(feature, mapping="dynamic", rows=rows)
    return replace(encoder, features=[*features.values()])


class ClickLog:
    """A synthetic click log, of which any row can be computed from its row number alone."""

    def __init__(self, log: GeneratedConfig, seed: int) -> None:
        self.row_bytes = 4 * (1 + log.dense + sum(log.ids_per_sample))
        self._log = log
        self._features = generated_encoder(log).features
        self._streams = {
            key: stream_seed(seed, *key) for key in product(range(len(log.rows)), range(_LABEL + 1))
        }

    def rows(self, numbers: np.ndarray) -> EncodedRows:
        """Generates the rows with these row numbers."""
        count, width = len(numbers), self._log.dense
        dense = self._centred(_DENSE, 0, numbers[:, None] * width + np.arange(width))
        slopes = self._centred(_SLOPE, 0, np.arange(width))
        logits = 0.7 * (dense * slopes).sum(axis=1) / max(width, 1) ** 0.5 - 1.2
        lengths, ids, tastes = [], [], []
        for feature in range(len(self._features)):
            sizes, values = self._bags(feature, numbers)
            owners = np.repeat(np.arange(count), sizes)
            scale = np.maximum(sizes, 1) ** -0.5
            effects = np.bincount(owners, self._centred(_EFFECT, feature, values), count)
            logits += 1.5 * effects * scale / len(self._features) ** 0.5
            if feature < 2:
                tastes.append(np.bincount(owners, self._centred(_TASTE, feature, values), count) * scale)
            lengths.append(sizes)
            ids.append(values)
        logits += 0.8 * np.prod(tastes, axis=0)  # an interaction, which a linear model cannot learn
        labels = self._uniform(_LABEL, 0, numbers) < 1 / (1 + np.exp(-logits))
        bags = np.array(lengths, np.uint16)
        row_major = transpose_bags(bags, np.concatenate(ids).astype(np.int32))
        return EncodedRows(dense.astype(np.float32), labels.astype(np.float32), bags.T, row_major)

    def _bags(self, feature: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns one feature's bag lengths and Zipf-distributed ids for these rows."""
        rows, mean = self._features[feature].rows, self._log.ids_per_sample[feature]
        sizes = np.full(len(numbers), mean)
        if self._log.ragged and mean > 1:
            sizes = (self._uniform(_LENGTH, feature, numbers) * (2 * mean + 1)).astype(np.int64)
        draws = self._uniform(_ID, feature, concatenated_ranges(numbers * 2 * mean, sizes))
        ranks = (1 + draws * ((rows + 1) ** (1 - _ZIPF) - 1)) ** (1 / (1 - _ZIPF))
        return sizes, ranks.astype(np.int64) * _SCATTER % rows

    def _uniform(self, purpose: int, feature: int, counters: np.ndarray) -> np.ndarray:
        """Returns a reproducible draw in [0, 1) for each of `counters`.

        `purpose`, such as `_LABEL`, and the index `feature` select an independent random stream.
        """
        bits = mix(counters.astype(np.uint64) + self._streams[feature, purpose])
        return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53

    def _centred(self, purpose: int, feature: int, counters: np.ndarray) -> np.ndarray:
        """Like `_uniform`, but shifted and scaled to mean 0 and variance 1."""
        return (self._uniform(purpose, feature, counters) - 0.5) * 12**0.5


class GeneratedSplit:
    """A `SplitSource` of `count` rows of the log, from row `first` on."""

    def __init__(self, log: ClickLog, first: int, count: int) -> None:
        self.count, self.row_bytes = count, log.row_bytes
        self._log, self._first = log, first

    def window(self, starts: np.ndarray, sizes: np.ndarray) -> _GeneratedWindow:
        return _GeneratedWindow(self._log, self._first + concatenated_ranges(starts, sizes))


@dataclass(frozen=True)
class _GeneratedWindow:
    """A `Window` of the log's rows with these row `numbers`, which generates them when they are taken."""

    log: ClickLog
    numbers: np.ndarray

    def take(self, rows: np.ndarray) -> EncodedRows:
        return self.log.rows(self.numbers[rows])
