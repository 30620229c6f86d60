"""What a layer needs under tensor parallelism: its shard, and the collectives."""
