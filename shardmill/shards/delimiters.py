from shardmill.shards.documents import Delimiters  # noqa: F401  # MOVED: shardmill.shards.documents
