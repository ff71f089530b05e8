from shardmill.jobs.messages import read_journal  # noqa: F401  # MOVED: shardmill.jobs.messages
