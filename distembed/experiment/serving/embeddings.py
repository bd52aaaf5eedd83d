"""`distembed embeddings`: writes a run's vectors as Parquet. Each is beside its *value*: the text in the
data, such as a user's name, that the encoder maps to the row's id.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, starmap

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import distembed as de
from distembed.experiment.config import Config, load_config
from distembed.experiment.data import DataError, Encoder
from distembed.experiment.data.encoded_rows import concatenated_ranges
from distembed.experiment.data.features import RESERVED, SparseFeature
from distembed.experiment.data.interactions import AFTER_ALL_ROWS
from distembed.experiment.data.preparation import distinct_values
from distembed.experiment.errors import ConfigError, Report, suggestion
from distembed.experiment.models import tables_of
from distembed.experiment.serving.recommending import Ranker
from distembed.experiment.serving.table_output import write_tables
from distembed.experiment.training.init_from import run_interactions
from distembed.experiment.training.model_setup import model_for
from distembed.experiment.training.resuming import with_data_at
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import Location, PathOrUrl, exists
from distembed.job import one_line

Chunk = tuple[pa.StringArray, Tensor]  # values, and their vectors


def write_vectors(chunks: Iterator[Chunk], path: Location) -> int:
    """Writes chunks of `(values, vectors)` as Parquet. Returns their count, or raises `ConfigError` if 0."""
    if (first := next(chunks, None)) is None:
        raise ConfigError("the table holds no row, so there is nothing to write")
    dim = first[1].shape[1]
    schema = pa.schema({"value": pa.string(), "embedding": pa.list_(pa.float32(), dim)})

    def as_table(values: pa.StringArray, vectors: Tensor) -> pa.Table:
        lists = pa.FixedSizeListArray.from_arrays(vectors.float().cpu().numpy().ravel(), dim)
        return pa.table([values, lists], schema=schema)

    return write_tables(schema, starmap(as_table, chain([first], chunks)), path)


def table_rows(
    path: PathOrUrl, table_name: str, overrides: Sequence[str], report: Report, trust_code: bool
) -> Iterator[Chunk]:
    """Yields chunks of `(values, rows)` of one table in the best checkpoint of the run at `path`.

    Rows with no known value are left out. `overrides` say where the run's data is, if it has moved.
    """
    folder = RunFolder.at(path)
    checkpoint = folder.best_checkpoint()
    config, encoder = load_config(folder.config, trust_code=trust_code), Encoder.load(folder.encoder)
    features = {feature.name: feature for feature in encoder.features}
    tables = {
        table.name: features[table.feature_names[0]]
        for table in tables_of(model_for(config, encoder))
        if table.feature_names[0] in features
    }
    if table_name not in tables:
        raise ConfigError(f"{path} has no table {table_name!r}; {suggestion(table_name, tables)}")
    if config.data.path is None and not overrides:  # a generated log's values are its ids
        for ids, rows in de.iter_rows(checkpoint, table_name):
            yield pa.array(ids.numpy()).cast(pa.string()), rows
        return
    known, values = _ids_and_values(tables[table_name], folder, config, encoder, overrides, report)
    order = known.argsort(kind="stable")
    known, num_without_value = known[order], 0
    for ids, rows in de.iter_rows(checkpoint, table_name):
        firsts, stops = (known.searchsorted(ids.numpy(), side) for side in ("left", "right"))
        counts = stops - firsts  # several values may share a hashed row
        num_without_value += int((counts == 0).sum())
        yield (
            values.take(order[concatenated_ranges(firsts, counts)]),
            rows.repeat_interleave(torch.from_numpy(counts), 0),
        )
    if num_without_value and tables[table_name].mapping == "dynamic":
        report(f"left out {num_without_value:,} rows whose values are not in {config.data.path}")


def _ids_and_values(
    feature: SparseFeature,
    folder: RunFolder,
    config: Config,
    encoder: Encoder,
    overrides: Sequence[str],
    report: Report,
) -> tuple[np.ndarray, pa.StringArray]:
    """Returns a feature's table ids and their values, from its vocabulary or else from the run's data."""
    kept = feature.spellings if feature.numeric else feature.vocabulary
    if kept is not None:
        if overrides:
            raise ConfigError(
                f"{overrides[0]} would be ignored, since the run keeps this table's values; drop it"
            )
        return RESERVED + np.arange(len(kept)), kept
    is_ranked = feature.column in (encoder.config.user, encoder.config.item) and exists(folder.interactions)
    try:
        if is_ranked and not overrides:
            interactions = run_interactions(folder, report)
            values = (
                interactions.users if feature.column == encoder.config.user else interactions.items
            ).values
            ids = feature.ids(values, ".")
        else:
            with with_data_at(config, overrides):
                ids, values = distinct_values(config.data, encoder, feature)
    except DataError as error:
        if feature.vocabulary is None:
            raise
        report(f"numbers are written in their shortest form, 7 for 007: {one_line(error)}")
        return RESERVED + np.arange(len(feature.vocabulary)), feature.vocabulary
    own_row = np.ones(len(ids), bool) if feature.mapping == "dynamic" else ids >= RESERVED
    ids, values = ids[own_row], values.filter(own_row)
    if feature.vocabulary is None:
        return ids, values
    earlier = np.setdiff1d(np.arange(len(feature.vocabulary)), ids - RESERVED)  # from the run of `init_from`
    return np.append(ids, RESERVED + earlier), pa.concat_arrays([values, feature.vocabulary.take(earlier)])


@torch.no_grad()
def tower_vectors(ranker: Ranker, column: str) -> Iterator[Chunk]:
    """Yields chunks of `(values, vectors)` for all users or all candidate items, whichever `column` names.

    The vectors are the model's outputs, whose inner products are the scores.
    """
    task, interactions, encoder = ranker.task, ranker.interactions, ranker.task.encoder
    column = encoder.column_named(column)
    if column == encoder.config.item:
        for items, vectors in task.item_vectors(ranker.model, interactions, ranker.job):
            yield interactions.items.values.take(items.cpu().numpy()), vectors
    elif column == encoder.config.user:
        everyone = np.arange(len(interactions.users))
        for users, vectors in task.user_vectors(
            ranker.model, interactions, everyone, AFTER_ALL_ROWS, ranker.job
        ):
            yield interactions.users.values.take(users), vectors
    else:
        raise ConfigError(f"--tower takes {encoder.config.user} or {encoder.config.item}, not {column}")
