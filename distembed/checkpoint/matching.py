"""For `load(strict=False)`: what the model and the checkpoint do not have in common."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from distembed.checkpoint.manifest import Json
from distembed.checkpoint.model_state import ModelState
from distembed.checkpoint.reader import CheckpointReader


@dataclass
class Unmatched:
    """The tables and dense entries, of either side, that a load leaves out. A strict load has none."""

    tables: set[str] = field(default_factory=set)
    dense: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # for the warning

    def has_parameter(self, name: str) -> bool:
        """`name` is one of `ModelState.parameters`."""
        return name in self.dense or (name.startswith("tables/") and name[len("tables/") :] in self.tables)


def is_fixed(name: str, value: Any) -> bool:
    """Whether a dense entry is a parameter or buffer, whose shape the model fixes."""
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def find_unmatched(reader: CheckpointReader, model_state: ModelState, nodes: dict[str, Json]) -> Unmatched:
    """`nodes` holds the saved form of the dense entries that both sides have."""
    found = Unmatched()
    sides: list[tuple[str, set[str], dict[str, Any], dict[str, Any]]] = [
        ("table", found.tables, model_state.tables, reader.tables),
        ("entry", found.dense, model_state.dense, reader.manifest.dense),
    ]
    for noun, names, own, saved in sides:
        names |= own.keys() ^ saved.keys()
        found.notes += [f"{noun} {name!r} is new and stays as built" for name in own if name not in saved]
        found.notes += [f"{noun} {name!r} is not in the model" for name in saved if name not in own]
    for name, node in nodes.items():
        value = model_state.dense[name]
        is_tensor = isinstance(node, dict) and "tensor" in node
        if is_tensor and is_fixed(name, value) and not nn.parameter.is_lazy(value):
            shape, own_shape = reader.dense_array(node["tensor"]).shape, tuple(value.shape)
            if shape != own_shape:
                found.dense.add(name)
                found.notes.append(f"entry {name!r} was {shape}, is now {own_shape} and stays as built")
    return found
