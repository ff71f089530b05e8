"""`python -m train`: the same as `shardmill train`."""
