"""A run's exported model: one file that holds the program and the encoder of its raw values."""

import base64
import json
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from distembed.experiment.data import Encoder
from distembed.experiment.errors import ConfigError
from distembed.experiment.evaluation import logits_of
from distembed.experiment.folder import RunFolder
from distembed.inference import exporting
from distembed.jagged import KeyedJaggedTensor

_ENCODER = "encoder.json"  # among the file's `extra_files`: the encoder's own files by name, in base64


def write_model(model: nn.Module, encoder: Encoder, path: Path, portable: bool) -> None:
    keys, rows = [feature.name for feature in encoder.features], 4
    ids = torch.zeros(len(keys) * rows, dtype=torch.int64)
    example = torch.zeros(rows, len(encoder.dense)), KeyedJaggedTensor(keys, ids, lengths=ids + 1)
    program, extra_files = exporting.trace(model, example, portable)
    with tempfile.TemporaryDirectory() as scratch:
        encoder.save(scratch)
        files = {file.name: base64.b64encode(file.read_bytes()).decode() for file in Path(scratch).iterdir()}
    exporting.save(program, extra_files | {_ENCODER: json.dumps(files)}, path)


class _Scorer(nn.Module):
    """Gives the program the signature of the model that it came from."""

    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program

    def forward(self, dense: Tensor, sparse: KeyedJaggedTensor) -> Tensor:
        return self.program(dense, (sparse.values(), sparse.lengths()))


@dataclass(frozen=True)
class ExportedModel:
    model: nn.Module
    encoder: Encoder

    @classmethod
    def load(cls, path: Path) -> "ExportedModel":
        """From a run folder, or from the file itself."""
        if path.is_dir():
            run, path = path, RunFolder(path).model
            if not path.exists():
                raise ConfigError(f"{run} has no {path.name}; write it with: distembed export {run}")
        extra_files = _extra_files(path)
        version = json.loads(extra_files[exporting.RECORD])["version"]
        if version != exporting.VERSION:
            raise ConfigError(f"{path} has version {version!r}, and this release reads {exporting.VERSION}")
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in json.loads(extra_files[_ENCODER]).items():
                Path(scratch, Path(name).name).write_bytes(base64.b64decode(content))
            encoder = Encoder.load(scratch)
        with path.open("rb") as file, _as_damage(path):
            return cls(_Scorer(torch.export.load(file).module()), encoder)

    def probabilities(self, data: Path, overrides: Sequence[str] = ()) -> Iterator[list[float]]:
        """For every row of a data file, in order, a batch at a time."""
        for batch in self.encoder.with_reading(overrides).read(data):
            with torch.no_grad():
                logits = logits_of(self.model, batch)
            yield logits.double().sigmoid().tolist()


def _extra_files(path: Path) -> dict[str, bytes]:
    """Also verifies the archive's checksums, which torch's reader does not."""
    with path.open("rb") as file, _as_damage(path), zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        found = {Path(name).name: archive.read(name) for name in archive.namelist() if "/extra/" in name}
    if not found.keys() >= {exporting.RECORD, _ENCODER}:
        raise ConfigError(f"{path} is damaged or was not written by distembed export: it holds no encoder")
    return found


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
