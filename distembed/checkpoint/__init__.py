"""Checkpoints that load under any plan, world size and storage tier.

`saving` cuts a model's `contents` and its `companions` into pieces, packs them into `files`, and has `commit`
publish them with a `manifest`. `loading` goes the other way through a `reader`.
"""

from distembed.checkpoint.loading import load
from distembed.checkpoint.saving import save

__all__ = ["load", "save"]
