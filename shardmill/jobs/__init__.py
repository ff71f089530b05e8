"""The resumable engine behind prepare, retokenize, convert and curate. It knows nothing of text.

A `Job` (job.py) brings *tasks* and an `Encoder`. Workers encode each task in *steps*, and each step
writes scratch files called *parts*. From the steps' counts alone, `JobState` plans the shards,
which workers *assemble* from the parts. Every result goes into a *journal*, which resuming replays.
`run_job` (run.py) does all this on one of the `executors`.

A job may first run `passes` on the same workers, to work out its tasks. Passes hand each other
`scratch` files, and regroup rows through an `exchange`.
"""
