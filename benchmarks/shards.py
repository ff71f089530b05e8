"""Writes synthetic shards, for benchmarks and tests."""

from pathlib import Path

import numpy as np

from shardmill.shards.formats.llmc import header
from shardmill.storage.atomic import atomic_file


def write_shard(path: str | Path, tokens: np.ndarray) -> None:
    """Write uint16 or uint32 tokens after llm.c's header, without naming their vocabulary."""
    with atomic_file(Path(path)) as file:
        file.write(header(len(tokens), tokens.dtype))
        file.write(np.ascontiguousarray(tokens).data)
