"""Which documents are held out."""

import math
from collections.abc import Iterable

import numpy as np
import xxhash


def are_validation(documents: Iterable[bytes | memoryview], fraction: float) -> np.ndarray:
    """Decided by the text alone, so copies fall on one side, whatever the vocabulary."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, documents), np.uint64)
    return hashes < np.uint64(math.ceil(fraction * 2**64))
