"""`keep_masks`: picks the rows that pruning keeps."""

import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor, nn

from distembed.inference.encoding import (
    CheckpointPath,
    TableSource,
    check_table_names,
    chunk_spans,
    open_checkpoint,
    table_sources,
)
from distembed.optim.optimizer import TableOptimizer

_SECOND_MOMENTS = "sum", "exp_avg_sq", "square_avg"  # as torch's optimizers name them


def keep_masks(
    model: nn.Module,
    ratio: float | Mapping[str, float],
    *,
    by: str | torch.optim.Optimizer = "norm",
    checkpoint: CheckpointPath = None,
) -> dict[str, Tensor]:
    """Returns masks of each table's most important rows, for `quantize(keep=...)`.

    For a sharded model, every rank calls this. Of rows with equal scores, the first are kept.

    Args:
        model: A model with fixed tables. Dynamic tables cannot be pruned.
        ratio: The share of rows to keep, rounded up; or a map from table name to share.
        by: `"norm"` keeps the longest rows. `"optimizer"` keeps those with the largest second moment in a
            sharded model or a checkpoint, which tells a trained row from one that still has its initial
            values. For an unsharded model, pass its torch optimizer.
        checkpoint: The path or URL of a checkpoint to read in place of the model's values.

    Returns:
        For each table, a boolean `[num_embeddings]` on the CPU.

    Raises:
        ValueError: A table is unknown or dynamic, a ratio is outside 0 to 1, or a row scores NaN.

    Example:
        >>> keep = de.keep_masks(model, {"item": 0.1})
        >>> int(keep["item"].sum())
        100
    """
    by = "optimizer" if isinstance(by, TableOptimizer) else by
    if isinstance(by, torch.optim.Optimizer):
        if checkpoint is not None:
            raise ValueError("by is an optimizer, but checkpoint is given; use by='optimizer' for its state")
    elif by not in ("norm", "optimizer"):
        raise ValueError(f"by is {by!r}, expected 'norm', 'optimizer' or a torch optimizer")
    sources = table_sources(model, open_checkpoint(checkpoint))
    ratios = ratio if isinstance(ratio, Mapping) else dict.fromkeys(sources, ratio)
    check_table_names("ratio", ratios, sources)
    for name, share in ratios.items():
        if sources[name].config.dynamic:
            raise ValueError(
                f"table {name!r} is dynamic and cannot be pruned: its copy stores just the ids that hold "
                "rows; give ratio as a map that names only fixed tables"
            )
        if not isinstance(share, Real) or not 0 <= share <= 1:
            raise ValueError(f"table {name!r}: the ratio to keep is {share!r}, expected 0 to 1")
    return {
        name: _top_mask(_row_importance(source, by), ratios[name])
        for name, source in sources.items()
        if name in ratios
    }


def _row_importance(source: TableSource, by: str | torch.optim.Optimizer) -> Tensor:
    """Returns each row's importance, `[num_embeddings]`: its squared norm, or its summed second moment."""
    config = source.config
    scores = torch.empty(config.num_embeddings, dtype=torch.float32, device="cpu")
    for start, stop in chunk_spans(config.num_embeddings, config.embedding_dim):
        if by == "norm":
            rows = source.read(start, stop).float().square()
        elif by == "optimizer":
            rows = source.read(start, stop, "second")
        else:
            rows = _second_moment(source, by)[start:stop]  # type: ignore[arg-type]
        scores[start:stop] = rows.reshape(stop - start, -1).sum(1, dtype=torch.float32)
    if (bad := scores.isnan()).any():
        raise ValueError(f"table {config.name!r}: row {int(bad.nonzero()[0])} scores NaN, expected a number")
    return scores


def _second_moment(source: TableSource, optimizer: torch.optim.Optimizer) -> Tensor:
    """Returns a torch optimizer's accumulated squared gradients of a table, or raises `ValueError`."""
    state = optimizer.state.get(source.weight, {})
    for name in _SECOND_MOMENTS:
        if name in state:
            return state[name]
    raise ValueError(
        f"table {source.config.name!r}: {type(optimizer).__name__} holds {list(state)} for it, "
        "expected squared gradients, as Adagrad and Adam keep once they have stepped"
    )


def _top_mask(scores: Tensor, ratio: float) -> Tensor:
    """Returns a mask of the `ceil(ratio * len(scores))` highest scores. Ties go to the lower index."""
    num_kept = math.ceil(round(ratio * len(scores), 6))  # 0.07 * 100 is a little over 7
    if num_kept == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    values = scores.numpy().copy()
    values.partition(len(scores) - num_kept)
    lowest = float(values[len(scores) - num_kept])
    keep = scores > lowest
    keep[(scores == lowest).nonzero()[: num_kept - int(keep.sum()), 0]] = True
    return keep
