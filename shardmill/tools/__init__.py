"""The commands of `python -m shardmill`."""
