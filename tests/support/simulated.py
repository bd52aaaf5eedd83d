"""Many ranks as threads of this process, behind the `ProcessGroup` interface."""

import threading

import torch.distributed as dist


class _World:
    def __init__(self, size):
        self.size = size
        self.barrier = threading.Barrier(size, timeout=240)
        self.turn = threading.Lock()  # one rank runs at a time: Triton's interpreter is not thread-safe
        self.posts = [None] * size

    def meet(self, rank, name, value):
        """What every rank posted to this collective."""
        self.posts[rank] = name, value
        self.turn.release()
        try:
            self.barrier.wait()
            posts = list(self.posts)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        assert {posted for posted, _ in posts} == {name}, "the ranks are in different collectives"
        return [value for _, value in posts]


class _Done:
    def wait(self, *_):
        return True


class SimulatedGroup(dist.ProcessGroup):
    def __init__(self, world, rank):
        super().__init__(rank, world.size)
        self.world = world

    def alltoall_base(self, out, tensor, incoming, outgoing, options):
        posts = self.world.meet(self.rank(), "all_to_all", tensor.clone().split(outgoing))
        for target, parts in zip(out.split(incoming), posts, strict=True):
            assert target.shape == parts[self.rank()].shape, "sender and receiver disagree on a size"
            target.copy_(parts[self.rank()])
        return _Done()

    all_to_all_single = alltoall_base

    def allreduce(self, tensors, options):
        assert options.reduceOp == dist.ReduceOp.SUM
        tensors[0].copy_(sum(self.world.meet(self.rank(), "all_reduce", tensors[0].clone())))
        return _Done()

    def broadcast(self, tensors, options):
        tensors[0].copy_(self.world.meet(self.rank(), "broadcast", tensors[0].clone())[options.rootRank])
        return _Done()


def simulate(size, function, *args):
    """Calls `function(group, *args)` on `size` ranks, and returns their results."""
    world, results, failures = _World(size), [None] * size, []

    def run(rank):
        with world.turn:
            try:
                results[rank] = function(SimulatedGroup(world, rank), *args)
                world.meet(rank, "exit", None)
            except BaseException as failure:
                failures.append(failure)
                world.barrier.abort()

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return results
