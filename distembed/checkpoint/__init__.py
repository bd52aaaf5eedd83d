"""Checkpoints that load under any plan, world size and storage tier.

A `snapshot` cuts the `model_state` and `optimizer_state` into pieces. `saving` writes them as `data_files`,
and has `commit` publish them with a `manifest`. With `since=`, `increments` picks the rows that have
changed. `loading` goes the other way through the `reader`, `resizing` and `table_loading`.
`changes` compares two checkpoints, for a server.
"""

from distembed.checkpoint.changes import save_changes
from distembed.checkpoint.loading import load
from distembed.checkpoint.saving import save

__all__ = ["load", "save", "save_changes"]
