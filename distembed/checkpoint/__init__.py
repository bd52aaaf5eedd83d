"""Checkpoints that load under any plan, world size and storage tier.

A `snapshot` cuts the `model_state` and `optimizer_state` into pieces, and `rank_state` finds what differs
between the ranks. `saving` writes the pieces as `data_files`, and publishes them with a `manifest`, through
`commit` on a disk or `store_commit` in an object store. With `since=`, `increments` picks the changed rows.

`loading` goes the other way, through the `reader` and its `file_reading`, `matching`, `resizing`,
`table_loading` and `optimizer_loading`. `changes` compares two checkpoints, for a server.
"""

from distembed.checkpoint.changes import save_changes
from distembed.checkpoint.loading import load
from distembed.checkpoint.reader import verify
from distembed.checkpoint.saving import save

__all__ = ["load", "save", "save_changes", "verify"]
