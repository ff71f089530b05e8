from shardmill.readers import are_validation  # noqa: F401  # MOVED: shardmill.readers.are_validation
