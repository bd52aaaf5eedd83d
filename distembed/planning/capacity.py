"""Checks that a plan fits in memory. The error says what does not fit, by how much, and what would help."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from distembed.errors import PlanError
from distembed.planning.estimate import Estimate
from distembed.planning.formatting import size
from distembed.planning.workload import Workload
from distembed_kernels.update.rules import NEEDS


def check_fit(
    estimate: Estimate, workload: Workload, constrained: Collection[str] = (), first_advice: str = ""
) -> None:
    """Raises `PlanError`, with advice, if a device or a host needs more memory than it has.

    `constrained` names the tables whose placement the user constrained. `first_advice` leads the advice.
    """
    topology, used = estimate.topology, estimate.device_bytes
    rank = int(used.argmax())
    if used[rank] > topology.capacity:
        held = {name: shards.memory[shards.ranks == rank].sum() for name, shards in estimate.tables.items()}
        largest = sorted((name for name in held if held[name]), key=lambda name: -held[name])[:3]
        parts = ", ".join(f"{part} {size(of[rank])}" for part, of in estimate.memory.items() if of[rank])
        tables = ", ".join(f"{name!r} {size(held[name])}" for name in largest) or "none"
        advice = [first_advice] * bool(first_advice) + list(
            _suggest_fixes(estimate, workload, rank, largest, constrained)
        )
        raise PlanError(
            f"the tables do not fit: rank {rank} needs {size(used[rank])} ({parts}), which is "
            f"{size(used[rank] - topology.capacity)} more than its device's {size(topology.capacity)}. "
            f"The job needs {size(used.sum())} of {size(topology.capacity * len(used))} in all.\n"
            f"Largest on rank {rank}: {tables}.\n"
            f"What would help: {'; or '.join(advice)}."
        )
    hosts = estimate.host_bytes
    if topology.host_memory is not None and hosts.max() > topology.host_memory:
        node = int(hosts.argmax())
        held = {
            name: shards.host[shards.ranks // topology.local_world_size == node].sum()
            for name, shards in estimate.tables.items()
        }
        name = max(held, key=lambda name: held[name])
        fewer = "fewer replicas; or " * (estimate.group.replicas > 1)
        raise PlanError(
            f"the tables in host memory do not fit: node {node} needs {size(hosts[node])}, which is "
            f"{size(hosts[node] - topology.host_memory)} more than its {size(topology.host_memory)}.\n"
            f"Largest on node {node}: {name!r} {size(held[name])}.\n"
            f"What would help: more nodes; or {fewer}more host memory; or storing {name!r} on distembed.SSD."
        )


def _suggest_fixes(
    estimate: Estimate, workload: Workload, rank: int, largest: list[str], constrained: Collection[str]
) -> Iterator[str]:
    """Yields a phrase of advice for each change that would free much memory on the overfull `rank`.

    `largest` names that rank's largest tables, and `constrained` those whose placement the user constrained.
    """
    topology, used = estimate.topology, estimate.device_bytes
    here = {part: of[rank] for part, of in estimate.memory.items()}
    over = used[rank] - topology.capacity
    if fixed := [repr(name) for name in largest if name in constrained]:
        yield f"lifting the constraints on {', '.join(fixed)}, so that the planner may cut or move the rows"
    if (replicas := estimate.group.replicas) > 1:
        yield f"fewer replicas than {replicas}, since each is a further copy of the tables"
    room = topology.capacity - here["reserve"] - estimate.memory["buffers"].mean()
    rows = sum(estimate.memory[part].sum() for part in ("weights", "state", "cache"))
    if room > 0 and rows > room * len(used):
        yield f"more ranks: about {replicas * math.ceil(rows / room / replicas)} of this size"
    tenth = topology.reserve is None  # the default reserve grows with the device
    yield f"devices of {size(np.ceil(topology.capacity + over / (0.9 if tenth else 1)))}"
    tables = [workload.tables[name] for name in largest]
    if here["state"] > over / 4 and any(
        NEEDS[table.rule].first or NEEDS[table.rule].second for table in tables
    ):
        yield f"an optimizer with less state, such as RowWiseAdagrad: up to {size(here['state'])} less"
    if here["weights"] > over / 4 and any(table.element_size > 2 for table in tables):
        yield f"data_type FP16 or BF16: up to {size(here['weights'] / 2)} less"
    if here["cache"] > over / 4:
        yield f"fewer cache_rows: caches take {size(here['cache'])}"
    if here["buffers"] > over / 4:
        yield f"a batch_size below {workload.batch_size:,}: buffers take {size(here['buffers'])}"
    if here["reserve"] > over:
        yield f"a smaller Topology reserve, if the dense part needs less than {size(here['reserve'])}"
    if here["weights"] and topology.ssd_directory is None:
        host = "host_memory or " * (topology.device != "cpu" and topology.host_memory is None)
        yield f"storage={{{largest[0]!r}: distembed.SSD(...)}}, or a Topology with {host}an ssd_directory"
