"""Publishes a checkpoint in an object store atomically, by writing the manifest last.

It has the interface of `disk_commit`. A store has no locks, so several jobs may save to one path at once. A
save fails if it finds that another has published since it began, but two that look at the same moment both
write a manifest. A data folder is therefore deleted only when it can never be published. Two kinds of small
*notes* under its `pending/` decide that:

- `writing.json` is the folder's first object. While it is there, the save may still publish. It names the
  data folder of the checkpoint that the save set out to replace.
- `publishing-<rank>.json` is there from before a rank writes the manifest until the store has confirmed it.

A rank writes its `publishing` note and then looks for `writing.json`. A job that cleans up deletes
`writing.json` and then looks for `publishing` notes. So at least one of the two sees the other, and a save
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
from distembed.checkpoint.disk_commit import check_replaceable, data_folders, manifest_text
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
        folders = data_folders(path)
        current, replaced = manifest.lineage(manifest_text(path))
        for name in folders:
            if name in replaced or _withdraw_if_abandoned(path / name, name == current):
                with suppress(OSError):
                    remove(path / name)
            if name in replaced or _is_over(path / name):
                self.replaces.append(name)
        try:
            write_bytes(self.data / _WRITING, _new_note(current))
        except BaseException:
            _ended_here.add(self.data.name)
            raise

    def release(self, published: bool | None) -> None:
        """Deletes the older data after a success, or this save's after a failure.

        `published` is the outcome that the ranks agreed on. With None it is unknown, and nothing is deleted.
        """
        _ended_here.add(self.data.name)
        with suppress(OSError):
            if published:
                remove(self.data / "pending")
                for name in self.replaces:
                    remove(self.path / name)
            elif published is not None and _withdraw(self.data):
                remove(self.data)


def _withdraw_if_abandoned(data: UPath, is_current: bool) -> bool:
    """Withdraws a save that has died without publishing. Returns whether its data may now be deleted."""
    note = None if is_current else _read_note(data / _WRITING)
    return note is not None and (_has_ended(data, note) or _is_old(note)) and _withdraw(data)


def _withdraw(data: UPath) -> bool:
    """Stops a save from publishing. Returns True only if it is certain that it never did."""
    if not exists(data / _WRITING):
        return False
    remove(data / _WRITING)
    # A save that publishes drops its notes only after the manifest has been written.
    return not _publishing_notes(data) and manifest.lineage(manifest_text(data.parent))[0] != data.name


def _is_over(data: UPath) -> bool:
    """Returns whether the save to this data folder can no longer write a manifest."""
    if (note := _read_note(data / _WRITING)) is not None:
        if not (_has_ended(data, note) or _is_old(note)):
            return False
        remove(data / _WRITING)
    # A request that timed out may still take effect, even if another rank has written the same manifest.
    return all(map(_is_old, _publishing_notes(data)))


def _publishing_notes(data: UPath) -> list[dict[str, Json]]:
    """Returns the notes of the ranks that may be writing this save's manifest."""
    names = [name for name in names_in(data / "pending") if name.startswith(_PUBLISHING)]
    return [note for name in names if (note := _read_note(data / "pending" / name)) is not None]


def _new_note(previous: str | None = None) -> bytes:
    """Returns a new note, with the time, the machine, the process id and the `previous` data folder."""
    note = {"time": time.time(), "machine": _machine(), "process": os.getpid(), "previous": previous}
    return json.dumps(note).encode()


def _read_note(path: UPath) -> dict[str, Json] | None:
    """Reads a note, or returns None if it is missing. A damaged one counts as very old."""
    try:
        note = json.loads(read_bytes(path))
        owner = {"time": float(note["time"]), "machine": note["machine"], "process": int(note["process"])}
        return {**note, **owner}
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        return {"time": 0.0, "machine": None, "process": 0}


def _is_old(note: dict[str, Json]) -> bool:
    """Returns whether a note is so old that its save is taken for dead."""
    return time.time() - note["time"] > ABANDONED_AFTER_SECONDS


def _has_ended(data: UPath, note: dict[str, Json]) -> bool:
    """Returns whether a note's save is known to have stopped, which can be told only on the same machine."""
    same_machine = note["machine"] is not None and note["machine"] == _machine()
    return data.name in _ended_here or (same_machine and not os.path.exists(f"/proc/{note['process']}"))


def _machine() -> str | None:
    """Returns a name for this boot and container, within which process ids are unique; None outside Linux."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def publish(data: UPath, path: UPath, receipts: Sequence[Receipt]) -> None:
    """Writes the manifest. Rank 0 calls it, after all ranks have written their files."""
    if _try_publish(data, path, 0, receipts):
        return
    if not exists(data / _WRITING):
        raise CheckpointError(f"another job that saves to {path} took this save for dead, and removed it")
    raise CheckpointError(
        f"another save has published a checkpoint at {path} while this save was running, and that one stays; "
        "give each job a URL of its own, or save again to replace it"
    )


def _may_publish(data: UPath, path: UPath) -> bool:
    """Returns whether the save has neither been withdrawn, nor overtaken by another since it began."""
    if (note := _read_note(data / _WRITING)) is None:
        return False
    return manifest.lineage(manifest_text(path))[0] in (None, note.get("previous"), data.name)


def _try_publish(data: UPath, path: UPath, rank: int, receipts: Sequence[Receipt]) -> bool:
    """Writes the manifest unless another job has withdrawn or overtaken the save. Returns whether it did."""
    text, note = manifest.render(data.name, receipts), data / "pending" / f"{_PUBLISHING}{rank}.json"
    allowed = False
    try:
        write_bytes(note, _new_note())
        allowed = _may_publish(data, path)
    finally:
        if not allowed:
            with suppress(OSError):
                remove(note)
    if allowed:
        write_bytes(path / manifest.NAME, text)
        with suppress(OSError):  # the checkpoint is there, and a later save tidies up
            remove(data / _WRITING)
            remove(note)
    return allowed


def publish_if_last(data: UPath, path: UPath, rank: int, world_size: int, receipt: Receipt) -> bool:
    """Leaves this rank's receipt in the store, and publishes if all ranks have. Returns whether it did.

    This is for background threads, which cannot use the process group. Several ranks may publish, all with
    the same manifest.
    """
    names = [f"{each}.json" for each in range(world_size)]
    write_bytes(data / "pending" / names[rank], json.dumps(receipt).encode())
    if not set(names) <= set(names_in(data / "pending")):
        return False
    try:
        receipts = [json.loads(read_bytes(data / "pending" / name)) for name in names]
    except FileNotFoundError:  # another job has withdrawn the save, which `publish` will report
        return False
    return _try_publish(data, path, rank, receipts)
