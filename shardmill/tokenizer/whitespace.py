from shardmill.tokenizer.engines import cut_long_runs  # noqa: F401  # MOVED: shardmill.tokenizer.engines
