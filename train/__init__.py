"""`python -m train` and its like: the same as `shardmill train`, `generate` and so on."""
