"""Checks that raise if this machine computes a wrong result."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import distembed as de
from distembed.comm.startup import prefer_loopback
from distembed.experiment.diagnostics import kernel_cases
from distembed.experiment.diagnostics.environment import is_interpreted


def kernel_checks(device: torch.device) -> dict[str, Callable[[], None]]:
    """A check for each op, by its name."""
    by_op = defaultdict(list)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        # Races show only when many programs run at once, and the interpreter runs them one by one.
        for op, arguments in kernel_cases.calls(4 if is_interpreted(device) else 2048):
            by_op[op].append(arguments)
    return {op.name().split("::")[1]: partial(_compare, op, cases, device) for op, cases in by_op.items()}


def _compare(op: Any, cases: list[tuple[Any, ...]], device: torch.device) -> None:
    for arguments in cases:
        with de.flags.override(backend="reference"):
            expected = _results(op, arguments, torch.device("cpu"))
        found = _results(op, arguments, device)
        for mine, wanted in zip(found, expected, strict=True):
            # Sums are taken in another order, after which half precision may round the other way.
            slack = 2e-3 if wanted.is_floating_point() and op.name() != "distembed::initialise" else 0
            step = torch.finfo(wanted.dtype).eps if slack else 0
            torch.testing.assert_close(mine, wanted, rtol=slack + step, atol=slack)
        if not is_interpreted(device) and not all(map(torch.equal, found, _results(op, arguments, device))):
            raise AssertionError("two runs on the same input differ")


def _results(op: Any, arguments: tuple[Any, ...], device: torch.device) -> list[Tensor]:
    """What the op returns, and its arguments as it leaves them."""

    def place(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value)
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    placed = tree_map(place, arguments)
    return [leaf.cpu() for leaf in tree_leaves((op(*placed), placed)) if isinstance(leaf, Tensor)]


def collective_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def step_check(device: torch.device) -> None:
    """Trains in a group of one rank, with whole tables and with cut ones, beside plain torch."""
    with _one_rank(device) as group:
        # A rank sends nothing to itself, so the exchange's collective is tried by hand, on bytes as there.
        sent = torch.arange(200, dtype=torch.uint8, device=device)
        received = torch.zeros_like(sent)
        dist.all_to_all_single(received, sent, [len(sent)], [len(sent)], group=group)
        torch.testing.assert_close(received, sent)
        for placement in ("table_wise", de.Grid([7], [8], [[0, 0], [0, 0]])):
            _train(device, group, placement)


@contextmanager
def _one_rank(device: torch.device) -> Iterator[Any]:
    prefer_loopback()
    dist.init_process_group(collective_backend(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def _train(device: torch.device, group: Any, placement: Any) -> None:
    table = de.EmbeddingBagConfig(name="item", num_embeddings=20, embedding_dim=16, feature_names=["item"])
    tables = de.EmbeddingBagCollection([table], device=torch.device("meta"), seed=0)
    plan = de.plan(tables, de.Topology.detect(device=device), sharding={"item": placement})
    model = de.shard(tables, plan, group=group, device=device)
    optimizer = de.optim.Adagrad(model, lr=0.1)
    (weight,) = (value.clone().requires_grad_() for value in de.full_state_dict(model).values())
    plain = torch.optim.Adagrad([weight], lr=0.1)
    ids, offsets = torch.tensor([3, 19, 3, 7, 0, 12]), torch.tensor([0, 2, 2, 6])
    for _ in range(2):
        out = model(de.KeyedJaggedTensor(["item"], ids.to(device), offsets=offsets.to(device))).values()
        expected = F.embedding_bag(ids, weight, offsets[:-1], mode="sum")
        torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-5)
        for result, stepper in (out, optimizer), (expected, plain):
            (result - 2).square().sum().backward()
            stepper.step()
            stepper.zero_grad()
    (trained,) = de.full_state_dict(model).values()
    torch.testing.assert_close(trained, weight.detach(), rtol=1e-4, atol=1e-5)
