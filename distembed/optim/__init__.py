"""Optimizers for sharded tables, with clipping and loss scaling that cover the dense part too."""

from distembed.optim.clipping import clip_grad_norm_
from distembed.optim.combined import Combined
from distembed.optim.custom import Custom
from distembed.optim.rules import (
    FTRL,
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    PartialRowWiseAdam,
    PartialRowWiseLAMB,
    RMSprop,
    RowWiseAdagrad,
)
from distembed.optim.scaling import GradScaler

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "Custom",
    "GradScaler",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RMSprop",
    "RowWiseAdagrad",
    "clip_grad_norm_",
]
