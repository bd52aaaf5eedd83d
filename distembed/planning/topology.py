"""The machines that a plan is made for."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist

from distembed.comm import startup
from distembed.errors import PlanError
from distembed.files import PathOrUrl
from distembed.planning.placement import checked_ssd_directory
from distembed.planning.rates import DEFAULTS, Calibration, Rates
from distembed.planning.validation import amount, integer, set_frozen
from distembed_kernels.accelerator import default_accelerator

LINKS = ("intra_node", "inter_node", "host", "ssd")
MAX_WORLD_SIZE = 1 << 17  # planning takes time and memory for every rank


@dataclass(frozen=True, init=False)
class Topology:
    """Describes the machines of a job: ranks with one device each, grouped into nodes.

    Sizes are in bytes, and bandwidths in bytes a second for one rank in one direction. To change a topology,
    use `dataclasses.replace`.

    Args:
        world_size: The number of ranks, at most 131,072.
        local_world_size: The ranks on each node, in rank order. The default is all.
        device_memory: The memory of each rank's device. The default is no limit.
        reserve: What to keep free on each device. The default is four times the dense parameters, for their
            gradients and two moments, plus a tenth of the device, for activations and the allocator.
        host_memory: The memory of each node. With it, the planner may move tables there.
        ssd_directory: With it, the planner may move tables there when host memory is full too.
        device: `"cuda"`, which stands for any GPU, or `"cpu"`. It picks the default rates. The default is the
            calibration's device, or else a GPU.
        calibration: A file of measured rates, from `distembed plan --calibrate`.
        intra_node_bandwidth: Between the ranks of a node. It overrides the rates, as the next three do.
        inter_node_bandwidth: Between nodes.
        host_bandwidth: Between host memory and a device.
        ssd_bandwidth: To and from the SSD.

    Raises:
        PlanError: A value is out of range.

    Example:
        >>> de.Topology(world_size=16, local_world_size=8, device_memory=80 * 2**30).nodes
        2
    """

    world_size: int
    local_world_size: int
    device_memory: int | None
    _: KW_ONLY
    reserve: int | None
    host_memory: int | None
    ssd_directory: str | None
    device: str
    calibration: Calibration | None
    intra_node_bandwidth: float | None
    inter_node_bandwidth: float | None
    host_bandwidth: float | None
    ssd_bandwidth: float | None

    def __init__(
        self,
        world_size: int,
        local_world_size: int | None = None,
        device_memory: float | None = None,
        *,
        reserve: float | None = None,
        host_memory: float | None = None,
        ssd_directory: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        calibration: Calibration | PathOrUrl | None = None,
        intra_node_bandwidth: float | None = None,
        inter_node_bandwidth: float | None = None,
        host_bandwidth: float | None = None,
        ssd_bandwidth: float | None = None,
    ) -> None:
        world = integer("world_size", world_size, 1)
        if world > MAX_WORLD_SIZE:
            raise PlanError(f"world_size is {world:,}, over the limit of {MAX_WORLD_SIZE:,} ranks")
        local = world if local_world_size is None else integer("local_world_size", local_world_size, 1)
        set_frozen(self, world_size=world, local_world_size=min(local, world))
        for name, size in (
            ("device_memory", device_memory),
            ("reserve", reserve),
            ("host_memory", host_memory),
        ):
            set_frozen(self, **{name: None if size is None else int(amount(name, size))})
        bandwidths = intra_node_bandwidth, inter_node_bandwidth, host_bandwidth, ssd_bandwidth
        for link, speed in zip(LINKS, bandwidths, strict=True):
            name = f"{link}_bandwidth"
            set_frozen(self, **{name: None if speed is None else amount(name, speed, positive=True)})
        if calibration is not None and not isinstance(calibration, Calibration):
            calibration = Calibration.load(calibration)
        kind = str(device or (calibration.device if calibration else "cuda")).partition(":")[0]
        if kind not in DEFAULTS and _is_gpu(kind):
            kind = "cuda"
        if kind not in DEFAULTS:
            raise PlanError(f"the device is {kind!r}, expected 'cuda' or 'cpu'")
        if calibration and calibration.device != kind:
            raise PlanError(f"the calibration was made on {calibration.device}, expected one made on {kind}")
        directory = None if ssd_directory is None else checked_ssd_directory(ssd_directory)
        set_frozen(self, device=kind, calibration=calibration, ssd_directory=directory)

    @classmethod
    def detect(
        cls, group: dist.ProcessGroup | None = None, device: torch.device | str | None = None
    ) -> Topology:
        """Returns the topology of the running job, or of the one that torchrun's variables announce.

        It reads the GPU's size, and the host's memory within its cgroup limit. CPU ranks share their host's
        memory equally. It runs no collective.
        """
        group = startup.group_or_default(group)
        world = _int_from_environment("WORLD_SIZE", 1) if group is None else group.size()
        ranks_on_host = _int_from_environment("LOCAL_WORLD_SIZE", world)
        device = torch.device(device or default_accelerator() or "cpu")
        local = _ranks_per_node(group, ranks_on_host)
        if not _is_gpu(device.type):  # the host's memory is the devices' memory, and all its ranks share it
            return cls(world, local, host_memory() // ranks_on_host, device="cpu")
        module, index = torch.get_device_module(device), device.index
        if index is None:
            _int_from_environment("LOCAL_RANK", 0, 0)  # names a bad value
            index = startup.own_device_index(device, group) % module.device_count()
        memory = module.get_device_properties(index).total_memory
        return cls(world, local, memory, host_memory=host_memory() * local // ranks_on_host, device="cuda")

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return -(-self.world_size // self.local_world_size)

    @property
    def capacity(self) -> float:
        """Each device's bytes, or infinity if there is no limit."""
        return math.inf if self.device_memory is None else self.device_memory

    @cached_property
    def rates(self) -> Rates:
        """The seconds that each unit of work takes, as calibrated or by default."""
        given = {f"{link}_byte": 1 / speed for link in LINKS if (speed := getattr(self, f"{link}_bandwidth"))}
        return (self.calibration or DEFAULTS[self.device]).seconds._replace(**given)

    @property
    def rates_source(self) -> str:
        """Where the rates come from, in words for a report."""
        given = [link.replace("_", "-") for link in LINKS if getattr(self, f"{link}_bandwidth")]
        source = (self.calibration or DEFAULTS[self.device]).source
        return f"{source}; {', '.join(given)} bandwidth as given" if given else source


def _is_gpu(device_type: str) -> bool:
    return device_type == "cuda" or device_type == getattr(default_accelerator(), "type", None)


def _int_from_environment(name: str, default: int, minimum: int = 1) -> int:
    """Reads an integer variable, or `default` if it is unset. One below `minimum` raises `PlanError`."""
    text = os.environ.get(name, "").strip()
    return integer(name, int(text) if text.isdecimal() else text, minimum) if text else default


def _ranks_per_node(group: dist.ProcessGroup | None, ranks_on_host: int) -> int:
    """Returns how many of `group`'s ranks are on its first rank's node, given the job's ranks per node."""
    if not isinstance(group, dist.ProcessGroup) or not dist.is_initialized():
        return ranks_on_host
    if group.size() == dist.get_world_size():
        return ranks_on_host
    try:
        ranks = dist.get_process_group_ranks(group)
    except KeyError:  # a group built by hand, which torch keeps no list of ranks for
        return ranks_on_host
    return sum(rank // ranks_on_host == ranks[0] // ranks_on_host for rank in ranks)


def host_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the cgroup limit if that is less. Tests change `root`."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the memory limits in bytes of this process's cgroup and its parents, in v1 or v2."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):  # a parent's limit binds its children
            if (limit := _read_or_empty(mount / folder / name).strip()).isdecimal():
                yield int(limit)


def _read_or_empty(path: Path) -> str:
    """Returns a file's text, or "" if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
