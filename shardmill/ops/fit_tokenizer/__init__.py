"""`fit-tokenizer`: samples text from files or shards, and fits a new vocabulary to it.

options.py declares the options, and fit.py runs the command in one process. The algorithm is in
`shardmill.tokenizer.fitting`.
"""
