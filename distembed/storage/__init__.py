"""Where a shard's rows and optimizer state rest."""
