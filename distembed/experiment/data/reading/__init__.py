"""Reads delimited text, JSON Lines and Parquet as blocks of text cells. Start at `files.read_file`."""
