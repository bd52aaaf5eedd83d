"""`distembed export`: quantises and prunes a run's best checkpoint, and scores it before and after."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import distembed as de
from distembed import DataType, keep_masks
from distembed.experiment.config import load_config
from distembed.experiment.config.schema import RANKING_TASKS
from distembed.experiment.data import DataError, Encoder, open_data
from distembed.experiment.data.features import RESERVED
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.errors import ConfigError, counted, suggestion
from distembed.experiment.locations import size_and_version
from distembed.experiment.models import Table, tables_of
from distembed.experiment.serving.exported_model import ExportedModel, RunSettings, can_run_onnx, write_model
from distembed.experiment.tasks import Task, task_for
from distembed.experiment.tasks.metrics import describe
from distembed.experiment.training.init_from import run_interactions, with_earlier_rows
from distembed.experiment.training.model_setup import open_run
from distembed.experiment.training.resuming import load_fingerprint
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import Location, PathOrUrl, exists
from distembed.job import Job, one_line

_BATCH = 4096
_SCALE_BYTES = 4  # of a row of integer codes: its float16 scale and bias
DTYPES = ("int8", "int4", "int2", "fp8", "fp16", "bf16", "fp32")


@dataclass
class ExportConfig:
    """The `key=value` options of `distembed export`."""

    format: str = field(default="pt2", metadata={"one_of": ("pt2", "onnx")})
    dtype: str = field(default="int8", metadata={"one_of": DTYPES})
    tables: dict[str, str] = field(default_factory=dict, metadata={"one_of": DTYPES})
    keep: float = field(default=1.0, metadata={"at_least": 0})
    prune_by: str = field(default="norm", metadata={"one_of": ("norm", "optimizer")})
    remap: str = field(default="array", metadata={"one_of": ("array", "hash")})
    portable: bool = True
    evaluate: bool = True
    histories: bool = True


def export_run(
    path: PathOrUrl, options: ExportConfig, report: Callable[[str], None], trust_code: bool
) -> None:
    """Writes `model.pt2` or `model.onnx` into the run folder `path`, and reports its sizes and metrics."""
    folder = RunFolder.at(path)
    checkpoint = folder.best_checkpoint()
    folder.check_links(trust_code)
    config, encoder = load_config(folder.config, trust_code=trust_code), Encoder.load(folder.encoder)
    if not options.histories and encoder.kind not in RANKING_TASKS:
        raise ConfigError(f"histories would be ignored, since the task is {encoder.kind}; drop it")
    config.train.prefetch = False  # an exported program has no collection to send ids to
    task, file = task_for(config, encoder), folder.path / f"model.{options.format}"
    if options.format == "onnx":
        _check_onnx(options)
    model = task.build_model()
    tables = {table.name: table for table in tables_of(model)}
    for name in options.tables.keys() - tables.keys():
        raise ConfigError(f"tables.{name} matches no table; {suggestion(name, list(tables))}")
    if options.keep == 1 and (options.prune_by, options.remap) != ("norm", "array"):
        raise ConfigError("prune_by and remap would be ignored, since keep is 1; set keep to a smaller share")
    types = {name: _storage_dtype(table, options) for name, table in tables.items()}
    try:
        keep = _pruning_masks(model, tables.values(), encoder, options, checkpoint)
        quantized = de.quantize(model, types, keep=keep, remap=options.remap, checkpoint=checkpoint)
    except ValueError as error:  # such as weights that have diverged, or an optimizer with no state
        raise ConfigError(str(error)) from error
    interactions = _interactions_to_export(folder, options, report) if encoder.kind in RANKING_TASKS else None
    write_model(
        quantized, task, RunSettings.of(folder, config, encoder.kind), interactions, file, options.portable
    )

    before = _model_bytes(model)
    for name, table in tables.items():
        kept = int(keep[name].sum()) if name in keep else table.num_embeddings
        if table.dynamic:  # `model` is not sharded, so it has none of these rows or their ids
            kept = sum(len(ids) for ids, _ in de.iter_rows(checkpoint, name))
            before += kept * (table.embedding_dim * table.dtype.itemsize + torch.int64.itemsize)
        kind = str(types[name]).lower().removeprefix("n")
        report(f"{name}: {kept:,} of {table.num_embeddings:,} rows × {table.embedding_dim}, {kind}")
    lines = [
        f"before: {_format_bytes(before)} of weights",
        f"after:  {_format_bytes(_model_bytes(quantized))} of weights",
    ]
    if options.evaluate:
        lines = _append_metrics(lines, task, folder, file, trust_code)
    report("\n".join([*lines, f"wrote {file}: {_format_bytes(size_and_version(file)[0])}"]))
    if file != folder.models[0] and exists(folder.models[0]):
        report(f"predict takes {folder.models[0].name} from the run; to use this file, name it instead")


def _interactions_to_export(
    folder: RunFolder, options: ExportConfig, report: Callable[[str], None]
) -> Interactions | None:
    """Returns the users and items that an export needs to recommend, or None if the run's data is gone."""
    try:
        interactions = run_interactions(folder, report)
    except DataError as error:
        if exists(folder.interactions):
            raise
        report(
            f"the file will predict but not recommend, since the run's data cannot be read: {one_line(error)}"
        )
        return None
    if not options.histories:
        return interactions.without_users()
    report(
        f"to recommend, the file holds who had which item, for {counted(len(interactions.users), 'user')}; "
        "histories=false leaves that out"
    )
    return interactions


def _check_onnx(options: ExportConfig) -> None:
    """Raises `ConfigError` unless the options and the installed packages allow an ONNX export."""
    if not options.portable:
        raise ConfigError("an ONNX file cannot hold distembed's kernels; drop portable=false")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ConfigError("an ONNX export needs two more packages; run: pip install onnx onnxscript")
    if options.evaluate and not can_run_onnx():
        raise ConfigError("scoring an ONNX file needs: pip install onnxruntime; or set evaluate=false")


@torch.no_grad()
def _append_metrics(
    lines: list[str], task: Task, folder: RunFolder, file: Location, trust_code: bool
) -> list[str]:
    """Appends the checkpoint's test metrics to `lines[0]`, and the exported file's to `lines[1]`.

    If they cannot be measured, it adds a line that says why instead.
    """
    what = "AUC" if task.kind == "binary" else task.goal
    try:
        data = open_data(task.config.data, task.config.seed, task.encoder)
    except (DataError, FileNotFoundError) as error:
        return [*lines, f"{what} not measured, since the run's data cannot be read: {one_line(error)}"]
    if load_fingerprint(folder) not in (None, data.fingerprint):  # a new split would test on trained rows
        return [*lines, f"{what} not measured, since {task.config.data.path} has changed since training"]
    data, job = with_earlier_rows(data, task.config, folder), Job(torch.device("cpu"))
    if not (split := next((name for name in ("test", "validation") if data.rows[name]), None)):
        return [*lines, "no metrics, since the run held no rows out"]
    models = open_run(folder.path, job, trust_code=trust_code).model, ExportedModel(file, True).program
    prefix = "" if split == "test" else "validation "
    return [
        f"{line}, {prefix}{describe(task.evaluate(model, data, split, _BATCH, job))}"
        for line, model in zip(lines, models, strict=True)
    ]


def _storage_dtype(table: Table, options: ExportConfig) -> DataType:
    """Returns a table's type from `options`, but fp16 where the default integer type would be no smaller."""
    name = options.tables.get(table.name, options.dtype)
    chosen = DataType.NFP8 if name == "fp8" else DataType[name.upper()]
    if table.name in options.tables or not name.startswith("int"):
        return chosen
    # A very narrow row's scale and bias outweigh what its codes save.
    code_bytes = -(-table.embedding_dim * int(name.removeprefix("int")) // 8)
    return chosen if code_bytes + _SCALE_BYTES < 2 * table.embedding_dim else DataType.FP16


def _pruning_masks(
    model: nn.Module,
    tables: Iterable[Table],
    encoder: Encoder,
    options: ExportConfig,
    checkpoint: Location,
) -> dict[str, Tensor]:
    """Returns each pruned table's mask of rows to keep. Dynamic tables and those of width 1 stay whole."""
    if options.keep == 1:
        return {}
    # A row of one number is no larger than its entry in a remap.
    wide = [table for table in tables if table.embedding_dim > 1]
    if wide and all(table.dynamic for table in wide):
        raise ConfigError("keep would be ignored, since dynamic tables are not pruned; leave it out")
    wide = [table for table in wide if not table.dynamic]
    shares = {table.name: options.keep for table in wide}
    masks = keep_masks(model, shares, by=options.prune_by, checkpoint=checkpoint)
    reserving = {feature.name for feature in encoder.features if feature.mapping != "index"}
    for table in wide:
        if reserving.intersection(table.feature_names):
            masks[table.name][:RESERVED] = True  # the rows of empty cells and unseen values
    return masks


def _model_bytes(model: nn.Module) -> int:
    """Returns the total size of the model's parameters and buffers, in bytes."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _format_bytes(num_bytes: int) -> str:
    """Formats a number of bytes as kB, MB or GB."""
    unit, name = next(
        (unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (0, "kB")) if num_bytes >= unit
    )
    return f"{num_bytes / (unit or 1e3):.2f} {name}"
