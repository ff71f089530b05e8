"""A run's data.

A *corpus* (`corpus.py`) is a run's sources, opened: `shard_corpus.py` for shards, and
`text_corpus.py` for text that is tokenized while training. It tells the plan how large each source
is, and makes the loaders. `text_sample.py` estimates the size of text.

`val_text.py` picks the text to validate on, and `val_copies.py` keeps documents out of it that the
run also trains on, as `text_copies.py` does for text. `shard_check.py` checks shards for damage.
"""
