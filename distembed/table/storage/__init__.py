"""Where a shard's rows are kept: on the device, or in host memory or on an SSD behind a cache.

`rows` has the interface and its resident form. `cache` has the cached form, which uses `slots` to decide
which row is where, and `backing` and `media` to keep the rows that have left the cache.
"""
