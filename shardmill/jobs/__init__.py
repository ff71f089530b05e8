"""The resumable engine behind prepare, retokenize and convert. It neither reads nor encodes text.

A `Job` (job.py) brings *tasks* and an `Encoder`. Workers encode each task in *steps*, and each step
writes scratch files called *parts*. From the steps' counts alone, `JobState` plans the shards,
which workers *assemble* from the parts. Every result goes into a *journal*, which resuming replays.
`run_job` (run.py) does all this on one of the `executors`.
"""
