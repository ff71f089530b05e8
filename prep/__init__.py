"""`python -m prep`: text to token shards."""
