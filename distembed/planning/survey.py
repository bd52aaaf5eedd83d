"""Reads a workload off a model, the user's figures and sample batches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from distembed.errors import InputError, PlanError
from distembed.jagged import is_batch
from distembed.planning.checks import amount, known
from distembed.planning.skew import Skew
from distembed.planning.workload import Table, Use, Workload
from distembed.tables import TableConfig, find_collections
from distembed_kernels.update.rules import NEEDS, ROWWISE_ADAGRAD


def survey(
    model: nn.Module,
    batch_size: int,
    ids_per_sample: Mapping[str, float],
    samples: Iterable[Any] | None,
    optimizer: Any,
    index_dtype: torch.dtype,
    comm_dtype: torch.dtype | None,
) -> Workload:
    if not isinstance(model, nn.Module):
        raise PlanError(
            f"the model is a {type(model).__name__}, expected an nn.Module that holds collections"
        )
    collections = list(find_collections(model).values())
    readers = defaultdict(list)
    for number, collection in enumerate(collections):
        for config in collection.configs:
            readers[config.name].append((number, config))
    if not readers:
        raise PlanError(
            "the model holds no distembed EmbeddingBagCollection or EmbeddingCollection; "
            "convert TorchRec's with distembed.from_torchrec"
        )
    if index_dtype not in (torch.int32, torch.int64):
        raise PlanError(f"index_dtype is {index_dtype!r}, expected torch.int32 or torch.int64")
    if comm_dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise PlanError(f"comm_dtype is {comm_dtype!r}, expected None, torch.float16 or torch.bfloat16")
    rule = ROWWISE_ADAGRAD if optimizer is None else getattr(optimizer, "rule", None)
    if not isinstance(rule, int) or rule not in NEEDS:
        raise PlanError(f"the optimizer is {optimizer!r}, expected a class from distembed.optim")

    keys = {key: None for pairs in readers.values() for _, config in pairs for key in config.feature_names}
    known("ids_per_sample", ids_per_sample, keys, "feature")
    seen, lengths = ({}, {}) if samples is None else _measure(samples, keys)
    lengths |= {key: amount(f"ids_per_sample[{key!r}]", ids) for key, ids in ids_per_sample.items()}

    tables = {}
    for name, pairs in readers.items():
        configs = [config for _, config in pairs]
        shapes = {(config.num_embeddings, config.embedding_dim, config.dtype.itemsize) for config in configs}
        if len(shapes) > 1:
            raise PlanError(
                f"several tables are named {name!r} but differ in shape or type; give each its own name"
            )
        uses = tuple(
            Use(
                number,
                collections[number].pooled,
                collections[number].weighted,
                len(config.feature_names),
                sum(lengths.get(key, 1.0) for key in config.feature_names),
            )
            for number, config in pairs
        )
        tables[name] = Table(*shapes.pop(), rule, uses, _skew(configs, seen))
    rows = {id(parameter) for collection in collections for parameter in collection.parameters()}
    dense = sum(p.numel() * p.element_size() for p in model.parameters() if _is_dense(p, rows))
    return Workload(tables, batch_size, index_dtype.itemsize, (comm_dtype or torch.float32).itemsize, dense)


def _is_dense(parameter: nn.Parameter, tables: set[int]) -> bool:
    return id(parameter) not in tables and not nn.parameter.is_lazy(parameter)


def _measure(samples: Any, keys: Collection[str]) -> tuple[dict[str, list[np.ndarray]], dict[str, float]]:
    """Each feature's ids and mean bag length. A deduplicated bag counts once, since it is looked up once."""
    ids: dict[str, list[np.ndarray]] = defaultdict(list)
    rows: Counter[str] = Counter()
    for batch in [samples] if is_batch(samples) else samples:
        if not is_batch(batch):
            raise PlanError(f"a sample is a {type(batch).__name__}, expected a KeyedJaggedTensor")
        values, counts = batch.values(), batch.length_per_key()
        if values.is_floating_point() or min(counts, default=0) < 0 or sum(counts) != values.numel():
            raise InputError(
                f"a sample has {values.numel()} {values.dtype} ids and lengths that add up to {sum(counts)}, "
                "expected integer ids, as many as the lengths say"
            )
        for key, part in zip(batch.keys(), values.cpu().split(counts), strict=True):
            if key in keys:
                ids[key].append(part.numpy().astype(np.int64))
                rows[key] += batch.stride()
    if not +rows:
        raise PlanError("the samples hold no bag of any feature of the model")
    return ids, {key: sum(map(len, ids[key])) / count for key, count in rows.items() if count}


def _skew(configs: list[TableConfig], seen: dict[str, list[np.ndarray]]) -> Skew | None:
    parts = [part for config in configs for key in config.feature_names for part in seen.get(key, ())]
    if not parts:
        return None
    ids, rows = np.concatenate(parts), configs[0].num_embeddings
    ids = ids[(ids >= 0) & (ids < rows)]  # a job with out_of_range="skip" looks the others up nowhere
    return Skew.of(ids, rows) if len(ids) else None
