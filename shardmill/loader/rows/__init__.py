"""A `RowSource` (source.py) is one dataset, seen as a shuffled sequence of packed rows.

Its *cursor* is a few numbers that decide all the rows still to come. `plan` says which tokens those
rows hold, and `read` copies the tokens of some of them into a batch. `shards.py` makes rows from
token shards. `text.py` makes them from text files, which `partitions.py` reads in a shuffled order.
"""
