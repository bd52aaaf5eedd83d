"""A plan's report as text. `html_report.py` shares its summary and its lines about tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distembed.planning.estimate import Estimate
from distembed.planning.formatting import counted, duration, size, spans
from distembed.planning.placement import Placement
from distembed.planning.workload import Workload

MAX_LISTED_RANKS = 32  # larger jobs list only their extreme ranks
TABLE_HEADINGS = ("table", "shape", "kind", "cells", "ranks", "return", "storage", "memory", "why")
TABLE_NUMBERS = ("shape", "memory")


def report(placements: dict[str, Placement], workload: Workload, estimate: Estimate) -> str:
    """Returns the text that `print(plan)` shows: a summary, the tables, the ranks and the reasons."""
    tables = [table_row_texts(name, placement, estimate) for name, placement in placements.items()]
    reasons = [(line[0], line[-1]) for line in tables if line[-1]]
    sections = [
        "\n".join(
            f"{label + ':':<11}{text}" for label, text in summary(placements, workload, estimate).items()
        ),
        _format_columns(TABLE_HEADINGS[:-1], [line[:-1] for line in tables], TABLE_NUMBERS),
        _format_ranks(estimate),
        _format_columns(("table", "why"), reasons, ()),
    ]
    return "\n\n".join(sections)


def summary(placements: dict[str, Placement], workload: Workload, estimate: Estimate) -> dict[str, str]:
    """Returns the report's opening lines on memory, step time, balance and traffic, as text by label."""
    topology = estimate.topology
    ranks = f"{counted(topology.world_size, f'{topology.device} rank')} in {counted(topology.nodes, 'node')}"
    memory = f"fullest device {size(estimate.device_bytes.max())}"
    memory += ", no limit given" if topology.device_memory is None else f" of {size(topology.device_memory)}"
    if estimate.host.any():
        memory += f"; fullest host {size(estimate.host_bytes.max())}"
    if free := [repr(name) for name, table in workload.tables.items() if table.host_rows_free]:
        memory += (
            f"; not counted: the rows of {', '.join(free)} on Host, which fit only while few are written"
        )
    if estimate.ssd.any():
        memory += f"; at most {size(estimate.ssd.sum())} on SSD"
    phases = ", ".join(f"{name} {duration(times.max())}" for name, times in estimate.phase_seconds().items())
    sent = {name: size(counter.sum()) for name, counter in estimate.counters.items()}
    traffic = f"{sent['bytes_sent']} a step, {sent['output_bytes_sent']} of it outputs"
    if topology.nodes > 1:
        traffic += (
            f"; between nodes {sent['cross_node_bytes_sent']}, "
            f"{sent['cross_node_output_bytes_sent']} of it outputs"
        )
    group = estimate.group
    replicas = (
        f"{group.replicas} groups of {counted(group.world_size, 'rank')}, each with a copy of the tables; "
        f"summing their gradients sends {sent['replica_bytes_sent']} a step"
    )
    sampled = sum(table.skew is not None for table in workload.tables.values())
    return {
        "Plan": f"{counted(len(placements), 'table')} on {ranks}, batch {workload.batch_size:,} per rank",
        **({"Replicas": replicas} if group.replicas > 1 else {}),
        "Memory": memory,
        "Step": f"{duration(estimate.step_seconds())} predicted for the tables ({phases})",
        "Balance": f"the busiest rank looks up {estimate.imbalance():.2f}x the mean bytes",
        "Traffic": traffic,
        "Ids": f"sampled for {counted(sampled, 'table')}" if sampled else "taken to be uniform over the rows",
        "Rates": topology.rates_source,
    }


def table_row_texts(name: str, placement: Placement, estimate: Estimate) -> tuple[str, ...]:
    """Returns one embedding table's row of the report, with a text for each of `TABLE_HEADINGS`."""
    shards, storage = estimate.tables[name], placement.storage
    cells = f"{len(placement.row_cuts) + 1} x {len(placement.column_cuts) + 1}"
    return (
        name,
        f"{placement.rows:,} x {placement.columns}",
        placement.kind,
        "copies" if placement.replicated else cells,
        spans(shards.ranks.tolist()),
        "local" if placement.replicated else placement.strategy,
        f"{type(storage).__name__}, cache {storage.cache_rows:,}" if storage else "device",
        size(shards.memory.sum()),
        placement.reason,
    )


def _format_ranks(estimate: Estimate) -> str:
    """Formats each rank's memory, traffic and time as a text table. Large jobs show only the extremes."""
    topology, used = estimate.topology, estimate.device_bytes
    busy = np.sum(list(estimate.phase_seconds().values()), axis=0)
    looked_up, sent = estimate.counters["lookup_bytes"], estimate.counters["bytes_sent"]
    shards = np.bincount(
        np.concatenate([table.ranks for table in estimate.tables.values()]), minlength=len(used)
    )
    shown, note = np.arange(len(used)), ""
    if len(shown) > MAX_LISTED_RANKS:
        shown = np.unique(
            [np.argsort(by, kind="stable")[[0, -3, -2, -1]] for by in (used, busy, looked_up, sent)]
        )
        note = f"\n(the extremes among {len(used):,} ranks; the JSON and the picture have them all)"
    memory = {part: sizes for part, sizes in estimate.memory.items() if sizes.any()}
    ranks_per = {"rank": 1, "node": topology.local_world_size}
    if estimate.group.replicas > 1:
        ranks_per["group"] = estimate.group.world_size
    headings = (*ranks_per, "shards", *memory, "total", "looked up", "sent", "time")
    lines = [
        (
            *(str(rank // count) for count in ranks_per.values()),
            str(shards[rank]),
            *(size(sizes[rank]) for sizes in (*memory.values(), used, looked_up, sent)),
            duration(busy[rank]),
        )
        for rank in shown
    ]
    return _format_columns(headings, lines, headings) + note


def _format_columns(
    headings: Sequence[str], lines: Sequence[Sequence[str]], right_aligned: Sequence[str]
) -> str:
    """Formats `lines` as aligned text columns. `right_aligned` names the headings of those with numbers."""
    # Names come from users' files: control characters in them must not reach a terminal.
    rows = [[text if text.isprintable() else repr(text) for text in line] for line in (headings, *lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            text.rjust(width) if heading in right_aligned else text.ljust(width)
            for text, width, heading in zip(row, widths, headings, strict=True)
        ).rstrip()
        for row in rows
    )
