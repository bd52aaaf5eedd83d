"""Checkpoints that load under any plan, world size and storage tier.

`saving` cuts the `model_state` and `optimizer_state` into pieces, writes them as `data_files`, and has
`commit` publish them with a `manifest`. `loading` goes the other way through the `reader`.
"""

from distembed.checkpoint.loading import load
from distembed.checkpoint.saving import save

__all__ = ["load", "save"]
