"""Keeps a table's optimizer state apart from that of a torch optimizer which also lists the table's
*placeholder*, the empty parameter that stands for its `weight`.

`torch.optim.Adam(model.parameters())` lists the tables' placeholders too. torch's `get_state_dict` and
`set_state_dict` file state and settings by parameter name, so they would mix the two optimizers' up.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distembed._torch import distributed_state_dict_call, state_dict_hooks


def watch_dense_optimizer(optimizer: Optimizer) -> None:
    """Adds hooks that keep tables out of a torch optimizer's distributed state dict, once."""
    if _leave_out_tables not in state_dict_hooks(optimizer)[1]:
        optimizer.register_state_dict_post_hook(_leave_out_tables)
        optimizer.register_load_state_dict_pre_hook(_drop_table_entries)


def own_groups(groups: list[dict[str, Any]], for_tables: bool) -> list[dict[str, Any]]:
    """Returns the parameter `groups` being loaded, each with the settings that the same optimizer saved.

    torch's `set_state_dict` matches saved groups by parameter name, so it merges those of the table optimizer
    and the dense one. This undoes that; `for_tables` says which is loading. Other loads get `groups`
    unchanged.
    """
    call = distributed_state_dict_call()
    if call is None or "param_groups" not in call.loading:
        return groups
    saved = [each for each in call.loading["param_groups"] if ("tables" in each) == for_tables]

    def with_saved_settings(group: dict[str, Any]) -> dict[str, Any]:
        """Returns `group` with the settings of the saved group that shares most parameters with it."""
        names = set(group["params"])
        best = max(saved, key=lambda each: len(names.intersection(each["params"])), default=group)
        return {**best, "params": group["params"]} if names.intersection(best["params"]) else group

    return list(map(with_saved_settings, groups))


def _placeholder_keys(optimizer: Optimizer, groups: list[dict[str, Any]]) -> dict[Any, Tensor]:
    """Returns the optimizer's placeholders, under their keys in the saved `groups`."""
    pairs = zip(groups, optimizer.param_groups, strict=False)
    named = (each for saved, live in pairs for each in zip(saved["params"], live["params"], strict=False))
    return {key: parameter for key, parameter in named if hasattr(parameter, "placeholder")}


def _leave_out_tables(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Removes the tables from a dense optimizer's state, while `get_state_dict` collects it."""
    if (call := distributed_state_dict_call()) is None:
        return
    for key, placeholder in _placeholder_keys(optimizer, state_dict["param_groups"]).items():
        table = placeholder.table  # type: ignore[attr-defined]
        if not table.set.assigned & table.bit:
            continue
        if call.flattens:
            raise RuntimeError(
                f"flatten_optimizer_state_dict keeps one optimizer's settings for each parameter, but both "
                f"{type(optimizer).__name__} and the tables' optimizer hold table {table.name!r}; "
                f"give {type(optimizer).__name__} only the parameters whose numel() is not 0"
            )
        state_dict["state"].pop(key, None)


def _drop_table_entries(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """A dense optimizer's `load_state_dict` pre-hook, which removes the tables' state and settings.

    It acts only during torch.distributed.checkpoint's `set_state_dict`.
    """
    if distributed_state_dict_call() is None:
        return
    state_dict["param_groups"] = own_groups(state_dict["param_groups"], for_tables=False)
    state = state_dict["state"] = dict(state_dict["state"])
    for key, placeholder in _placeholder_keys(optimizer, state_dict["param_groups"]).items():
        state.pop(key, None)
        if placeholder in optimizer.state:  # Adagrad makes state for every parameter, and expects it
            state[key] = optimizer.state[placeholder]
