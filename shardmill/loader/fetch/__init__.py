"""Fetching copies the tokens of planned rows from shards into a batch.

`mapped.py` reads local files, through memory maps where it can. Its loops are compiled:
`row_kernels.py` fills rows, and `file_kernels.py` reads bytes and verifies their checksums.
`remote.py` has the same methods for shards on a server, and `cached.py` changes between the two as
a cache fills. All can *read ahead*, which starts to fetch rows some batches before they are needed.
"""
