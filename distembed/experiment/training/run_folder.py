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


def _agent() -> str | None:
    """Identifies the torchrun agent above this process, which stays the same when it restarts its ranks."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return run_id and f"{run_id} {socket.gethostname()} {os.getppid()}"


@dataclass(frozen=True)
class RunFolder:
    """The folder of one training run, on a disk or in an object store."""

    path: Location  # a local folder or a URL

    @classmethod
    def at(cls, path: PathOrUrl) -> "RunFolder":
        """Returns the folder at a path or URL as a user wrote it."""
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
            (each for each in folders if each.is_run and each._record().get("agent") == _agent()), None
        )

    @property
    def is_run(self) -> bool:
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
        """The random name that a run shares with those that grow from it. None in an old run."""
        return self._record().get("series")

    def join_series(self, name: str | None) -> None:
        """Records the run's series. With no name, it starts a new one."""
        self._update(series=name or uuid.uuid4().hex)

    @property
    def summary(self) -> Location:
        """The path of the run's summary.json."""
        return self.path / "summary.json"

    @property
    def models(self) -> list[Location]:
        """The files that `distembed export` may write."""
        return [self.path / name for name in _MODELS]

    def check_unused(self) -> None:
        """Raises if a new run here would overwrite anything."""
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
        """Raises if a symbolic link could lead a write out of the folder. Call it before writing."""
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
        """Keeps other jobs out of a local folder. A store has no lock: see `check_owner`."""
        with ExitStack() as held:
            if isinstance(self.path, Path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise ConfigError(f"another job is training in {self.path}; set another output") from None
            yield

    def check_owner(self) -> None:
        """Raises if another job has since claimed this run in an object store, which has no locks."""
        if files.is_url(self.path) and self._record().get("job") != _JOB:
            raise ConfigError(f"another job has resumed the run in {self.path}, so this one stops")

    def claim(self, chose_batch_size: bool) -> None:
        """Writes run.json, which marks the folder as this job's run. Any later crash leaves it resumable."""
        self._update(agent=_agent(), job=_JOB, chose_batch_size=chose_batch_size)

    @property
    def chose_batch_size(self) -> bool:
        """Whether the batch size in the run's config followed from its data, and not from the user."""
        return self.is_run and self._record().get("chose_batch_size") is True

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
        """Records the `best` step, and removes all checkpoints but those of `steps`.

        No save may be under way, since it also removes what killed saves left behind.
        """
        self.check_owner()
        files.remove(self.summary)  # of an earlier, shorter run
        if (before := self._record().get("best_step", best)) != best:
            for model in filter(files.exists, self.models):
                _rename(model, model.with_name(f"model-step-{before}{model.suffix}"))
        self._update(best_step=best)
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
        if not self.is_run:
            raise ConfigError(f"{self.path} is not a run folder: it has no run.json")
        if (step := self._record().get("best_step")) is None:
            raise ConfigError(f"the run in {self.path} has not saved a checkpoint yet")
        return self.checkpoint(step)

    def _record(self) -> dict[str, Any]:
        """Reads and checks run.json."""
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

    def _update(self, **values: Any) -> None:
        """Sets these keys in run.json, and creates the file if need be."""
        record = self._record() if self.is_run else {"version": VERSION}
        write_text(self.path / "run.json", json.dumps(record | values) + "\n")


def _rename(source: Location, target: Location) -> None:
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
