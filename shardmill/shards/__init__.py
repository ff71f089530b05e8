"""Token shards on disk: finding them, telling what they hold, reading and writing them."""

from shardmill.shards.dataset import Dataset, open_dataset

__all__ = ["Dataset", "open_dataset"]
