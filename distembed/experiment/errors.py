"""Mistakes that a user can mend, which the command line reports in one line."""

from distembed.errors import CheckpointError, InputError, PlanError
from distembed.experiment.data import DataError


class ConfigError(ValueError):
    """A config, an override or a run folder cannot be used as given."""


USER_ERRORS = (ConfigError, DataError, PlanError, CheckpointError, InputError, OSError)


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())
