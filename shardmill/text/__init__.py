"""The one way from text to tokens, which prep, `train --text` and `shardmill.stream` all take.

The readers give *documents*: each is a plain text, or a conversation written as a line of JSON.

- `splitter.py` decides whether a document is for training, is for validation, or stays out.
- `encoder.py` turns documents into tokens, and gives conversations their loss mask.
- `records.py` is `stream.read`. It gives whole rows, for users who make the documents themselves.

A caller adds only what is its own: the order in which it reads, and where an error points to.
"""
