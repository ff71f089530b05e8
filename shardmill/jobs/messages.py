from shardmill.jobs.journal import StepResult, read_journal  # noqa: F401  # MOVED: shardmill.jobs.journal
