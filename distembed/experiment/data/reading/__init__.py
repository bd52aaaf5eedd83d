"""Reads delimited text, JSON Lines and Parquet as streams of blocks of cells. `files` is the way in."""
