"""Synthetic shards, for benchmarks and tests."""

from pathlib import Path

import numpy as np

from shardmill.shards.formats.llmc import header
from shardmill.storage.atomic import atomic_file


def write_shard(path: str | Path, tokens: np.ndarray) -> None:
    """uint16 or uint32 tokens under llm.c's header, with no stamp."""
    with atomic_file(Path(path)) as file:
        file.write(header(len(tokens), tokens.dtype))
        file.write(np.ascontiguousarray(tokens).data)
