from shardmill.jobs.executors import ONE_THREAD  # noqa: F401  # MOVED: shardmill.jobs.executors
