"""Optimizers for sharded tables, with clipping and loss scaling that cover the dense part too."""

from distembed.optim.clipping import clip_grad_norm_
from distembed.optim.combined import Combined
from distembed.optim.rules import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    PartialRowWiseAdam,
    PartialRowWiseLAMB,
    RowWiseAdagrad,
)
from distembed.optim.scaling import GradScaler

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "GradScaler",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RowWiseAdagrad",
    "clip_grad_norm_",
]
