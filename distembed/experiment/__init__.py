"""The command line, and `Predictor`, which serves what it trained.

The public names are `Predictor`, the errors that it raises, and the classes of `distembed.experiment.tasks`.
"""

from typing import TYPE_CHECKING, Any

from distembed.experiment.errors import ConfigError, DataError

if TYPE_CHECKING:
    from distembed.experiment.serving.predictor import Predictor

__all__ = ["ConfigError", "DataError", "Predictor"]


def __getattr__(name: str) -> Any:
    """Imports `Predictor` on first use: it loads pyarrow, which `distembed --help` does not need."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from distembed.experiment.serving.predictor import Predictor

    return Predictor
