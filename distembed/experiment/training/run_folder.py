"""The files of a run folder, and the rules for which job may write to it."""

import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from distembed import files
from distembed.experiment.config import untrusted
from distembed.experiment.errors import ConfigError, quoted_value
from distembed.experiment.locations import copy_file, identity, located
from distembed.files import Location, PathOrUrl

VERSION = 1
MANIFEST = "manifest.json"  # the file of a checkpoint that is written last
RUNS = Path("runs")
_MODELS = "model.pt2", "model.onnx"
_CONTENTS = (
    "run.json",
    "config.yaml",
    "plan.json",
    "metrics.jsonl",
    "summary.json",
    "checkpoints",
    "encoder",
    "interactions.safetensors",
    *_MODELS,
)


_JOB = uuid.uuid4().hex  # names this process as the writer of a run in an object store


def write_text(path: Location, text: str) -> None:
    """Replaces a text file atomically."""
    files.write_bytes(path, text.encode())


def _torchrun_agent_id() -> str | None:
    """Returns an id of the parent torchrun agent, which outlives restarts of its ranks; or None."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return run_id and f"{run_id} {socket.gethostname()} {os.getppid()}"


@dataclass(frozen=True)
class RunFolder:
    """The folder of one training run, on a disk or in an object store."""

    path: Location  # a local folder or a URL

    @classmethod
    def at(cls, path: PathOrUrl) -> "RunFolder":
        """Returns the `RunFolder` for a path or URL, with `~` expanded. It need not exist."""
        return cls(located(path))

    @classmethod
    def fresh(cls) -> "RunFolder":
        """Creates a new folder under runs/, named after the time."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in count(1):
            path = RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError:
                if not RUNS.is_dir():
                    raise
        return cls(path)

    @classmethod
    def of_earlier_attempt(cls, output: str | None) -> "RunFolder | None":
        """Returns the folder that this job wrote to before torchrun restarted it, if any."""
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) == 0:
            return None
        folders = map(cls.at, [output] if output else RUNS.glob("*"))
        return next(
            (
                each
                for each in folders
                if each.is_run and each._read_run_json().get("agent") == _torchrun_agent_id()
            ),
            None,
        )

    @property
    def is_run(self) -> bool:
        """Whether the folder holds a run, that is, has a run.json."""
        return files.exists(self.path / "run.json")

    def same_as(self, other: "RunFolder | None") -> bool:
        return other is not None and identity(self.path) == identity(other.path)

    @property
    def config(self) -> Location:
        """The path of the run's config.yaml."""
        return self.path / "config.yaml"

    @property
    def encoder(self) -> Location:
        """The folder of the run's saved encoder."""
        return self.path / "encoder"

    @property
    def interactions(self) -> Location:
        """The file of a ranking run's users, items and rows."""
        return self.path / "interactions.safetensors"

    @property
    def series(self) -> str | None:
        """The random id that all runs chained by `init_from` share. None in runs of older releases."""
        return self._read_run_json().get("series")

    def join_series(self, name: str | None) -> None:
        """Writes `name` to run.json as the run's `series`, or a new random id if it is None."""
        self._update_run_json(series=name or uuid.uuid4().hex)

    @property
    def summary(self) -> Location:
        """The path of the run's summary.json."""
        return self.path / "summary.json"

    @property
    def models(self) -> list[Location]:
        """The paths that `distembed export` writes to by default: model.pt2 and model.onnx."""
        return [self.path / name for name in _MODELS]

    def check_unused(self) -> None:
        """Raises `ConfigError` if a new run here would overwrite anything."""
        if self.is_run:
            raise ConfigError(
                f"{self.path} already holds a run; add resume=true to continue it, or set another output"
            )
        try:
            names = files.names_in(self.path)
        except NotADirectoryError:
            raise ConfigError(f"output {self.path} is a file, expected a folder") from None
        if taken := [name for name in _CONTENTS if name in names]:
            raise ConfigError(f"a run in {self.path} would overwrite its {taken[0]}; set another output")

    def check_links(self, trust_code: bool = False) -> None:
        """Raises `ConfigError` if a run's file is a symlink that leaves the folder, unless `trust_code`."""
        if trust_code or not isinstance(self.path, Path):
            return
        inside = self.path.resolve()
        for pattern in (*_CONTENTS, ".lock", "tensorboard", "profile", "model-step-"):
            for entry in self.path.glob(f"{pattern}*"):
                for path in chain([entry], entry.rglob("*")):
                    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                        raise untrusted(path, f"links to {quoted_value(os.readlink(path))}, outside the run")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates and locks a local folder. Raises `ConfigError` if another job holds the lock.

        An object store has no locks: see `check_owner`.
        """
        with ExitStack() as held:
            if isinstance(self.path, Path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise ConfigError(f"another job is training in {self.path}; set another output") from None
            yield

    def check_owner(self) -> None:
        """Raises `ConfigError` if another job has since called `claim` on this run in an object store."""
        if files.is_url(self.path) and self._read_run_json().get("job") != _JOB:
            raise ConfigError(f"another job has resumed the run in {self.path}, so this one stops")

    def claim(self, chose_batch_size: bool) -> None:
        """Records this job as the folder's owner in run.json, along with `chose_batch_size`.

        From then on, a crash leaves a run that can be resumed.
        """
        self._update_run_json(agent=_torchrun_agent_id(), job=_JOB, chose_batch_size=chose_batch_size)

    @property
    def chose_batch_size(self) -> bool:
        """Whether the trainer chose the run's batch size, because `train.batch_size` was unset."""
        return self.is_run and self._read_run_json().get("chose_batch_size") is True

    def checkpoint(self, step: int) -> Location:
        """Returns the path of the checkpoint of this step."""
        return self.path / "checkpoints" / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """Lists the steps of the complete checkpoints, in order."""
        files.refresh(self.path / "checkpoints")
        names = (re.fullmatch(r"step-(\d+)", name) for name in files.names_in(self.path / "checkpoints"))
        steps = sorted(int(name[1]) for name in names if name)
        if isinstance(self.path, Path):
            return steps  # a checkpoint gets its name by a rename, once it is whole
        return [step for step in steps if files.exists(self.checkpoint(step) / MANIFEST)]

    def keep_only(self, steps: Container[int], best: int) -> None:
        """Records the `best` step, and removes summary.json and all checkpoints but those of `steps`.

        Exports of an earlier best step are renamed after that step. No save may be under way, since it also
        removes what killed saves left behind.
        """
        self.check_owner()
        files.remove(self.summary)  # of an earlier, shorter run
        if (before := self._read_run_json().get("best_step", best)) != best:
            for model in filter(files.exists, self.models):
                _move_file(model, model.with_name(f"model-step-{before}{model.suffix}"))
        self._update_run_json(best_step=best)
        checkpoints = self.path / "checkpoints"
        if isinstance(checkpoints, Path):
            shutil.rmtree(checkpoints / ".trash", ignore_errors=True)
        for path in [checkpoints / name for name in files.names_in(checkpoints) if "step-" in name]:
            # On NFS, the hidden name under which another node built a checkpoint may still lead to it.
            name = re.fullmatch(r"step-(\d+)|\.step-(\d+)\.saving|\..*", path.name)
            step = name and (name[1] or name[2])
            if name and (not step or int(step) not in steps):
                _remove_checkpoint(path)

    def best_checkpoint(self) -> Location:
        """Returns the path of the best step's checkpoint. Raises `ConfigError` if there is none."""
        if not self.is_run:
            raise ConfigError(f"{self.path} is not a run folder: it has no run.json")
        if (step := self._read_run_json().get("best_step")) is None:
            raise ConfigError(f"the run in {self.path} has not saved a checkpoint yet")
        return self.checkpoint(step)

    def _read_run_json(self) -> dict[str, Any]:
        """Returns the contents of run.json. Raises `ConfigError` if it is damaged or of another version."""
        path = self.path / "run.json"
        try:
            record = json.loads(files.read_bytes(path))
            version = record["version"]
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{path} is damaged: expected a JSON object with a version") from None
        if version != VERSION:
            raise ConfigError(f"{path} has version {version!r}, and this release reads version {VERSION}")
        if not isinstance(record.get("best_step", 0), int):
            raise ConfigError(f"{path} is damaged: expected a whole number as best_step")
        return record

    def _update_run_json(self, **values: Any) -> None:
        """Sets these keys in run.json, and creates the file if need be."""
        record = self._read_run_json() if self.is_run else {"version": VERSION}
        write_text(self.path / "run.json", json.dumps(record | values) + "\n")


def _move_file(source: Location, target: Location) -> None:
    """Renames a file on a disk. In an object store, it copies the file and deletes the original."""
    if isinstance(source, Path):
        source.replace(str(target))
    else:
        copy_file(source, target)
        files.remove(source)


def _remove_checkpoint(path: Location) -> None:
    """Removes a checkpoint so that a crash midway leaves nothing that looks like a complete one."""
    if isinstance(path, Path):
        files.discard(path, path.with_name(".trash"))
    else:
        files.remove(path / MANIFEST)
        files.remove(path)
