"""Where a shard's rows are kept: on the device, or in host memory or on an SSD behind a cache."""
