from shardmill.readers import canonical_conversation  # noqa: F401  # MOVED: shardmill.readers.canonical_conversation
