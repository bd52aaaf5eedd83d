"""Says why a unit got its option, by comparing it with the ones it did not get."""

from __future__ import annotations

import numpy as np

from distembed.planning import words
from distembed.planning.constraints import Member
from distembed.planning.menu import DEVICE, REPLICATE, TIMES, Menu
from distembed.planning.packing import Packing
from distembed.planning.placement import SSD, Grid
from distembed.planning.search import mean_seconds


def reason(packing: Packing, unit: int, member: Member) -> str:
    menu, choice = packing.menus[unit], packing.choices[unit]
    option = menu.options[choice]
    parts = [_why_shape(menu, choice, packing)]
    if menu.unit.ranks is not None:
        parts.append(f"limited to ranks {words.spans(menu.unit.ranks)}")
    if others := [other.name for other in menu.unit.members if other is not member]:
        parts.append(f"kept with {', '.join(others[:3])}{', ...' * (len(others) > 3)}")
    if option.balance != "rows" and member.demand.table.skew:
        parts.append(f"row cuts even out the sampled {option.balance}")
    elif option.shape.high > 1 and not member.demand.table.skew and not isinstance(menu.unit.sharding, Grid):
        parts.append("equal row ranges, as no ids were sampled")
    if option is not REPLICATE and menu.topology.world_size > 1:
        parts.append(_why_strategy(menu, choice, member))
    if member.spilled:
        place = "SSD" if isinstance(member.storage, SSD) else "host memory"
        parts.append(
            f"in {place} because the devices cannot hold it beside the tables with more ids per byte"
        )
    elif member.storage and (needed := menu.rows_per_step(member, choice)) > member.storage.cache_rows:
        parts.append(f"WARNING: a step may need about {needed:,.0f} rows, more than the cache holds")
    return "; ".join(parts)


def _why_shape(menu: Menu, choice: int, packing: Packing) -> str:
    given, option, topology = menu.unit.sharding, menu.options[choice], menu.topology
    if given is not None:
        return "grid as given" if isinstance(given, Grid) else f"{given} as asked"
    if topology.world_size == 1:
        return "there is one rank"
    price = mean_seconds(menu.total, topology)
    wholes = [place for place, other in enumerate(menu.options) if other.shape.kind == "table_wise"]
    whole = min(wholes, key=lambda place: price[place])
    if option is REPLICATE:
        return (
            f"a copy costs each rank {words.duration(menu.worst[choice, TIMES].sum())} a step, against "
            f"{words.duration(menu.worst[whole, TIMES].sum())} for a single owner"
        )
    share = menu.worst[whole, TIMES].sum() / max(packing.loads[:, TIMES].sum(1).mean(), 1e-15)
    memory = menu.worst[wholes, DEVICE].min()
    if option.shape.kind == "table_wise":
        return f"fits whole, with {words.percent(share)} of a mean rank's work"
    if memory > packing.room:
        return f"whole it needs {words.size(memory)}, and a device has room for {words.size(packing.room)}"
    if share < 1 and memory > packing.room - packing.loads[:, DEVICE].min():
        return f"cut so that its {words.size(memory)} packs beside the other tables"
    return f"cut to even out the ranks: whole it is {words.percent(share)} of a mean rank's work"


def _why_strategy(menu: Menu, choice: int, member: Member) -> str:
    option = menu.options[choice]
    if member.strategy:
        return f"{member.strategy} as asked"
    if not member.demand.table.pooled:
        return "sequences always gather"
    rivals = [
        place
        for place, other in enumerate(menu.options)
        if (other.shape, other.balance) == (option.shape, option.balance) and place != choice
    ]
    price = mean_seconds(menu.total, menu.topology)
    rival = rivals[int(np.argmin(price[rivals]))]
    if price[rival] <= price[choice]:
        return f"{menu.options[rival].strategy} is cheaper alone, but {option.strategy} suits the whole plan"
    part = words.percent(price[choice] / price[rival])
    return f"{option.strategy} takes {part} of the time of {menu.options[rival].strategy}"
