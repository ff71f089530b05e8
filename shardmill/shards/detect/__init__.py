"""Works out what lies at a path: which shards, in which vocabulary, with which delimiters.

`find_shards` (discover.py) turns a path into a `ShardSet`. It takes our own shards from their
manifest (recorded.py), and recognizes other programs' by their content.

`identify` (identify.py) then gives their `Identity`. It trusts a manifest or a stamp. Without one
it goes by the user's hints and a sample of the tokens (sample.py), in which delimiters.py looks
for the tokens that separate documents.
"""
