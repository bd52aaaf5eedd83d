"""Builds the inference copy of a model from its encoded tables."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distembed.inference.bank import Bank
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoded import EncodedTable
from distembed.planning import Grid
from distembed.tables import Collection, find_collections

WHOLE = Grid((), (), ((0,),))


def collections_by_table(model: nn.Module) -> dict[str, list[Collection]]:
    """Each table's collections: several where it is tied."""
    users = defaultdict(list)
    for collection in find_collections(model).values():
        for config in collection.configs:
            users[config.name].append(collection)
    return dict(users)


def _sort_into_banks(
    tables: Sequence[EncodedTable], users: Mapping[str, list[Collection]]
) -> list[list[EncodedTable]]:
    """A bank's tables serve the same collections, so a tied table is stored once. A remap gives each id one
    row, so pruned tables that read the same key go to different banks."""
    banks: list[tuple[tuple, set[str], list[EncodedTable]]] = []
    for table in tables:
        name, pruned = table.config.name, table.kept is not None
        kind = users[name], pruned, table.hashed
        configs = [config for user in users[name] for config in user.configs if config.name == name]
        keys = {key for config in configs for key in config.feature_names} if pruned else set()
        bank = next((bank for bank in banks if bank[0] == kind and not bank[1] & keys), None)
        if bank is None:
            banks.append(bank := (kind, set(), []))
        bank[1].update(keys)
        bank[2].append(table)
    return [members for _, _, members in banks]


def pack_collections(
    model: nn.Module,
    tables: Sequence[EncodedTable],
    grids: Mapping[str, Grid],
    devices: Sequence[torch.device],
) -> dict[nn.Module, nn.Module]:
    """The replacement of each collection that holds `tables`."""
    users, banks = collections_by_table(model), defaultdict(list)
    for members in _sort_into_banks(tables, users):
        bank = Bank(members, grids, devices)
        for collection in users[members[0].config.name]:
            banks[collection].append(bank)
    return {collection: QuantizedCollection(collection, mine, devices) for collection, mine in banks.items()}


def copy_with(
    model: nn.Module, replacements: Mapping[nn.Module, nn.Module], device: torch.device | None = None
) -> nn.Module:
    """A frozen copy in evaluation mode, out of any DDP wrapper. The replacements go in as they are; the rest
    goes to `device`, if one is given."""
    memo = {id(old): new for old, new in replacements.items()}
    for module in reversed(list(model.modules())):
        if isinstance(module, DistributedDataParallel):
            memo[id(module)] = copy.deepcopy(module.module, memo)
    result = copy.deepcopy(model, memo).eval().requires_grad_(False)
    if device is not None:
        placed = {module for new in replacements.values() for module in new.modules()}
        moved: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied
        for module in result.modules():
            if module not in placed:
                module._apply(lambda tensor: moved.setdefault(tensor, tensor.to(device)), recurse=False)
    return result
