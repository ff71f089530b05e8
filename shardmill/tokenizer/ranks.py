from shardmill.tokenizer.definition import BYTE_ALPHABET, GPT2_PATTERN  # noqa: F401  # MOVED: shardmill.tokenizer.definition
