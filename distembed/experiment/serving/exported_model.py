"""Writes and reads a run's export: one `.pt2` or ONNX file with the model's program and the data's encoder. A
ranking run's also has its *interactions*: the users, the items, and who had which.
"""

from __future__ import annotations

import base64
import json
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING
from zipfile import ZipFile

import torch
from torch import Tensor, nn

import distembed as de
from distembed.experiment.config import Config
from distembed.experiment.config.trust import untrusted
from distembed.experiment.data import Encoder
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.public_datasets import with_defaults
from distembed.experiment.errors import ConfigError
from distembed.experiment.locations import copy_file
from distembed.experiment.serving.archive_check import ForeignCode, copy_checked
from distembed.experiment.tasks import Task
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import Location, is_url, local_copy, names_in

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_Input = Tensor | de.KeyedJaggedTensor | de.JaggedTensor
# Among the file's `extra_files`, or an ONNX file's metadata.
_RECORD, _VERSION = "distembed.json", 1  # which `de.export` writes
_ENCODER = "encoder.json"  # the encoder's own files by name, in base64
_TASK = "task.txt"  # only for a user's own class
_SETTINGS = "run.json"  # a `RunSettings`
_INTERACTIONS = "interactions.txt"  # for a ranking task: the run's file of them, deflated and in base64
_LARGEST_COPY_IN_MEMORY = 1 << 30
_LOADING = threading.Lock()  # torch can load only one program at a time


@dataclass(frozen=True)
class RunSettings:
    """The settings of a run that serving needs, besides its encoder."""

    series: str | None = None  # the name that a run shares with all runs linked to it by `init_from`
    positive_from: float | None = None  # `data.positive_from`
    repeats: bool = False  # `data.repeats`

    @staticmethod
    def of(folder: RunFolder, config: Config, task_kind: str) -> RunSettings:
        """Collects the settings that serving needs from a run's folder and config."""
        data = with_defaults(config.data, task_kind)
        return RunSettings(folder.series, data.positive_from, data.repeats)


def write_model(
    model: nn.Module,
    task: Task,
    settings: RunSettings,
    interactions: Interactions | None,
    path: Location,
    portable: bool,
) -> None:
    """Exports the model to `path`, with its encoder, settings and any users and items in the same file."""
    encoder = {name: base64.b64encode(content).decode() for name, content in task.encoder.to_files().items()}
    extra_files = {_ENCODER: json.dumps(encoder), _SETTINGS: json.dumps(asdict(settings))}
    if task.config.task != task.kind:
        extra_files[_TASK] = task.config.task
    if interactions is not None:
        extra_files[_INTERACTIONS] = base64.b64encode(zlib.compress(interactions.to_bytes(), 1)).decode()
    de.export(model, task.example(), path, portable=portable, extra_files=extra_files)


def can_run_onnx() -> bool:
    return find_spec("onnxruntime") is not None


class ExportedModel:
    """An export that has been read and checked. The slow part, `program`, is loaded on first use."""

    def __init__(self, path: Location, trust_code: bool = False) -> None:
        """Reads the file. Raises `ConfigError` if it is damaged, or could run code without `trust_code`.

        The file is read only once, so a newer export that replaces it meanwhile is never mixed in.
        """
        self.path = path
        self._load, extra_files = (
            _read_onnx(path) if path.suffix.lower() == ".onnx" else _read_archive(path, trust_code)
        )
        if not extra_files.keys() >= {_RECORD, _ENCODER}:
            raise ConfigError(
                f"{path} is damaged or was not written by distembed export: it holds no encoder"
            )
        with _report_as_damaged_file(path):
            record, encoder = json.loads(extra_files[_RECORD]), json.loads(extra_files[_ENCODER])
            version, self.version = record["version"], record.get("checkpoint")
            self.settings = RunSettings(**json.loads(extra_files.get(_SETTINGS, b"{}")))
            task_name = extra_files.get(_TASK, b"").decode()
        if version != _VERSION:
            raise ConfigError(f"{path} has version {version!r}, and this release reads {_VERSION}")
        self.encoder = Encoder.from_files(lambda name: base64.b64decode(encoder[name]), path)
        self.task_name = task_name or self.encoder.kind
        self._interactions = extra_files.get(_INTERACTIONS)

    @cached_property
    def program(self) -> nn.Module:
        """The exported model as a callable module, loaded from the file."""
        with _report_as_damaged_file(self.path):
            return self._load()

    @property
    def has_interactions(self) -> bool:
        return self._interactions is not None

    def interactions(self) -> Interactions:
        """Decodes the interactions that the file holds. Raises `ConfigError` if it has none."""
        if self._interactions is None:
            raise ConfigError(
                f"{self.path} holds no users or items; use its run folder, or export that again with its data"
            )
        with _report_as_damaged_file(self.path):
            content = zlib.decompress(base64.b64decode(self._interactions))
        return Interactions.from_bytes(content, self.path)


class _Program(nn.Module):
    """Loads a `.pt2` program, and lets it take jagged tensors as the original model did."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        with file, _LOADING:
            self.program = torch.export.load(file).module()

    def forward(self, *inputs: _Input) -> Tensor | tuple[Tensor, ...]:
        # `forward` skips the hook that checks the arguments' nesting, a tenth of a small request's time.
        return self.program.forward(
            *(each if isinstance(each, Tensor) else _plain_tensors(each) for each in inputs)
        )


class _OnnxProgram(nn.Module):
    """Like `_Program`, for an ONNX Runtime session."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__()
        self.session = session

    def forward(self, *inputs: _Input) -> Tensor | tuple[Tensor, ...]:
        arrays = [tensor.numpy() for each in inputs for tensor in _plain_tensors(each)]
        results = self.session.run(None, {f"input_{i}": array for i, array in enumerate(arrays)})
        return torch.from_numpy(results[0]) if len(results) == 1 else tuple(map(torch.from_numpy, results))


def _plain_tensors(argument: _Input) -> tuple[Tensor, ...]:
    """Returns the plain tensors of one argument: itself, or a jagged tensor's values and lengths."""
    return (argument,) if isinstance(argument, Tensor) else (argument.values(), argument.lengths())


def _read_archive(path: Location, trust_code: bool) -> tuple[Callable[[], nn.Module], dict[str, bytes]]:
    """Reads a `.pt2` file. Returns a function that loads its program, to call once, and its extra files.

    Raises `ConfigError` if the file is damaged, or could run code and `trust_code` is not set.
    """
    copy = tempfile.SpooledTemporaryFile(_LARGEST_COPY_IN_MEMORY)  # noqa: SIM115
    load = partial(_Program, copy)
    weakref.finalize(load, copy.close)
    try:
        with (
            local_copy(path) as local,
            local.open("rb") as file,
            _report_as_damaged_file(path),
            ZipFile(file) as archive,
        ):
            names = {name.rpartition("/")[2]: name for name in archive.namelist() if "/extra/" in name}
            if _ENCODER in names:  # or else the caller refuses the file for that
                copy_checked(archive, copy, trust_code)
            return load, {key: archive.read(name) for key, name in names.items()}
    except ForeignCode as found:
        raise untrusted(path, f"holds {found}, which could run code as the file is loaded") from None


def _read_onnx(path: Location) -> tuple[Callable[[], nn.Module], dict[str, bytes]]:
    """Like `_read_archive`. An ONNX graph can name only the runtime's own ops, so it needs no trust."""
    if not can_run_onnx():
        raise ConfigError(f"running {path} needs one more package; run: pip install onnxruntime")
    import onnxruntime

    with local_copy(path) as local:
        if is_url(path):  # weights past 2 GB lie beside the file
            for name in names_in(path.parent):
                if name.startswith(f"{path.name}.") and name.endswith(".data"):
                    copy_file(path.parent / name, local.with_name(name))
        local.stat()  # a missing file is not damage
        with _report_as_damaged_file(path):
            session = onnxruntime.InferenceSession(local, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    return partial(_OnnxProgram, session), {key: value.encode() for key, value in metadata.items()}


@contextmanager
def _report_as_damaged_file(path: Location) -> Iterator[None]:
    """Turns errors in the block into a `ConfigError` that calls `path` damaged. Zip readers raise any."""
    try:
        yield
    except (MemoryError, ForeignCode):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ConfigError(f"{path} is damaged or is not an exported model: {reason}") from None
