"""A plan as one HTML page with no script and nothing to fetch. Every name passes through `escape`."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from itertools import groupby
from typing import NamedTuple

import numpy as np

from distembed.planning.estimate import Estimate
from distembed.planning.formatting import counted, duration, size
from distembed.planning.placement import Placement
from distembed.planning.report import TABLE_HEADINGS, TABLE_NUMBERS, summary, table_row_texts
from distembed.planning.workload import Workload

THINNEST = 0.006  # of a bar; thinner shards are drawn as one block

STYLE = """
body{font:14px/1.45 system-ui,sans-serif;color:#1c2330;background:#fff;margin:28px auto;
max-width:1400px;padding:0 24px}
h1{font-size:21px;margin:0 0 12px}h2{font-size:16px;margin:28px 0 4px}p{margin:0 0 10px;color:#566072}
dl{display:grid;grid-template-columns:max-content 1fr;gap:2px 18px;margin:0}dt{color:#566072}dd{margin:0}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
th{text-align:left;font-weight:600;border-bottom:1px solid #9aa3b2}th,td{padding:2px 8px;white-space:nowrap}
.n{text-align:right}.wide{width:38%}.node td{color:#566072;padding-top:9px}
.tables td{border-bottom:1px solid #e6e9ee;padding:4px 8px}
.tables td:last-child{white-space:normal;color:#566072}
.name{max-width:200px;overflow:hidden;text-overflow:ellipsis}
.bar{display:flex;height:20px;background:#f3f4f7;outline:1px solid #d8dce4}
.bar b{flex:none;overflow:hidden;font:11px/20px system-ui,sans-serif;text-indent:4px;text-overflow:ellipsis;
box-shadow:inset -1px 0 #fff}
i{display:inline-block;width:11px;height:11px;margin-right:5px;vertical-align:-1px}p i{margin-left:12px}
svg{display:block}
.small{background:#6f7887}.buffers{background:#aab2c0}
.fixed{background:repeating-linear-gradient(135deg,#c9ced8 0 3px,#eef0f4 3px 6px)}
"""


class BarPart(NamedTuple):
    amount: float
    look: str  # a CSS class
    label: str
    tooltip: str


def html_report(placements: dict[str, Placement], workload: Workload, estimate: Estimate) -> str:
    """Returns the plan as an HTML page: a summary, each rank's memory and time, and the tables."""
    # Steps of the golden angle keep neighbouring tables' hues apart.
    hues = {name: round(210 + 137.508 * place) % 360 for place, name in enumerate(placements)}
    colours = "".join(
        f".h{hue}{{background:hsl({hue} 62% {68 + hue % 3 * 8}%)}}" for hue in sorted(set(hues.values()))
    )
    (_, title), *facts = summary(placements, workload, estimate).items()
    limit = "the fullest rank" if estimate.topology.device_memory is None else "the device"
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f"<title>distembed plan</title><style>{STYLE}{colours}</style></head>",
        f"<body><h1>{escape(title)}</h1>",
        "<dl>" + "".join(f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in facts) + "</dl>",
        "<h2>Ranks</h2><p>A coloured block is a shard: point at it for its rows and columns.",
        f"A memory bar spans {limit}.",
        '<i class="small"></i>small shards<i class="buffers"></i>buffers',
        '<i class="fixed"></i>reserve, or work that every rank has</p><table>',
        '<tr><th class="n">rank</th><th class="wide">memory</th><th></th>',
        '<th class="wide">predicted time</th><th></th>',
        '<th class="n">looked up</th><th class="n">sent</th></tr>',
        *_rank_rows(placements, estimate, hues),
        '</table><h2>Tables</h2><table class="tables"><tr><th>cuts</th>',
        *(f"<th{_alignment_attribute(heading)}>{heading}</th>" for heading in TABLE_HEADINGS),
        "</tr>",
        *(_table_row(name, placement, estimate, hues[name]) for name, placement in placements.items()),
        "</table></body></html>",
    ]
    return "\n".join(lines) + "\n"


def _rank_rows(placements: dict[str, Placement], estimate: Estimate, hues: dict[str, int]) -> Iterator[str]:
    """Yields an HTML row for each rank, with bars of its memory and time, under node and group headings."""
    topology, used, phases = estimate.topology, estimate.device_bytes, estimate.phase_seconds()
    busy = np.sum(list(phases.values()), axis=0)
    full_memory, full_time = max(topology.device_memory or 0, used.max(), 1), busy.max()
    memory: list[list[BarPart]] = [[] for _ in used]
    time: list[list[BarPart]] = [[] for _ in used]
    small = np.zeros((2, 2, len(used)))  # [bar, amount or count, rank]
    for name, shards in estimate.tables.items():
        bars = (memory, shards.memory, full_memory, size), (time, shards.seconds, full_time, duration)
        for (bar, amounts, full, word), rest in zip(bars, small, strict=True):
            thin = amounts < THINNEST * full
            np.add.at(rest[0], shards.ranks[thin], amounts[thin])
            np.add.at(rest[1], shards.ranks[thin], 1)
            for cell in np.flatnonzero(~thin).tolist():
                tooltip = f"{name}: {_describe_shard(placements[name], cell)}, {word(amounts[cell])}"
                bar[shards.ranks[cell]].append(BarPart(amounts[cell], f"h{hues[name]}", name, tooltip))

    sizes = {"group": estimate.group.world_size, "node": topology.local_world_size}
    for heading, ranks in groupby(
        range(len(used)),
        lambda rank: ", ".join(
            f"{name} {rank // count}" for name, count in sizes.items() if count < len(used)
        ),
    ):
        if heading:
            yield f'<tr class="node"><td colspan="7">{heading}</td></tr>'
        for rank in ranks:
            (bytes_, shards_), (seconds, loads) = small[:, :, rank]
            others = [
                BarPart(estimate.memory[part][rank], look, "", f"{part}, {size(estimate.memory[part][rank])}")
                for part, look in (("host rows", "small"), ("buffers", "buffers"), ("reserve", "fixed"))
                if part in estimate.memory
            ]
            shared = phases["route and merge"][rank]
            left = [
                *sorted(memory[rank], reverse=True),
                BarPart(bytes_, "small", "", f"{counted(int(shards_), 'small shard')}, {size(bytes_)}"),
                *others,
            ]
            right = [
                *sorted(time[rank], reverse=True),
                BarPart(seconds, "small", "", f"{counted(int(loads), 'small shard')}, {duration(seconds)}"),
                BarPart(shared, "fixed", "", f"routing, merging and fixed costs, {duration(shared)}"),
            ]
            figures = (size(estimate.counters[counter][rank]) for counter in ("lookup_bytes", "bytes_sent"))
            yield (
                f'<tr><td class="n">{rank}</td>{_bar(left, full_memory)}<td class="n">{size(used[rank])}</td>'
                f'{_bar(right, full_time)}<td class="n">{duration(busy[rank])}</td>'
                + "".join(f'<td class="n">{figure}</td>' for figure in figures)
                + "</tr>"
            )


def _describe_shard(placement: Placement, shard: int) -> str:
    """Describes the rows and columns of the shard at position `shard` of `Plan.shards`, for a tooltip."""
    row, column = divmod(shard, len(placement.column_cuts) + 1)
    row %= len(placement.row_cuts) + 1
    (top, bottom), (left, right) = (
        placement.row_edges[row : row + 2],
        placement.column_edges[column : column + 2],
    )
    return f"rows {top:,} to {bottom - 1:,}, columns {left} to {right - 1}"


def _bar(blocks: list[BarPart], full_amount: float) -> str:
    """Returns an HTML cell with a stacked bar of `blocks`, whose whole width stands for `full_amount`."""
    drawn = (
        f'<b class="{look}" style="width:{100 * amount / full_amount:.2f}%" title="{escape(tooltip)}">'
        f"{escape(label) if amount > 0.05 * full_amount else ''}</b>"
        for amount, look, label, tooltip in blocks
        if amount
    )
    return f'<td><div class="bar">{"".join(drawn)}</div></td>'


def _table_row(name: str, placement: Placement, estimate: Estimate, hue: int) -> str:
    """Returns the HTML row that describes one embedding table's placement."""
    _, *texts = table_row_texts(name, placement, estimate)
    cells = (
        f"<td{_alignment_attribute(h)}>{escape(text)}</td>"
        for h, text in zip(TABLE_HEADINGS[1:], texts, strict=True)
    )
    label = f'<td class="name" title="{escape(name)}">{escape(name)}</td>'
    return f"<tr><td>{_draw_cuts(placement, hue)}</td>{label}{''.join(cells)}</tr>"


def _draw_cuts(placement: Placement, hue: int) -> str:
    """Returns a small SVG picture of the table, with its row and column cuts as lines."""
    across = " ".join(f"M{cut / placement.columns:.3f} 0v1" for cut in placement.column_cuts)
    every = -(-len(placement.row_cuts) // 12) or 1  # more lines than these would hide the table
    down = " ".join(f"M0 {cut / placement.rows:.3f}h1" for cut in placement.row_cuts[::every])
    return (
        f'<svg width="44" height="26" viewBox="0 0 1 1" preserveAspectRatio="none" class="h{hue}">'
        f'<path d="{across} {down}" stroke="#1c2330" vector-effect="non-scaling-stroke"/></svg>'
    )


def _alignment_attribute(heading: str) -> str:
    """Returns the HTML attribute that right-aligns a column of numbers, or "" for other columns."""
    return ' class="n"' * (heading in TABLE_NUMBERS)
