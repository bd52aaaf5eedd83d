"""A folder that several nodes share as over NFS, and in which any file-system call can be made to go wrong.

A node is a thread and the threads that it starts. Other threads see the folder as it really is.

With `stale`, a node's cache of names never expires by itself. A folder that another node renamed still
answers to its old name, a file that another node replaced still has its old contents, and a name that was
once found missing stays missing. As on NFS, the calls that make, rename or remove a name go to the server.
"""

import builtins
import errno
import fcntl
import io
import os
import shutil
import stat
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

KINDS = (
    "fail",  # the call raises
    "fail late",  # it takes effect and raises, as when a server's reply is lost
    "fail for good",  # it raises, and so does every later one of this node
    "interrupt",  # Ctrl-C, after which the node's handlers still run
    "kill",  # this node makes no more calls; the others go on
    "power cut",  # no node makes any more, and whatever was not synced is lost
)
_LOOKUPS = "stat", "lstat", "open", "listdir", "scandir", "utime"
_CHANGES = "mkdir", "rmdir", "unlink", "rename", "replace", "link"
_REAL = {name: getattr(os, name) for name in (*_LOOKUPS, *_CHANGES, "fsync")}


class Fault(NamedTuple):
    kind: str
    node: int
    call: int  # which of that node's, from 0


class Stopped(BaseException):
    """Unwinds a node that has died. Nothing that it does on the way reaches the disk."""


def _node():
    return getattr(threading.current_thread(), "node", None)


class Disk:
    def __init__(self, folder, *, stale=False):
        self.root, self._attic, self._stale = folder / "disk", folder / "replaced", stale
        self.root.mkdir(parents=True)
        self._attic.mkdir()
        self.bytes_written = 0
        self.refuses = lambda call, path: False  # for a mount that lacks a call
        self.before_call = lambda node: None
        self._lock, self._nodes = threading.RLock(), set()
        self._unsynced_files, self._unsynced_names = set(), defaultdict(set)  # by inode
        self.expire_caches()
        self.arm(None)

    def arm(self, fault):
        self._fault, self.fired, self.calls, self._dead = fault, False, Counter(), set()

    def remember(self, node, name, leads_to):
        self._cached[node][name] = leads_to

    def expire_caches(self):
        self._cached = defaultdict(dict)  # by node: what a name leads to, or None for nothing

    @contextmanager
    def node(self, number):
        self._nodes.add(number)
        threading.current_thread().node = number
        try:
            yield
        finally:
            del threading.current_thread().node

    @contextmanager
    def mounted(self):
        def start(thread, start=threading.Thread.start):
            if _node() is not None:
                thread.node = _node()
            start(thread)

        with ExitStack() as patches:
            calls = {name: self._wrap(name, real) for name, real in _REAL.items()}
            patches.enter_context(mock.patch.multiple(os, **calls))
            for module in builtins, io:
                patches.enter_context(mock.patch.object(module, "open", self._wrap("file", io.FileIO)))
            patches.enter_context(mock.patch.object(fcntl, "flock", self._wrap("flock", fcntl.flock)))
            patches.enter_context(mock.patch.object(threading.Thread, "start", start))
            yield self

    def lose_unsynced(self):
        """The worst order: every rename has reached the disk, but no new name or contents before its sync."""
        for folder, folders, files in os.walk(self.root):
            for path in (Path(folder, name) for name in (*folders, *files)):
                inode = path.stat().st_ino
                if inode in self._unsynced_names[os.stat(folder).st_ino]:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
                elif inode in self._unsynced_files:
                    os.truncate(path, 0)

    def _wrap(self, name, real):
        original = io.open if name == "file" else real

        def call(target=".", *args, **kwargs):
            relative = isinstance(target, int) or kwargs.get("dir_fd") is not None
            unlocking = name == "flock" and args[0] == fcntl.LOCK_UN  # which a dead process does too
            if _node() is None or unlocking or not (relative or Path(target).is_relative_to(self.root)):
                return original(target, *args, **kwargs)
            if name == "fsync":
                return self.attempt(name, lambda: self._sync(target))
            if relative:
                return self.attempt(name, lambda: original(target, *args, **kwargs))
            return self.attempt(name, lambda: self._by_name(name, original, Path(target), args, kwargs))

        return call

    def attempt(self, name, action):
        node = _node()
        self.before_call(node)
        with self._lock:
            fault, number = self._fault, self.calls[node]
            self.calls[node] += 1
            due = fault is not None and (fault.node, fault.call) == (node, number)
            self.fired |= due
            if due and fault.kind in ("kill", "power cut"):
                self._dead = {node} if fault.kind == "kill" else self._nodes
            if node in self._dead:
                raise Stopped
            if due and fault.kind == "interrupt":
                raise KeyboardInterrupt
            if due and fault.kind == "fail late":
                result = action()
                if name == "open":
                    os.close(result)
                elif hasattr(result, "close"):
                    getattr(result, "raw", result).close()
            if due or (self.fired and fault.kind == "fail for good" and fault.node == node):
                raise OSError(errno.EIO, f"injected into {name}")
            return action()

    def _by_name(self, name, call, path, args, kwargs):
        mode = (args[0] if args else kwargs.get("mode", "r")) if name == "file" else ""
        creates = name == "mkdir" or mode[:1] in ("x", "w") or (name == "open" and args[0] & os.O_CREAT)
        cache = self._cached[_node()]
        if creates or name in _CHANGES:
            cache.pop(path, None)
        found = self._resolve(path)
        if self.refuses(name, found):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        if name in ("rename", "replace"):
            cache.pop(Path(args[0]), None)
            return self._rename(call, found, self._resolve(Path(args[0])))
        if name == "link":
            call(found, target := self._resolve(Path(args[0])))
            return self._unsynced_names[_inode(target.parent)].add(_inode(target))
        try:
            writes = mode not in ("", "r", "rb")
            result = _File(self, io.FileIO(found, mode.replace("b", ""))) if writes else None
            result = result or call(found, *args, **kwargs)
        except FileNotFoundError:
            if self._stale and not creates and name not in _CHANGES:
                cache.setdefault(path, None)
            raise
        if creates and found.parent != self.root.parent:
            self._unsynced_names[_inode(found.parent)].add(_inode(found))
        return result

    def _resolve(self, path):
        for name, leads_to in self._cached[_node()].items():
            if path.is_relative_to(name):
                if leads_to is None:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
                if os.access(leads_to, os.F_OK):  # or the server says ESTALE, and the client looks again
                    return leads_to / path.relative_to(name)
        return path

    def _rename(self, call, source, target):
        stale = {}
        if stat.S_ISDIR(_REAL["stat"](source).st_mode):
            stale[source] = target
        elif os.access(target, os.F_OK):
            stale[target] = self._attic / str(_inode(target))
            _REAL["link"](target, stale[target])
        call(source, target)
        self._unsynced_names[_inode(target.parent)].discard(_inode(target))
        for node in self._nodes - {_node()} if self._stale else ():
            self._cached[node] = stale | self._cached[node]

    def _sync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        self._unsynced_files.discard(inode)
        self._unsynced_names.pop(inode, None)


def _inode(path):
    return _REAL["stat"](path).st_ino


class _File:
    """Open for writing. A write is two calls, so that a fault can tear it."""

    def __init__(self, disk, raw):
        self.disk, self.raw, self.fileno = disk, raw, raw.fileno

    def write(self, data):
        data = bytes(data)
        self.disk._unsynced_files.add(os.fstat(self.fileno()).st_ino)
        for half in data[: len(data) // 2], data[len(data) // 2 :]:
            self.disk.bytes_written += self.disk.attempt("write", lambda half=half: self.raw.write(half))
        return len(data)

    def flush(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.raw:
            self.disk.attempt("close", self.raw.close)
