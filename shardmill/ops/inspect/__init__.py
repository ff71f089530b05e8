"""The operations that look into shards and write nothing: info, show, search and verify.

Each has a module with its call, the facts that the call returns, and the command's printer. Their
options are in `options.py`. `phrase.py` is the scan behind search.
"""
