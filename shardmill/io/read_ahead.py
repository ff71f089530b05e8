from functools import partial

from shardmill.io.prefetch import Prefetcher

ReadAhead = partial(Prefetcher, join=False)  # MOVED: shardmill.io.prefetch.Prefetcher, join=False
