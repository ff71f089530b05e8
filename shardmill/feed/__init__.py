"""From tokens to batches: order, mix, pack, collate and prefetch."""

from shardmill.feed.batch import Batch
from shardmill.feed.loader import Loader

__all__ = ["Batch", "Loader"]
