"""From tokens to batches: order, mix, pack, collate and prefetch."""
