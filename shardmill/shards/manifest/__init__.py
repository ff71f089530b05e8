"""manifest.json, which describes a dataset that shardmill wrote.

manifest.py has the `Manifest` type, the names of a dataset's files, and the one `upgrade` from
earlier versions. keys.py says what each key may hold, in terms of the checks in schema.py.

Beside each shard lie its *sidecars*, under index/: where its documents start, where they came from,
its loss mask, and its block checksums. A `ShardRecord` (record.py) reads them for one shard.
"""
