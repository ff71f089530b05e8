from shardmill.readers import COMPRESSED_SUFFIXES as SUFFIXES  # noqa: F401  # MOVED: shardmill.readers.COMPRESSED_SUFFIXES
