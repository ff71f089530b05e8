"""Local files, HTTP, the Hub and S3, so that no other folder needs to know which it has.

A `Folder` (folder.py) is where shards and jobs are written and read. It writes through atomic.py,
and lock.py keeps a second writer out. An `InputFile` (files.py) is a file of text to read:
inputs.py streams those, by way of http.py, hub.py and object_store.py, which also list them.
"""
