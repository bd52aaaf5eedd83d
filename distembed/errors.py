"""The errors that users catch."""


class InputError(ValueError):
    """A batch is malformed. It is raised on every rank, and no row has changed."""


class PlanError(ValueError):
    """A plan cannot be made, does not suit the model, or differs between ranks."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not suit the model."""
