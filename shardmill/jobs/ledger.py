from shardmill.jobs.state import JobState as Ledger  # noqa: F401  # MOVED: shardmill.jobs.state
