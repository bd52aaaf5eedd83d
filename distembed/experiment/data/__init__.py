"""Turns files, or a generated click log, into batches of ids.

`preparation` takes a row through `reading` (bytes to text cells), `staging` (a scratch copy), `splitting`,
`column_roles`, `fitting`, `encoder` (cells to numbers) and `encoded_rows` (a copy on disk), on the threads
and ranks of `parallel`. `batches` then reads it back. With `init_from`, `growing` extends the earlier run's
encoder. `streaming` trains from Parquet files with no copy. A ranking task keeps its rows as `interactions`.
"""

from distembed.experiment.config import DataConfig
from distembed.experiment.data.batches import Batch
from distembed.experiment.data.dataset import Dataset, open_data
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.errors import DataError

__all__ = ["Batch", "DataConfig", "DataError", "Dataset", "Encoder", "open_data"]
