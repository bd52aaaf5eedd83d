"""A run folder: what it holds, and who may write to it."""

import json
import os
import re
import shutil
import socket
import time
from collections.abc import Container
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from distembed.experiment.errors import ConfigError
from distembed.files import discard, refresh, replacing

VERSION = 1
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
    *_MODELS,
)


def write_whole(path: Path, text: str) -> None:
    """Replaces `path`, so that a reader or a crash finds the old text or the new."""
    with replacing(path) as file:
        file.write(text.encode())


def _agent() -> str | None:
    """Names the torchrun agent above this process, which outlives the ranks that it restarts."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return run_id and f"{run_id} {socket.gethostname()} {os.getppid()}"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def fresh(cls) -> "RunFolder":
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
        """The folder that this job wrote to before `torchrun --max-restarts` started it again."""
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) == 0:
            return None
        folders = map(cls, [Path(output)] if output else RUNS.glob("*"))
        return next(
            (each for each in folders if each.is_run and each._record().get("agent") == _agent()), None
        )

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def encoder(self) -> Path:
        return self.path / "encoder"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def models(self) -> list[Path]:
        """What `distembed export` can make of the best checkpoint."""
        return [self.path / name for name in _MODELS]

    def check_unused(self) -> None:
        if self.is_run:
            raise ConfigError(
                f"{self.path} already holds a run; add resume=true to continue it, or set another output"
            )
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"output {self.path} is a file, expected a folder")
        if taken := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise ConfigError(f"a run in {self.path} would overwrite its {taken[0]}; set another output")

    def claim(self) -> None:
        """Marks the folder as this job's run. It comes first, so any later crash leaves a run to resume."""
        self._update(agent=_agent())

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """In order. Saves are atomic, so a checkpoint under its final name is whole."""
        refresh(self.path / "checkpoints")
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in (self.path / "checkpoints").glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def keep_only(self, steps: Container[int], best: int) -> None:
        """Call it with no save under way: it also removes what killed saves left."""
        self.summary.unlink(missing_ok=True)  # of an earlier, shorter run
        if (before := self._record().get("best_step", best)) != best:
            for model in filter(Path.exists, self.models):
                model.replace(model.with_stem(f"model-step-{before}"))
        self._update(best_step=best)
        checkpoints = self.path / "checkpoints"
        shutil.rmtree(trash := checkpoints / ".trash", ignore_errors=True)
        for path in list(checkpoints.glob("*step-*")):
            # On NFS, the hidden name under which another node built a checkpoint may still lead to it.
            name = re.fullmatch(r"step-(\d+)|\.step-(\d+)\.saving|\..*", path.name)
            step = name and (name[1] or name[2])
            if name and (not step or int(step) not in steps):
                discard(path, trash)

    def best_checkpoint(self) -> Path:
        if not self.is_run:
            raise ConfigError(f"{self.path} is not a run folder: it has no run.json")
        if (step := self._record().get("best_step")) is None:
            raise ConfigError(f"the run in {self.path} has not saved a checkpoint yet")
        return self.checkpoint(step)

    def _record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            record = json.loads(path.read_bytes())
            version = record["version"]
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{path} is damaged: expected a JSON object with a version") from None
        if version != VERSION:
            raise ConfigError(f"{path} has version {version!r}, and this release reads version {VERSION}")
        return record

    def _update(self, **values: Any) -> None:
        record = self._record() if self.is_run else {"version": VERSION}
        write_whole(self.path / "run.json", json.dumps(record | values) + "\n")
