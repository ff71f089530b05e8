from shardmill.shards.manifest import check_file  # noqa: F401  # MOVED: shardmill.shards.manifest
from shardmill.shards.shard_set import recorded_files  # noqa: F401  # MOVED: shardmill.shards.shard_set
