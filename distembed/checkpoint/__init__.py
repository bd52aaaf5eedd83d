"""Checkpoints that load under any plan, world size and storage tier.

A checkpoint is a JSON manifest and a folder of safetensors files. The manifest calls each saved tensor an
*array*. An array has *parts* (`weight`, and a table's optimizer moments `first` and `second`), and is stored
as rectangular *pieces*. A *box* is such a rectangle: one `range` for each dimension.

To save, `saving` has `snapshot` cut this rank's state into pieces and `data_files` write them. One rank then
publishes the `manifest`, through `disk_commit` or `store_commit`. With `since=`, `increments` picks the rows.

To load, `loading` checks the checkpoint through the `reader`, and then `table_loading` fills the tables.

Both directions use `model_state`, `optimizer_state` and `rank_state`. `changes` compares two checkpoints.
"""

from distembed.checkpoint.changes import save_changes
from distembed.checkpoint.loading import load
from distembed.checkpoint.reader import verify
from distembed.checkpoint.saving import save

__all__ = ["load", "save", "save_changes", "verify"]
