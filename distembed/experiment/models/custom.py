"""A user's own model class, named `module:Class` or `file.py:Class`."""

import inspect
import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from distembed.experiment.errors import ConfigError
from distembed.tables import EmbeddingBagConfig, find_collections


def build_custom(
    name: str, tables: list[EmbeddingBagConfig], dense_features: int, options: dict[str, Any]
) -> nn.Module:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ConfigError(f"model.name is {name!r}, expected dlrm, dcn, module:Class or file.py:Class")
    build = getattr(_import(source), attribute, None)
    if not callable(build):
        raise ConfigError(f"model.name: {source} has no class {attribute!r}")
    try:
        inspect.signature(build).bind(tables, dense_features, **options)
    except TypeError as error:
        raise ConfigError(f"{name} must take (tables, dense_features, **model.options): {error}") from None
    model = build(tables, dense_features, **options)
    if not isinstance(model, nn.Module) or not find_collections(model):
        raise ConfigError(f"{name} must be an nn.Module that holds a distembed embedding collection")
    return model


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # as under `python -m distembed`
        try:
            return import_module(source)
        except ModuleNotFoundError as error:
            raise ConfigError(f"model.name: cannot import {source}: {error}") from None
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"model.name: {source} does not exist")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    spec = spec_from_file_location(f"distembed_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
