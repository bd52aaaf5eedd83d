"""Writes small data files, and reads a dataset back as plain Python values."""

import csv
import io

from distembed.experiment.data import DataConfig, open_data


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def write(path, content):
    if isinstance(content, list):
        content = as_csv(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def opened(path, seed=0, encoder=None, **settings):
    return open_data(DataConfig(path=str(path), **settings), seed, encoder)


def samples(batches):
    """Per row: (dense values, one tuple of ids per feature, label)."""
    rows = []
    for batch in batches:
        count, ids = len(batch.labels), iter(batch.sparse.values().tolist())
        bags = [tuple(next(ids) for _ in range(length)) for length in batch.sparse.lengths().tolist()]
        for row, (dense, label) in enumerate(zip(batch.dense.tolist(), batch.labels.tolist(), strict=True)):
            rows.append((tuple(dense), tuple(bags[row::count]), label))
    return rows


def everything(data):
    tables = [(feature.name, feature.rows) for feature in data.encoder.features]
    return tables, {split: samples(data.batches(split, 4096)) for split in data.rows}


def decoded(encoder, batches):
    """Per row, each feature's values: "" for the empty row and None for the unseen one."""
    words = [["", None, *feature.vocabulary.to_pylist()] for feature in encoder.features]
    return [
        [[known[at] for at in bag] for known, bag in zip(words, bags, strict=True)]
        for _, bags, _ in samples(batches)
    ]
