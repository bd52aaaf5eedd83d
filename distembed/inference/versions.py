"""`version_of`: which checkpoint a served copy or a stored file holds."""

import json
import zipfile

from torch import nn

from distembed.checkpoint.changes import read_changes
from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, locate, names_in, store_errors
from distembed.inference import onnx_file
from distembed.inference.exporting import RECORD, is_onnx
from distembed.inference.gate import checkpoint_of

_ZIP_MAGIC = b"PK\x03\x04"


def version_of(source: nn.Module | PathOrUrl) -> str | None:
    """Returns the name of the checkpoint that a served copy holds, or that lies at a path.

    Every save gets a random name, which stays the same when its folder is moved or copied.

    Args:
        source: A copy from `quantize(model, checkpoint=...)`, or a module that holds one. Or the path or URL
            of a checkpoint, of an exported file, or of a file of changes, which gives the checkpoint that it
            leads to.

    Returns:
        The name, or None for a model or an export whose rows did not come from one known checkpoint.

    Raises:
        CheckpointError: The path holds none of these, or cannot be read.

    Example:
        if de.version_of(served) != de.version_of("today"):
            de.apply_changes(served, "today.changes")
    """
    if isinstance(source, nn.Module):
        return checkpoint_of(source)
    path = locate(source)
    try:
        if _is_folder(path):
            return CheckpointReader(path).manifest.folder.name
        record = _export_record(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (zipfile.BadZipFile, ValueError, LookupError) as error:
        raise CheckpointError(f"{path} is damaged, or was not written by distembed.export") from error
    return read_changes(path).checkpoint if record is None else record.get("checkpoint")


def _is_folder(path: Location) -> bool:
    try:
        names_in(path)
    except NotADirectoryError:
        return False
    return True


def _export_record(path: Location) -> dict[str, str] | None:
    """What `export` recorded in the file, or None if it is no export. Nothing in the file is run."""
    if is_onnx(path):
        return json.loads(onnx_file.read_metadata(path)[RECORD])
    with store_errors(path), path.open("rb") as file:
        if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            return None
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/extra/")[2]: name for name in archive.namelist()}
            return json.loads(archive.read(names[RECORD]))
