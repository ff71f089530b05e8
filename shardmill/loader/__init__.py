"""The loader turns tokens into batches. `Loader` reads shards, and `TextLoader` reads text files.

It has three concepts:

- A *source* (rows/) is one dataset, seen as a sequence of rows. `order.py` shuffles the rows, and
  packing/ decides which tokens go in each.
- A *cursor* is a few numbers that decide all the rows that a source has still to give. So the
  loader's state (`state.py`) is little more than one cursor for each source.
- A *plan* says which rows of which sources make up one batch. `mixing.py` makes the plans, by the
  weights that `schedule.py` gives. Every rank makes the same plans, and `reading.py` then copies
  the tokens of that rank's rows into a `Batch`, with the help of fetch/.

`base.py` holds the iteration that both loaders share, and `settings.py` their checked settings.
`frameworks.py` and adapters/ make a loader work inside other trainers.
"""
