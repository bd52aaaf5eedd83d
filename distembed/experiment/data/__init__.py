"""Turns files, or a generated click log, into batches of ids.

A row passes through `reading` (bytes to cells), `staging`, `fitting`, `encoder` (cells to numbers),
`store` and `batches`, in that order; `dataset` runs them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError

if TYPE_CHECKING:
    from distembed.experiment.data.batches import Batch
    from distembed.experiment.data.dataset import Dataset, open_data
    from distembed.experiment.data.encoder import Encoder

__all__ = ["Batch", "DataConfig", "DataError", "Dataset", "Encoder", "open_data"]

# Loaded on first use, so that reading a config does not import pyarrow.
_MODULES = {"Batch": "batches", "Dataset": "dataset", "Encoder": "encoder", "open_data": "dataset"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
