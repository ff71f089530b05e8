"""Token shards: finding them, telling what they hold, reading and writing them.

A *shard* is a file of tokens in one of the `formats`, and our *manifest* lists a dataset's shards.
A `record` is one shard of a manifest, with the sidecars by which every read of it is checked.
`discover` turns a path into a `ShardSet`, whose files read as one `Stream`. `identity` settles the
vocabulary and delimiters, from a `sample` of the tokens where nothing states them. `documents`
reads documents in order, and a `Dataset` at random. `same_tokenizer` says which may be mixed.
"""

from shardmill.shards.dataset import Dataset
from shardmill.shards.open import open_dataset

__all__ = ["Dataset", "open_dataset"]
