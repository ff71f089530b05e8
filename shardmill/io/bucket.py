from shardmill.io.folder import BucketFolder  # noqa: F401  # MOVED: shardmill.io.folder.BucketFolder
