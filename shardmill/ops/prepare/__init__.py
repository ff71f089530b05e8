"""`prep`: turns text into token shards. Start at prepare.py, which builds its job.

The *source* is either files (file_source.py), or rows that a Python caller passes in
(python_source.py). paths.py tells which. A *recipe* (recipes.py) stands for the files of a
well-known dataset, and for how to read and split them.

In the workers, encoder.py reads each task's rows and tokenizes them. With `--where`, a `filter=`
function or *kept fields* (kept_fields.py, for `--columns` and `--split-by`), it reads files through
filtered_reading.py. default_folder.py names the output.
"""
