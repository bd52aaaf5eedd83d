"""Writes the `why` column of a plan's report, by comparing each table's sharding with its alternatives. A
*member* is a table of a *unit*, the tables that are placed together. `choice` indexes `candidates.options`.
"""

from __future__ import annotations

import numpy as np

from distembed.planning.candidates import DEVICE_MEMORY, REPLICATE, TIMES, Candidates
from distembed.planning.constraints import Member
from distembed.planning.formatting import duration, percent, size, spans
from distembed.planning.packing import Packing
from distembed.planning.placement import SSD, Grid
from distembed.planning.search import balanced_seconds


def explain_placement(packing: Packing, unit: int, member: Member) -> str:
    """Explains in words why the table `member` got its sharding, strategy and storage."""
    candidates, choice = packing.candidate_sets[unit], packing.choices[unit]
    option = candidates.options[choice]
    parts = [_explain_shape(candidates, choice, packing)]
    if candidates.unit.ranks is not None:
        parts.append(f"limited to ranks {spans(candidates.unit.ranks)}")
    if others := [other.name for other in candidates.unit.members if other is not member]:
        parts.append(f"kept with {', '.join(others[:3])}{', ...' * (len(others) > 3)}")
    if option.balance != "rows" and member.demand.table.skew:
        parts.append(f"row cuts even out the sampled {option.balance}")
    elif (
        option.shape.row_blocks > 1
        and not member.demand.table.skew
        and not isinstance(candidates.unit.sharding, Grid)
    ):
        parts.append("equal row ranges, as no ids were sampled")
    if option is not REPLICATE and candidates.group.world_size > 1:
        parts.append(_explain_strategy(candidates, choice, member))
    if member.spilled:
        tier = "SSD" if isinstance(member.storage, SSD) else "host memory"
        parts.append(f"in {tier} because the devices cannot hold it beside the tables with more ids per byte")
    elif (
        member.storage
        and (needed := candidates.max_rows_per_step(member, choice)) > member.storage.cache_rows
    ):
        parts.append(f"WARNING: a step may need about {needed:,.0f} rows, more than the cache holds")
    return "; ".join(parts)


def _explain_shape(candidates: Candidates, choice: int, packing: Packing) -> str:
    """Explains in words why a table is whole, cut or replicated under the option `choice`."""
    given, option, group = candidates.unit.sharding, candidates.options[choice], candidates.group
    if given is not None:
        return "grid as given" if isinstance(given, Grid) else f"{given} as asked"
    if group.world_size == 1 and option is not REPLICATE:
        return "there is one rank" if group.replicas == 1 else "a group has one rank"
    price = balanced_seconds(candidates.total, group)
    wholes = [
        position for position, other in enumerate(candidates.options) if other.shape.kind == "table_wise"
    ]
    whole = min(wholes, key=lambda position: price[position])
    if option is REPLICATE:
        owner = "a single owner" if group.replicas == 1 else "one owner in each group"
        return (
            f"a copy costs each rank {duration(candidates.heaviest[choice, TIMES].sum())} a step, against "
            f"{duration(candidates.heaviest[whole, TIMES].sum())} for {owner}"
        )
    share = candidates.heaviest[whole, TIMES].sum() / max(packing.loads[:, TIMES].sum(1).mean(), 1e-15)
    memory = candidates.heaviest[wholes, DEVICE_MEMORY].min()
    if option.shape.kind == "table_wise":
        return f"fits whole, with {percent(share)} of a mean rank's work"
    if memory > packing.room:
        return f"whole it needs {size(memory)}, and a device has room for {size(packing.room)}"
    if share < 1 and memory > packing.room - packing.loads[:, DEVICE_MEMORY].min():
        return f"cut so that its {size(memory)} packs beside the other tables"
    return f"cut to even out the ranks: whole it is {percent(share)} of a mean rank's work"


def _explain_strategy(candidates: Candidates, choice: int, member: Member) -> str:
    """Explains in words why a table got its strategy for returning pooled results, against the next best."""
    option = candidates.options[choice]
    if member.strategy:
        return f"{member.strategy} as asked"
    if not member.demand.table.pooled:
        return "sequences always gather"
    rivals = [
        position
        for position, other in enumerate(candidates.options)
        if (other.shape, other.balance) == (option.shape, option.balance) and position != choice
    ]
    price = balanced_seconds(candidates.total, candidates.group)
    rival = rivals[int(np.argmin(price[rivals]))]
    other_strategy = candidates.options[rival].strategy
    if price[rival] <= price[choice]:
        return f"{other_strategy} is cheaper alone, but {option.strategy} suits the whole plan"
    part = percent(price[choice] / price[rival])
    return f"{option.strategy} takes {part} of the time of {other_strategy}"
