from shardmill.tokenizer.chat import ChatTemplate  # noqa: F401  # MOVED: shardmill.tokenizer.chat
