"""What a job does with whatever is already at its output: resume it, refuse it, or replace it.

`Output` (existing.py) makes that decision, and keeps the job's *work folder*, `.shardmill/`:

    job.json     the unfinished job's command, settings and inputs
    journal/  parts/  passes/    its progress
    score/       the progress of a `score` that was stopped, which is no job of this kind
    drafts-*/    files that are not complete yet; each run has a folder of its own
    failed       marks a job that stopped on an error in its input or settings
    replacing    marks a job that writes to new/, because a finished dataset stands at the output

changes.py says how a job differs from the earlier one. own_files.py decides which files shardmill
wrote, and so may delete. swap.py puts a new dataset in the place of an old one.
"""
