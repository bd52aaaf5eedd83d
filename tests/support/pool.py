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


class RankPool:
    """`group` holds the first `world` of the pool's ranks; the default group holds them all."""

    def __init__(self):
        self.workers = []

    def run(self, world, function, *args):
        assert world <= SIZE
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
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.folder.name, theirs), daemon=True)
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


def _serve(rank, folder, pipe):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, SIZE, rank)
    groups = {world: dist.new_group(list(range(world)), timeout) for world in range(1, SIZE)}
    groups[SIZE] = dist.group.WORLD
    while True:
        message = pipe.recv_bytes()
        try:
            world, module, path, name, args = pickle.loads(message)
            reply = pickle.dumps((False, getattr(_load(module, path), name)(groups[world], *args)))
        except BaseException:
            reply = pickle.dumps((True, traceback.format_exc()))
        pipe.send_bytes(reply)
