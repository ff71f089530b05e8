"""Token shards: opening, reading and writing them.

A *shard* is a file of token ids, in one of the formats of formats/. A *dataset* is a set of shards,
divided into the *splits* val and train. One that shardmill wrote has a *manifest* (manifest/),
which lists its files with their checksums. Other programs' shards have none, so detect/ works out
what they hold.

To read, start at open.py. It gives:

- a `ShardSet` (shard_set.py), whose files read as one `Stream` of tokens (stream.py);
- an `Identity` (identity.py), which says what their vocabulary and delimiters are;
- a `DocumentReader` (documents.py) for reading documents in order, or a `Dataset` (dataset.py) for
  reading them by number. cache.py can keep local copies of a remote one's shards, and notebook.py
  shows one as a table.

same_vocabulary.py says which datasets and models go together. writer.py writes a dataset, and
add_checksums.py adds block checksums to one that lacks them.

A dataset may have *columns*, with a row for each document. columns.py reads and writes their files,
and column_types.py chooses their types.
"""

from shardmill.shards.dataset import Dataset
from shardmill.shards.open import open_dataset

__all__ = ["Dataset", "open_dataset"]
