"""`prep`: turns text into token shards. Start at prepare.py, which builds its job.

The *source* is either files (file_source.py), or rows that a Python caller passes in
(python_source.py). paths.py tells which. A *recipe* (recipes.py) stands for the files of a
well-known dataset, and for how to read and split them.

In the workers, encoder.py reads each task's rows and tokenizes them. row_filter.py first drops the
rows that fail `--where` (where.py) or the user's `filter=` function.
"""
