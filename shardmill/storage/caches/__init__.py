"""What is kept so that it need not be fetched, computed or opened twice.

On disk, between runs: home.py says where this machine's cache is, and cache_folder.py keeps copies
of remote shards in the folder that the user names as `cache_dir`.

Within one process: pages.py keeps the fetched parts of small remote files, open_files.py keeps
local files open, and shared.py keeps a function's results for all threads.
"""
