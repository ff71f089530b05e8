"""Which documents are held out."""

import xxhash


def is_validation(utf8: bytes | memoryview, fraction: float) -> bool:
    """Decided by the text alone, so copies fall on one side, whatever the vocabulary."""
    return xxhash.xxh3_64_intdigest(utf8) < fraction * 2**64
