"""Real gloo ranks, started once and reused."""

import multiprocessing
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

SIZE = 3
TIMEOUT = 240  # seconds; a cold rank may first compile kernels


class CpuRank:
    """How a worker prepares itself and calls a test's function."""

    def start(self, rank):
        """Returns the process groups' backend."""
        return "gloo"

    def call(self, function, group, *args):
        return function(group, *args)


class RankPool:
    """`group` holds the first `world` of the pool's ranks; the default group holds them all."""

    def __init__(self, kind=CpuRank, size=SIZE):
        self.kind, self.size, self.workers = kind, size, []

    def run(self, world, function, *args):
        assert world <= self.size
        if not self.workers:
            self._start()
        pipes = [pipe for _, pipe in self.workers[:world]]
        source = function.__module__, function.__code__.co_filename
        message = pickle.dumps((world, *source, function.__name__, args))
        for pipe in pipes:
            pipe.send_bytes(message)
        results = {}
        try:
            while len(results) < world:
                ready = wait([pipe for pipe in pipes if pipe not in results], TIMEOUT)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failed, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failed, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])  # seconds that each rank would spend
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = self.kind(), rank, self.size, self.folder.name, theirs
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        if self.workers:
            self.folder.cleanup()
        self.workers = []


@cache
def _load(name, path):
    """pytest imports test files under names that another process may not find, so they are loaded by path."""
    spec = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(worker, rank, size, folder, pipe):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group(worker.start(rank), f"file://{folder}/store", timeout, size, rank)
    groups = {world: dist.new_group(list(range(world)), timeout) for world in range(1, size)}
    groups[size] = dist.group.WORLD
    while True:
        message = pipe.recv_bytes()
        try:
            world, module, path, name, args = pickle.loads(message)
            function = getattr(_load(module, path), name)
            reply = pickle.dumps((False, worker.call(function, groups[world], *args)))
        except BaseException:
            reply = pickle.dumps((True, traceback.format_exc()))
        pipe.send_bytes(reply)
