"""A run's exported model: one file that holds the program and the encoder of its raw values."""

import base64
import json
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distembed.experiment.config import Config
from distembed.experiment.data import Encoder
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import ConfigError
from distembed.experiment.folder import RunFolder
from distembed.experiment.tasks import Task, task_for
from distembed.inference import exporting

# Among the file's `extra_files`, or an ONNX file's metadata.
_ENCODER = "encoder.json"  # the encoder's own files by name, in base64
_TASK = "task.txt"  # only for a user's own class


def write_model(model: nn.Module, task: Task, path: Path, portable: bool) -> None:
    program, extra_files = exporting.trace(model, task.example(), portable, exporting.is_onnx(path))
    with tempfile.TemporaryDirectory() as scratch:
        task.encoder.save(scratch)
        files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in Path(scratch).iterdir()}
    if task.config.task != task.kind:
        extra_files[_TASK] = task.config.task
    exporting.save(program, extra_files | {_ENCODER: json.dumps(files)}, path)


def can_run_onnx() -> bool:
    return all(find_spec(name) for name in ("onnx", "onnxruntime"))


class _Program(nn.Module):
    """Gives the program the signature of the model that it came from."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        with path.open("rb") as file, _as_damage(path):
            self.program = torch.export.load(file).module()

    def forward(self, *inputs: Any) -> Any:
        return self.program(*(each if isinstance(each, Tensor) else _plain(each) for each in inputs))


class _OnnxProgram(nn.Module):
    def __init__(self, path: Path) -> None:
        import onnxruntime

        super().__init__()
        with _as_damage(path):
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def forward(self, *inputs: Any) -> Any:
        arrays = [tensor.numpy() for each in inputs for tensor in _plain(each)]
        results = self.session.run(None, {f"input_{at}": array for at, array in enumerate(arrays)})
        return torch.from_numpy(results[0]) if len(results) == 1 else tuple(map(torch.from_numpy, results))


def _plain(argument: Any) -> tuple[Tensor, ...]:
    return (argument,) if isinstance(argument, Tensor) else (argument.values(), argument.lengths())


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    encoder: Encoder
    task_name: str

    @classmethod
    def load(cls, path: Path) -> "ExportedModel":
        """From a run folder, or from the file itself. The program is slow to load, and is left for later."""
        if path.is_dir():
            run, files = path, RunFolder(path).models
            if (path := next((file for file in files if file.exists()), run)) == run:
                raise ConfigError(f"{run} has no {files[0].name}; write it with: distembed export {run}")
        extra_files = _onnx_metadata(path) if exporting.is_onnx(path) else _extra_files(path)
        if not extra_files.keys() >= {exporting.RECORD, _ENCODER}:
            raise ConfigError(
                f"{path} is damaged or was not written by distembed export: it holds no encoder"
            )
        with tempfile.TemporaryDirectory() as scratch:
            with _as_damage(path):
                version = json.loads(extra_files[exporting.RECORD])["version"]
                for name, content in json.loads(extra_files[_ENCODER]).items():
                    Path(scratch, Path(name).name).write_bytes(base64.b64decode(content))
            if version != exporting.VERSION:
                raise ConfigError(
                    f"{path} has version {version!r}, and this release reads {exporting.VERSION}"
                )
            encoder = Encoder.load(scratch)
        return cls(path, encoder, extra_files.get(_TASK, b"").decode() or encoder.kind)

    def program(self) -> nn.Module:
        return _OnnxProgram(self.path) if exporting.is_onnx(self.path) else _Program(self.path)

    def predict(
        self, data: Path, overrides: Sequence[str] = (), keep: Sequence[str] = ()
    ) -> tuple[list[str], Iterator[list[list[Any]]]]:
        """The names of the columns: `keep`, then the task's. And their values for the rows of a data file,
        in order, a batch at a time."""
        task = task_for(Config(task=self.task_name), self.encoder.with_reading(overrides))
        header = [*keep, *task.output_names()]
        if twice := [name for name in header if header.count(name) > 1]:
            raise ConfigError(f"the output would have two columns {twice[0]!r}; drop --keep {twice[0]}")
        return header, self._predictions(task, data, [task.encoder.column_named(name) for name in keep])

    def _predictions(self, task: Task, data: Path, keep: list[str]) -> Iterator[list[list[Any]]]:
        with task.encoder.staged(data, [*task.columns_to_predict(), *keep]) as rows:
            task.check_rows(rows)
            kept, names = [_texts(rows, column, task.encoder) for column in keep], task.output_names()
            for outputs in torch.no_grad()(task.outputs)(self.program(), rows):
                scores = [outputs[name].tolist() for name in names]
                yield [*([next(column) for _ in scores[0]] for column in kept), *scores]


def _texts(rows: StagedFiles, column: str, encoder: Encoder) -> Iterator[str]:
    separator = encoder.config.multi_hot.get(column, "|")
    for block in rows:
        for cell in block.columns[column].to_text().to_pylist():
            yield cell if isinstance(cell, str) else separator.join(cell)


def _extra_files(path: Path) -> dict[str, bytes]:
    """Also verifies the archive's checksums, which torch's reader does not."""
    with path.open("rb") as file, _as_damage(path), zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        return {Path(name).name: archive.read(name) for name in archive.namelist() if "/extra/" in name}


def _onnx_metadata(path: Path) -> dict[str, bytes]:
    if not can_run_onnx():
        raise ConfigError(f"running {path} needs two more packages; run: pip install onnx onnxruntime")
    import onnx

    with path.open("rb") as file, _as_damage(path):
        entries = onnx.load(file, load_external_data=False).metadata_props
    return {entry.key: entry.value.encode() for entry in entries}


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    """No checksum covers a zip file's headers, and the readers raise errors of every kind on bad ones."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ConfigError(f"{path} is damaged or is not an exported model: {reason}") from None
