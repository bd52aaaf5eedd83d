"""Makes a save to an object store atomic: the manifest is written last, and one object appears whole.

It has the interface of `commit`. A store has no lock, so several jobs may save to one path at once, and the
last manifest wins. A data folder is therefore deleted only when it can never be published again, which
these objects under its `pending/` decide:

- `writing.json` is the folder's first object. While it is there, the save may still publish.
- `publishing-<rank>.json` is there from before a rank writes the manifest until the store has confirmed it.

A rank writes its `publishing` object and then looks for `writing.json`. A job that cleans up deletes
`writing.json` and then looks for `publishing` objects. So at least one of the two sees the other, and a
save that was wrongly taken for dead fails instead of publishing files that are gone.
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
from distembed.checkpoint.commit import check_replaceable, data_folders, manifest_text
from distembed.checkpoint.manifest import Json, Receipt
from distembed.errors import CheckpointError
from distembed.files import exists, names_in, read_bytes, remove, write_bytes

ABANDONED_AFTER_SECONDS = 6 * 3600
_WRITING, _PUBLISHING = "pending/writing.json", "publishing-"
_ended_here: set[str] = set()  # the data folders of this process's saves that are over


class Reservation:
    """Rank 0's data folder, from before the first byte is written until the save has ended."""

    def __init__(self, path: UPath) -> None:
        check_replaceable(path)
        self.path, self.data = path, path / f"data-{secrets.token_hex(8)}"
        # These were over before this save began, so none can be current once it has published.
        self.replaces: list[str] = []
        if folders := data_folders(path):
            current, replaced = manifest.lineage(manifest_text(path))
            for name in folders:
                if name in replaced or _withdraw_if_abandoned(path / name, name == current):
                    with suppress(OSError):
                        remove(path / name)
                if name in replaced or _is_over(path / name, name == current):
                    self.replaces.append(name)
        try:
            write_bytes(self.data / _WRITING, _signature())
        except BaseException:
            _ended_here.add(self.data.name)
            raise

    def release(self, published: bool | None) -> None:
        """`published` is what the ranks agreed on, or None if some may still be at work."""
        _ended_here.add(self.data.name)
        with suppress(OSError):
            if published:
                remove(self.data / "pending")
                for name in self.replaces:
                    remove(self.path / name)
            elif published is not None and _withdraw(self.data):
                remove(self.data)


def _withdraw_if_abandoned(data: UPath, is_current: bool) -> bool:
    """Whether this is the folder of a dead save that never published, so that its room can be freed now."""
    note = None if is_current else _read_note(data / _WRITING)
    return note is not None and (_has_ended(data, note) or _is_old(note)) and _withdraw(data)


def _withdraw(data: UPath) -> bool:
    """Stops a save from publishing. Returns whether it is certain that it never did."""
    if not exists(data / _WRITING):
        return False
    remove(data / _WRITING)
    # A save that publishes drops its notes only after the manifest has been written.
    return not _publishing_notes(data) and manifest.lineage(manifest_text(data.parent))[0] != data.name


def _is_over(data: UPath, is_current: bool) -> bool:
    """Whether no manifest that names this folder will be written any more."""
    if (note := _read_note(data / _WRITING)) is not None:
        if not (_has_ended(data, note) or _is_old(note)):
            return False
        remove(data / _WRITING)
    # A request that timed out may still take effect, unless its manifest has already been seen.
    return all(_is_old(each) or (is_current and _has_ended(data, each)) for each in _publishing_notes(data))


def _publishing_notes(data: UPath) -> list[dict[str, Json]]:
    names = [name for name in names_in(data / "pending") if name.startswith(_PUBLISHING)]
    return [note for name in names if (note := _read_note(data / "pending" / name)) is not None]


def _signature() -> bytes:
    return json.dumps({"time": time.time(), "machine": _machine(), "process": os.getpid()}).encode()


def _read_note(path: UPath) -> dict[str, Json] | None:
    """A `_signature`, or None if the object is missing. A damaged one counts as very old."""
    try:
        note = json.loads(read_bytes(path))
        return {"time": float(note["time"]), "machine": note["machine"], "process": int(note["process"])}
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        return {"time": 0.0, "machine": None, "process": 0}


def _is_old(note: dict[str, Json]) -> bool:
    return time.time() - note["time"] > ABANDONED_AFTER_SECONDS


def _has_ended(data: UPath, note: dict[str, Json]) -> bool:
    """Whether the save is known to have stopped: it was this process's, or its process here has exited."""
    same_machine = note["machine"] is not None and note["machine"] == _machine()
    return data.name in _ended_here or (same_machine and not os.path.exists(f"/proc/{note['process']}"))


def _machine() -> str | None:
    """Names this boot and container, within which process ids can be compared. None outside Linux."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def publish(data: UPath, path: UPath, receipts: Sequence[Receipt]) -> None:
    """Rank 0 calls it, once every rank's files are in the store."""
    if not _publish(data, path, 0, receipts):
        raise CheckpointError(f"another job that saves to {path} took this save for dead, and removed it")


def _publish(data: UPath, path: UPath, rank: int, receipts: Sequence[Receipt]) -> bool:
    text, note = manifest.render(data.name, receipts), data / "pending" / f"{_PUBLISHING}{rank}.json"
    allowed = False
    try:
        write_bytes(note, _signature())
        allowed = exists(data / _WRITING)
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
    """For ranks that cannot use their process group: they meet through objects.

    Several may find that all have written. They then write the same manifest.
    """
    names = [f"{each}.json" for each in range(world_size)]
    write_bytes(data / "pending" / names[rank], json.dumps(receipt).encode())
    if not set(names) <= set(names_in(data / "pending")):
        return False
    try:
        receipts = [json.loads(read_bytes(data / "pending" / name)) for name in names]
    except FileNotFoundError:  # another job has withdrawn the save, which `publish` will report
        return False
    return _publish(data, path, rank, receipts)
