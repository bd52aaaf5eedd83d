"""`data.stream`: trains straight from Parquet files, with no pass over them and no copy on disk.

`parquet_files` reads a file's footer and rows, `row_groups` splits the rows, and `opening` fits an encoder on
a sample. `rows` reads each rank's share of an epoch.
"""
