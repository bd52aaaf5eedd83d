"""The time that each unit of work takes on a kind of machine: defaults, and files of measured rates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distembed.errors import PlanError
from distembed.files import PathOrUrl
from distembed.planning import json_files
from distembed.planning.validation import amount, errors_about, set_frozen


class Rates(NamedTuple):
    """The seconds that one unit of each kind of work takes."""

    step: float  # a collection's fixed cost: the checks, launches and collectives that every step has
    round: float  # a further collective, with the bookkeeping around it
    shard: float  # the host's work for one shard
    segment: float  # one feature's ids from one rank, at one shard
    moved_id: float  # an id or length that is checked, routed or looked up
    sorted_id: float
    read_byte: float  # of a row picked by id
    written_byte: float  # of a row or its state, read, stepped and written back
    copied_byte: float  # of a buffer that is read or written in order
    intra_node_byte: float
    inter_node_byte: float
    host_byte: float
    ssd_byte: float


@dataclass(frozen=True)
class Calibration:
    """The cost model's rates for a `device` type, and a description of where they were measured or taken."""

    device: str
    source: str
    seconds: Rates

    def __post_init__(self) -> None:
        seconds = self.seconds if isinstance(self.seconds, Mapping) else self.seconds._asdict()
        checked = {name: amount(f"the rate {name}", value, positive=True) for name, value in seconds.items()}
        set_frozen(self, seconds=Rates(**checked), source=str(self.source))
        if self.device not in ("cuda", "cpu"):
            raise PlanError(f"the device is {self.device!r}, expected 'cuda' or 'cpu'")

    def to_dict(self) -> dict[str, object]:
        return {"device": self.device, "source": self.source, "seconds": self.seconds._asdict()}

    def save(self, path: PathOrUrl) -> None:
        json_files.write(path, json_files.dumps("calibration", self.to_dict()))

    @classmethod
    def load(cls, path: PathOrUrl) -> Calibration:
        with (
            errors_about(str(path)),
            json_files.parsing("calibration", json_files.read(path)) as document,
        ):
            return cls(document["device"], document["source"], document["seconds"])


DEFAULTS = {
    "cuda": Calibration(
        "cuda",
        "data-sheet bandwidths (H100 SXM, NVLink, 400 Gb/s network) and assumed overheads; not measured",
        Rates(
            step=5e-4,
            round=5e-5,
            shard=1e-5,
            segment=1e-7,
            moved_id=1e-11,
            sorted_id=2e-10,
            read_byte=1 / 3.35e12,
            written_byte=2 / 3.35e12,
            copied_byte=1 / 3.35e12,
            intra_node_byte=1 / 450e9,
            inter_node_byte=1 / 50e9,
            host_byte=1 / 64e9,
            ssd_byte=1 / 3e9,
        ),
    ),
    "cpu": Calibration(
        "cpu",
        "rough figures for one CPU core a rank and a 10 Gb/s network; not measured on this machine",
        Rates(
            step=3e-3,
            round=5e-4,
            shard=3e-5,
            segment=1e-6,
            moved_id=1e-8,
            sorted_id=1.8e-8,
            read_byte=1 / 40e9,
            written_byte=1 / 3.5e9,
            copied_byte=1 / 7e9,
            intra_node_byte=1 / 1.5e9,
            inter_node_byte=1 / 1e9,
            host_byte=1 / 3e9,
            ssd_byte=1 / 1e9,
        ),
    ),
}
