"""Files on a disk, in S3 and its kin, on the web and on the Hub, behind one interface.

A `Store` (store.py) looks up, reads and writes files by their address. There is one each in
disk.py, object_store.py and s3.py, http.py and hub.py. A remote store's requests all go through
`RemoteStore`, which applies the one retry policy (retries.py). The web and the Hub share one HTTP
client (client.py).

An `InputFile` (files.py) is one version of a file, as a store described it. Reading it gives that
version or an error. inputs.py streams such files to the readers of text.

A `Folder` (folder.py) is a store and a place in it, and is how shards and jobs name their files.
What it writes appears complete or not at all, and lock.py keeps a second writer out.

A `ListedFile` (listed.py) is a file that a manifest lists, and every read of it is compared with
the checksums of its blocks (checksums.py). cache_folder.py keeps checked copies of remote files.
"""
