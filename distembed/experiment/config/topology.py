"""The `topology:` section: another cluster to plan for, or what the planner cannot detect about this one."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from distembed.experiment.errors import ConfigError
from distembed.planning import Topology

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i)?)?b?(?:/s)?", re.IGNORECASE)


@dataclass
class TopologyConfig:
    """The arguments of `Topology`. Sizes and bandwidths take units, as in `80GiB` and `50GB/s`."""

    world_size: int | None = None  # set, the section describes another cluster, which only `plan` reads
    local_world_size: int | None = None
    device: str | None = None
    device_memory: str | None = None
    host_memory: str | None = None
    reserve: str | None = None
    ssd_directory: str | None = None
    intra_node_bandwidth: str | None = None
    inter_node_bandwidth: str | None = None
    host_bandwidth: str | None = None
    ssd_bandwidth: str | None = None

    def described(self, calibration: str | None) -> Topology | None:
        return None if self.world_size is None else Topology(**self._given(), calibration=calibration)

    def amend(self, detected: Topology) -> Topology:
        """The running job's topology, with the keys of this section unless they describe another cluster."""
        return replace(detected, **self._given()) if self.world_size is None else detected

    def _given(self) -> dict[str, Any]:
        return {
            key: _bytes(key, value) if key.endswith(("memory", "reserve", "bandwidth")) else value
            for key, value in asdict(self).items()
            if value is not None
        }


def _bytes(key: str, text: str) -> float:
    match, speed = _SIZE.fullmatch(text.strip()), key.endswith("bandwidth")
    if not match or (speed and "b" in text):  # Gb/s would be bits
        raise ConfigError(
            f"topology.{key} is {text!r}, expected bytes, as in {'50GB/s' if speed else '80GiB'}"
        )
    number, prefix, binary = match.groups()
    return float(number.replace("_", "")) * (1024 if binary else 1000) ** " kmgt".index(
        (prefix or " ").lower()
    )
