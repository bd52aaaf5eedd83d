"""A sharded table: its shards on this rank, how an id finds its row, its pending gradients and its update."""
