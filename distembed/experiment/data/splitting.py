"""Which rows are for training, validation and test."""

from __future__ import annotations

from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError


def split_sizes(config: DataConfig, rows: int) -> tuple[int, int, int]:
    """How many of the `rows` at `data.path` go to each split."""
    test = 0 if config.eval_path else max(1, round(rows * config.test_fraction))
    validation = (
        max(1, round((rows - test) * config.validation_fraction)) if config.validation_fraction else 0
    )
    if rows - validation - test < 1:
        raise DataError(
            f"{config.path or 'data.generated'}: {rows} rows are too few to hold some out and train"
        )
    return rows - validation - test, validation, test
