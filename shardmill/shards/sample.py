from shardmill.shards.identity import TokenSample as Sample  # noqa: F401  # MOVED: shardmill.shards.identity
