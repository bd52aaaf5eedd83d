"""Tasks say what a run learns. `task` has the interface, and `labelled` and `ranking` the built-in tasks."""

from distembed.experiment.config import Config
from distembed.experiment.data import Dataset, Encoder, open_data
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.errors import ConfigError
from distembed.experiment.models import import_class
from distembed.experiment.tasks.labelled import Binary, Regression
from distembed.experiment.tasks.ranking import NextItem, Ranking, Retrieval
from distembed.experiment.tasks.task import Task
from distembed.job import Job

__all__ = ["Binary", "NextItem", "Ranking", "Regression", "Retrieval", "Task", "open_task", "task_for"]

_BUILT_IN = {task.kind: task for task in (Binary, Regression, Retrieval, NextItem)}


def task_class(name: str) -> type[Task]:
    """Returns the built-in task class of this name, or imports a user's `file.py:Class` or `module:Class`.

    Raises `ConfigError` unless it is a complete subclass of `Task`.
    """
    found = _BUILT_IN.get(name) or import_class("task", name)
    if not (isinstance(found, type) and issubclass(found, Task) and getattr(found, "kind", "") in _BUILT_IN):
        raise ConfigError(
            f"task: {name} must extend a class of distembed.experiment.tasks: "
            f"Binary, Regression, Retrieval, NextItem, or Task with a `kind` of {', '.join(_BUILT_IN)}"
        )
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"task: {name} does not define {', '.join(missing)}")
    return found


def task_for(config: Config, encoder: Encoder) -> Task:
    """Constructs the built-in or user's task that `config.task` names."""
    return task_class(config.task)(config, encoder)


def open_task(
    config: Config,
    encoder: Encoder | None = None,
    earlier: EarlierModel | None = None,
    job: Job | None = None,
) -> tuple[Task, Dataset]:
    """Opens the config's data, and returns `(task, dataset)`.

    Without `encoder`, one is fitted to the data, or extended from that of `earlier`, the `init_from` run.
    """
    task = task_class(config.task)
    dataset = open_data(config.data, config.seed, encoder, task.kind, earlier, job)
    return task(config, dataset.encoder), dataset
