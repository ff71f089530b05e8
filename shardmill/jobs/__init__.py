"""The resumable engine behind prepare, retokenize, convert and curate.

It knows nothing of text or vocabularies. An operation describes a `Job` (job.py), and `run_job`
(run.py) runs it, resumes it, or finds it finished.

    tasks ──encode──▶ parts ──assemble──▶ shards ──▶ manifest
              │ counts             ▲ slices of parts
              └─────▶ the driver ──┘

- A *task* (tasks.py) is a piece of the input. The job's `Encoder` turns it into tokens.
- A worker (worker.py) encodes a task in *segments* of a few MB. A crash costs it one segment.
- A segment's tokens go into scratch files called *parts*: one for val, and one for train.
- The *driver* (driver.py) sees only the segments' counts. From them, `JobState` (state.py) works
  out which slices of which parts make each shard, and workers then *assemble* the shards.
- Every result is appended to a *journal* (journal.py). A job resumes by replaying it.

`executors/` runs the workers, as processes or on Ray. `output/` deals with whatever is already at
the output. `passes/` lets a job first scan its input on the same workers, to work out its tasks.
"""
