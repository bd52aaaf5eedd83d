"""Publishes a checkpoint in an object store atomically, by writing the manifest last. Each save has its own
*data folder*. Small *marker* files in it, which name the time and the writing process, show that the save is
in progress. A rank's *receipt* is the JSON that lists the files and pieces it wrote.

It has the interface of `disk_commit`. A store has no locks, so several jobs may save to one path at once. A
save fails if it finds that another has published since it began, but two that look at the same moment both
write a manifest. A data folder is therefore deleted only when it can never be published. Two kinds of small
markers under its `pending/` decide that:

- `writing.json` is the folder's first object. While it is there, the save may still publish. It names the
  data folders of the checkpoints that the save may replace.
- `publishing-<rank>.json` is there from before a rank writes the manifest until the store has confirmed it.

A rank writes its `publishing` marker and then looks for `writing.json`. A job that cleans up deletes
`writing.json` and then looks for `publishing` markers. So at least one of the two sees the other, and a save
that was wrongly taken for dead fails instead of publishing files that are gone.
"""

import json
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from upath import UPath

from distembed.checkpoint import manifest
from distembed.checkpoint.disk_commit import check_replaceable, list_data_folders, read_manifest_bytes
from distembed.checkpoint.manifest import Json, Receipt
from distembed.errors import CheckpointError
from distembed.files import exists, names_in, read_bytes, remove, write_bytes

ABANDONED_AFTER_SECONDS = 6 * 3600
_WRITING, _PUBLISHING = "pending/writing.json", "publishing-"
_ended_here: set[str] = set()  # the data folders of this process's saves that are over


class Reservation:
    """Rank 0's new data folder for one save. Creating it also deletes the data of dead saves."""

    def __init__(self, path: UPath) -> None:
        check_replaceable(path)
        self.path, self.data = path, path / f"data-{secrets.token_hex(8)}"
        # These were over before this save began, so none can be current once it has published.
        self.replaces: list[str] = []
        folders = list_data_folders(path)
        current, replaced = manifest.current_and_replaced_folders(read_manifest_bytes(path))
        for name in folders:
            if name in replaced or _cancel_if_abandoned(path / name, name == current):
                with suppress(OSError):
                    remove(path / name)
            if name in replaced or _close_finished_save(path / name):
                self.replaces.append(name)
        # The manifest of this process's earlier save may have timed out, and may still arrive.
        previous = [current, *_ended_here.intersection(folders)]
        try:
            write_bytes(self.data / _WRITING, _new_marker(previous))
        except BaseException:
            _ended_here.add(self.data.name)
            raise

    def release(self, published: bool | None) -> None:
        """Deletes the replaced data folders if `published` is True, and nothing if it is None (unknown).

        If it is False, it deletes this save's own folder, unless its manifest may have been written.
        """
        _ended_here.add(self.data.name)
        with suppress(OSError):
            if published:
                remove(self.data / "pending")
                for name in self.replaces:
                    remove(self.path / name)
            elif published is not None and _cancel_save(self.data):
                remove(self.data)


def _cancel_if_abandoned(data_folder: UPath, is_current: bool) -> bool:
    """Cancels an unpublished save whose process has stopped or whose marker has timed out. Returns whether
    its data folder may now be deleted. `is_current` says that the checkpoint's manifest names this folder.
    """
    marker = None if is_current else _read_marker(data_folder / _WRITING)
    return marker is not None and _is_abandoned(data_folder, marker) and _cancel_save(data_folder)


def _cancel_save(data_folder: UPath) -> bool:
    """Deletes a save's `writing.json`, so that it cannot publish. Returns whether it surely never did."""
    if not exists(data_folder / _WRITING):
        return False
    remove(data_folder / _WRITING)
    # A save that publishes drops its markers only after the manifest has been written.
    if _read_publishing_markers(data_folder):
        return False
    return _current_folder(data_folder.parent) != data_folder.name


def _current_folder(path: UPath) -> str | None:
    """Returns the name of the data folder that the manifest at `path` names, or None."""
    return manifest.current_and_replaced_folders(read_manifest_bytes(path))[0]


def _close_finished_save(data_folder: UPath) -> bool:
    """Returns whether a save can no longer write a manifest. If its process has stopped or timed out, this
    first deletes its `writing.json`.
    """
    if (marker := _read_marker(data_folder / _WRITING)) is not None:
        if not _is_abandoned(data_folder, marker):
            return False
        remove(data_folder / _WRITING)
    # A request that timed out may still take effect, even if another rank has written the same manifest.
    return all(map(_has_timed_out, _read_publishing_markers(data_folder)))


def _read_publishing_markers(data_folder: UPath) -> list[dict[str, Json]]:
    """Returns the markers of the ranks that may be writing this save's manifest."""
    names = [name for name in names_in(data_folder / "pending") if name.startswith(_PUBLISHING)]
    return [marker for name in names if (marker := _read_marker(data_folder / "pending" / name)) is not None]


def _new_marker(previous: Sequence[str | None] = ()) -> bytes:
    """Returns a new marker, with the time, the machine, the process id and the `previous` data folders."""
    marker = {"time": time.time(), "machine": _machine_id(), "process": os.getpid(), "previous": previous}
    return json.dumps(marker).encode()


def _read_marker(path: UPath) -> dict[str, Json] | None:
    """Reads a marker, or returns None if it is missing. A damaged one reads as timed out."""
    try:
        marker = json.loads(read_bytes(path))
        owner = {
            "time": float(marker["time"]),
            "machine": marker["machine"],
            "process": int(marker["process"]),
        }
        return {**marker, **owner}
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        return {"time": 0.0, "machine": None, "process": 0}


def _has_timed_out(marker: dict[str, Json]) -> bool:
    """Returns whether a marker is older than `ABANDONED_AFTER_SECONDS`."""
    return time.time() - marker["time"] > ABANDONED_AFTER_SECONDS


def _is_abandoned(data_folder: UPath, marker: dict[str, Json]) -> bool:
    """Returns whether the save ended in this process, or `marker` has timed out or names a dead process."""
    same_machine = marker["machine"] is not None and marker["machine"] == _machine_id()
    is_dead = same_machine and not os.path.exists(f"/proc/{marker['process']}")
    return data_folder.name in _ended_here or is_dead or _has_timed_out(marker)


def _machine_id() -> str | None:
    """Returns a name for this boot and container, within which process ids are unique; None outside Linux."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def publish(data_folder: UPath, path: UPath, receipts: Sequence[Receipt]) -> None:
    """Writes the manifest from all ranks' receipts. Rank 0 calls it, once all data files are written.

    Raises `CheckpointError` if another job has cancelled the save, or has published since it began.
    """
    if _try_publish(data_folder, path, 0, receipts):
        return
    if not exists(data_folder / _WRITING):
        raise CheckpointError(f"another job that saves to {path} took this save for dead, and removed it")
    raise CheckpointError(
        f"another save has published a checkpoint at {path} while this save was running, and that one stays; "
        "give each job a URL of its own, or save again to replace it"
    )


def _may_publish(data_folder: UPath, path: UPath) -> bool:
    """Returns whether the save has neither been cancelled, nor overtaken by another since it began."""
    if (marker := _read_marker(data_folder / _WRITING)) is None:
        return False
    return _current_folder(path) in (None, *marker.get("previous", ()), data_folder.name)


def _try_publish(data_folder: UPath, path: UPath, rank: int, receipts: Sequence[Receipt]) -> bool:
    """Writes the manifest unless another job has cancelled or overtaken the save. Returns whether it did."""
    text, marker = (
        manifest.build_manifest(data_folder.name, receipts),
        data_folder / "pending" / f"{_PUBLISHING}{rank}.json",
    )
    allowed = False
    try:
        write_bytes(marker, _new_marker())
        allowed = _may_publish(data_folder, path)
    finally:
        if not allowed:
            with suppress(OSError):
                remove(marker)
    if allowed:
        write_bytes(path / manifest.NAME, text)
        with suppress(OSError):  # the checkpoint is there, and a later save tidies up
            remove(data_folder / _WRITING)
            remove(marker)
    return allowed


def publish_if_last(data_folder: UPath, path: UPath, rank: int, world_size: int, receipt: Receipt) -> bool:
    """Stores this rank's receipt, and publishes if all ranks' receipts exist. Returns whether it published.

    This is for background threads, which cannot use the process group. Several ranks may publish, all with
    the same manifest.
    """
    names = [f"{each}.json" for each in range(world_size)]
    write_bytes(data_folder / "pending" / names[rank], json.dumps(receipt).encode())
    if not set(names) <= set(names_in(data_folder / "pending")):
        return False
    try:
        receipts = [json.loads(read_bytes(data_folder / "pending" / name)) for name in names]
    except FileNotFoundError:  # another job has cancelled the save, which `publish` will report
        return False
    return _try_publish(data_folder, path, rank, receipts)
