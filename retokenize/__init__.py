"""`python -m retokenize`: shards of one vocabulary to shards of another."""
