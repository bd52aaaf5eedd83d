"""The quantisation rule in NumPy, with signed codes and no packing, and a small tied model."""

import numpy as np
import torch
from torch import nn


def dequantized(weight, bits=4, group_size=32, symmetric=False):
    groups = weight.detach().cpu().float().numpy().reshape(len(weight), -1, group_size)
    qmin, qmax = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    lo = np.minimum(0, groups.min(-1, keepdims=True))
    hi = np.maximum(0, groups.max(-1, keepdims=True))
    scale = np.maximum(-lo, hi) / ((qmax - qmin) / 2) if symmetric else (hi - lo) / (qmax - qmin)
    scale = np.maximum(scale, np.finfo(np.float32).tiny)
    zero = 0 if symmetric else np.clip(qmin - np.rint(lo / scale), qmin, qmax)
    codes = np.clip(np.rint(groups * (1 / scale)) + zero, qmin, qmax)
    return torch.from_numpy(scale * (codes - zero)).reshape(weight.shape)


class Tied(nn.Module):
    def __init__(self, rows=37, width=64, bias=True):
        super().__init__()
        self.embed = nn.Embedding(rows, width)
        self.body = nn.Linear(width, width)
        self.head = nn.Linear(width, rows, bias=bias)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)).tanh())
