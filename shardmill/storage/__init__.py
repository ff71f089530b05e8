"""Reads and writes files on a disk, in S3, on the web and on the Hub, through one interface.

A *store* (stores/) looks up, reads and writes files by their address. Other packages rarely use
one directly. They use these three:

- An `InputFile` (files.py) is one version of a file. Reading it gives that version or an error.
  inputs.py streams such files to the readers of text.
- A `Folder` (folder.py) is a place in a store, and is how shards and jobs name their files. What it
  writes appears complete or not at all (atomic.py). lock.py keeps a second writer out, and links.py
  stops a write from following a symbolic link out of the folder.
- A `ListedFile` (listed.py) is a file that a manifest lists. Every read of it is checked.

checksums.py has all the code that hashes a file's bytes, threads.py runs many requests at once,
and caches/ holds what is kept so that it need not be fetched or computed twice.
"""
