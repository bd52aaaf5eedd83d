"""`data.stream`: trains straight from Parquet files, with no pass over them and no copy on disk.

`footers` counts each file's rows, `row_groups` splits them, and `opening` fits an encoder on a `sample`.
For an epoch, `order` deals the row groups to streams and the streams to ranks, and `rows` reads them.
"""
