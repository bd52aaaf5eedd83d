"""Turns files, or a generated click log, into batches of ids.

A row passes through `reading` (bytes to cells), `staging`, `splitting`, `column_roles`, `fitting`, `encoder`
(cells to numbers), `encoded_rows` and `batches`, in that order; `preparation` runs them. With `init_from`,
`growing` extends the earlier run's encoder. `work_sharing` spreads that work over the ranks, and `streaming`
does without it. A ranking task keeps its rows as `interactions`.
"""

from distembed.experiment.config import DataConfig
from distembed.experiment.data.batches import Batch
from distembed.experiment.data.dataset import Dataset, open_data
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.errors import DataError

__all__ = ["Batch", "DataConfig", "DataError", "Dataset", "Encoder", "open_data"]
