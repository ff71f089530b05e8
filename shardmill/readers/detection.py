from shardmill.readers.formats import format_by_name  # noqa: F401  # MOVED: shardmill.readers.formats.format_by_name
