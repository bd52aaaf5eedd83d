"""`from_torch`, which replaces a model's torch embedding modules with `SingleTable`s that can be sharded."""

import inspect
from collections import defaultdict
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distembed._torch import has_gradient_hooks
from distembed.errors import PlanError
from distembed.modules.calls import pooling_of
from distembed.modules.embedding import Embedding, EmbeddingBag
from distembed.modules.single import SingleTable, mixed_class
from distembed.modules.wrapped import plain_names
from distembed.table.fills import is_plain
from distembed.table.initial import Initial
from distembed.tables import (
    DATA_TYPES,
    Collection,
    EmbeddingBagConfig,
    EmbeddingConfig,
    TableConfig,
    find_collections,
)

Model = TypeVar("Model", bound=nn.Module)
_SETTINGS = {"max_norm": None, "scale_grad_by_freq": False}  # the only values that are supported


def from_torch(model: Model, *, min_rows: int = 0) -> Model:
    """Replaces a model's `nn.Embedding` and `nn.EmbeddingBag` modules with tables that `shard` can spread.

    Calls, parameters, the modules' hooks and `state_dict` keys stay, and nothing is copied. A table's name is
    its path with `_` for `.`. Modules that share a weight become one table, named after the first. A subclass
    keeps its methods, as long as its `forward` looks rows up with `super().forward`.

    Args:
        model: Changed in place. It may be on the meta device, where its tables then stay.
        min_rows: Smaller modules are left as they are, and train with the dense part.

    Returns:
        The model, or its replacement if it is itself such a module, whose table is then named `embedding`.

    Raises:
        ValueError: Something cannot be kept, such as a weight that is tied to a linear layer, `max_norm`, or
            `mode="max"`. The model is then as it was.

    Example:
        >>> plain = torch.nn.Sequential(torch.nn.Embedding(50_000, 16), torch.nn.Linear(16, 1))
        >>> sharded = de.shard(de.from_torch(plain, min_rows=10_000), device="cpu")
        >>> sharded(torch.tensor([7, 42])).shape
        torch.Size([2, 1])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(min_rows, bool) or not hasattr(min_rows, "__index__") or min_rows < 0:
        raise ValueError(f"min_rows is {min_rows!r}, expected a number of rows from 0 up")
    found = _modules_to_convert(model, min_rows)
    for module, path in found.items():
        if reason := _why_unsupported(module) or _why_subclass_unsupported(module):
            raise _conversion_error(path, module, reason)
    if tie := _find_tied_weight(model, set(found)):
        raise _conversion_error(found[tie[0]], *tie)
    names = _table_names(model, found)
    configs = {module: _config_of(module, names[module.weight]) for module in found}
    # Only tables without values take from torch's generator, so that dropout and shuffling stay as they were.
    with torch.random.fork_rng([], enabled=not any(module.weight.is_meta for module in found)):
        seed = int(torch.randint(2**62, (), device="cpu"))
    replacements = {module: _convert(module, config, seed) for module, config in configs.items()}
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = replacements.get(child, child)
    return replacements.get(model, model)  # type: ignore[return-value]


def check_single_tables(model: nn.Module) -> None:
    """Raises `PlanError` if a `SingleTable` has gained what `from_torch` refuses, such as a tied weight."""
    modules = dict(model.named_modules())
    paths = {module: path for path, module in modules.items() if isinstance(module, SingleTable)}
    reasons: list[Any] = [(module, reason) for module in paths if (reason := _why_unsupported(module))]
    if paths and not reasons:
        tables = {table for each in find_collections(model).values() for table in each.tables.values()}  # type: ignore[operator]
        reasons = [_find_tied_weight(model, tables)]
    for module, reason in filter(None, reasons):
        raise PlanError(f"cannot shard {paths.get(module) or 'the table'}: {reason}")


def _modules_to_convert(model: nn.Module, min_rows: int) -> dict[Any, str]:
    """Returns the modules to replace, each with its first path."""
    ours: set[nn.Module] = set()
    for path, module in model.named_modules():
        if any(isinstance(each, Collection) for each in (module, getattr(module, "served_table", None))):
            ours.update(module.modules())
        elif type(module).__module__.startswith("torchrec.modules.embedding_modules"):
            raise ValueError(f"{path or 'the model'} is TorchRec's; call distembed.from_torchrec first")
    return {
        module: path
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module not in ours
        and module.weight.shape[0] >= min_rows
    }


def _conversion_error(path: str, module: Any, reason: str) -> ValueError:
    """Returns the error for a module that cannot be converted, with advice on leaving it out."""
    return ValueError(
        f"cannot convert {path or 'the model'}: {reason}. To leave it as it is, pass "
        f"min_rows={module.weight.shape[0] + 1}"
    )


def _why_unsupported(module: Any) -> str | None:
    """Returns the reason why a module's settings or weight cannot be converted, or None if they can."""
    weight = module._parameters.get("weight")
    for setting, default in _SETTINGS.items():
        if (value := getattr(module, setting)) != default:
            return f"{setting}={value!r} is not supported"
    if getattr(module, "mode", None) == "max":
        return 'mode="max" is not supported, only "sum" and "mean"'
    if weight is None:
        return "its weight is computed, as by a parametrisation or pruning"
    if not is_plain(weight):
        return f"its weight is a {type(weight).__name__}; convert the model before it is wrapped or quantised"
    if weight.dtype not in DATA_TYPES:
        return f"its weight is {weight.dtype}, expected float32, bfloat16 or float16"
    if has_gradient_hooks(weight):
        return (
            "its weight has a hook, but a sharded table has no dense gradient to give that; remove it, and "
            "register one on the module's output instead"
        )
    if not weight.numel() and not isinstance(module, SingleTable):
        return f"its weight has shape {tuple(weight.shape)}"
    if others := [*(module._parameters.keys() - {"weight"}), *module._modules]:
        return f"it holds {others[0]!r} beside its weight; move that to a module of its own"
    if "forward" in vars(module) and not isinstance(module, SingleTable):
        return "its forward has been replaced, as by Accelerate's hooks; convert the model before that"
    return None


def _why_subclass_unsupported(module: nn.Module) -> str | None:
    """Returns why a user's subclass of a torch embedding module cannot become a table, or None."""
    base, ours = _torch_and_replacement_classes(module)
    own = type(module).__mro__[: type(module).__mro__.index(base)]
    for kind in own:
        code = getattr(inspect.unwrap(vars(kind).get("forward", print)), "__code__", None)
        if "forward" in vars(kind) and not {"super", "forward"} <= set(getattr(code, "co_names", ())):
            return f"{kind.__name__}.forward does not look its rows up with super().forward"
    used = {*vars(module), *module._buffers, *chain.from_iterable(map(vars, own))}
    taken = {*dir(ours), *vars(Embedding(1, 1, name="t", device="meta", seed=0)), "served_table"}
    torchs = {*dir(base), *vars(base(1, 1, device="meta")), "__abstractmethods__", "_abc_impl"}
    if clashes := [name for name in used & taken - torchs if not name.startswith("__")]:
        return f"a table needs the name of its attribute {min(clashes)!r}; rename that"
    return None


def _torch_and_replacement_classes(module: nn.Module) -> tuple[Any, Any]:
    """Returns the module's torch base class, and the class of ours that replaces that."""
    return (nn.Embedding, Embedding) if isinstance(module, nn.Embedding) else (nn.EmbeddingBag, EmbeddingBag)


def _find_tied_weight(model: nn.Module, tables: set[Any]) -> tuple[Any, str] | None:
    """Returns one of `tables` whose weight shares memory with another tensor, and a message; or None.

    After `shard`, that other tensor would keep the old values.
    """
    holders = defaultdict(list)
    for path, module in model.named_modules():
        for name, value in {**vars(module), **module._buffers, **module._parameters}.items():
            if is_plain(value) and value.dim():
                is_table = module in tables and name == "weight"
                holders[_storage_of(value)].append((f"{path}.{name}".lstrip("."), value, is_table))
    for module in (each for each in model.modules() if each in tables):
        for where, value, is_table in holders[_storage_of(module.weight)]:
            if not (is_table and value is module.weight) and _overlap(value, module.weight):
                return module, f"its weight is tied to {where}, which needs all its rows; untie them"
    return None


def _storage_of(tensor: Any) -> object:
    """Returns a dense tensor's storage, or None."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _overlap(first: Any, second: Any) -> bool:
    """Whether two tensors of one storage overlap. The weights of a memory-mapped file may share a storage."""

    def byte_range(tensor: Any) -> tuple[int, int]:
        reach = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + reach) * tensor.itemsize

    starts, stops = zip(byte_range(first), byte_range(second), strict=True)
    return max(starts) < min(stops)


def _table_names(model: nn.Module, paths: dict[Any, str]) -> dict[Tensor, str]:
    """Names each table after its module's path, by weight. Raises `ValueError` if two names clash."""
    plain, names = plain_names(model), {}
    owners = {each.name: path for path, one in find_collections(model).items() for each in one.configs}
    for module, path in paths.items():
        if module.weight not in names:
            names[module.weight] = name = plain(path).replace(".", "_") or "embedding"
            if owners.setdefault(name, path) != path:
                reason = f"its table would be named {name!r}, as one of {owners[name]} is; rename either"
                raise _conversion_error(path, module, reason)
    return names


def _config_of(module: Any, name: str) -> TableConfig:
    """Returns the table config that matches an `nn.Embedding` or `nn.EmbeddingBag`."""
    (rows, width), data_type = module.weight.shape, DATA_TYPES[module.weight.dtype]
    if isinstance(module, nn.Embedding):
        return EmbeddingConfig(rows, width, name, data_type, weight_init_std=1.0)
    pooling = pooling_of(module.mode, module.padding_idx)
    return EmbeddingBagConfig(rows, width, name, data_type, pooling=pooling, weight_init_std=1.0)


def _convert(module: Any, config: TableConfig, seed: int) -> SingleTable:
    """Returns a `SingleTable` that shares a torch module's attributes and weight."""
    base, ours = _torch_and_replacement_classes(module)
    kind = ours if module.__class__ is base else mixed_class(module.__class__, ours)
    table = kind.__new__(kind)
    vars(table).update(nn.Module.__getstate__(module))
    table.init_as_table(config, Initial.of(config, seed))
    table.record_init_calls()
    return table
