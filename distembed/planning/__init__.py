"""Where each table's rows and columns go. A plan is data: making one needs no device and no process group."""

from distembed.planning.placement import SSD, Grid, Host, Placement, Shard
from distembed.planning.planner import plan
from distembed.planning.plans import Plan
from distembed.planning.topology import Topology

__all__ = ["SSD", "Grid", "Host", "Placement", "Plan", "Shard", "Topology", "plan"]
