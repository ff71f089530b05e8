"""Curation chooses documents: a list of stages removes some, and one job writes the rest.

How a document is removed:

1. The sources (corpus.py) are cut into *blocks* of documents, and a block is one worker's task
   (workspace.py). The *table* (table.py) has a row for each document, with its *verdict*: kept, or
   the reason for removing it. The rows stay on the disk, and the driver has only their counts.
2. The *stages* run in the order of `STAGES`, in stages/__init__.py. Each looks at the documents
   that are still kept, and calls `Block.remove` for those it removes, in a pass that
   `Pipeline.update_table` runs (pipeline.py). stages/lengths.py is the simplest.
3. The last table gives the counts and removed.jsonl (accounts.py), or a dry run's facts
   (dry_run.py). The job copies or shuffles the documents that are still kept (writing.py). No
   source is ever changed.

curate.py does these three things in turn, for the options in options.py. To add a rule, see
stages/rule.py.

matching/ compares texts, to find near copies and quotations of test sets. kernels/ has its loops.
web/ has the rules for web pages.
"""
