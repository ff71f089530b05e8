"""`score` adds a column to every document of a dataset, in place, and changes no shard.

1. A *scorer* (scorers/) gives each text of a batch a value. The manifest stores its digest, so the
   same command knows that it is finished.
2. Each new column is one pass over *blocks* of documents (tasks.py). The values go into scratch
   files, so a stopped run carries on from there.
3. Each shard's old and new columns then go into one new file, and a new manifest that lists those
   files replaces the old one (workplace.py). Until then, the dataset has its old columns.

score.py does these things in turn, for the options in options.py. summary.py describes the result.
"""
