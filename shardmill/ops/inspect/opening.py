"""Opens the shards that an inspection is given, as a path or as a `Dataset`."""

from typing import Any

from shardmill.checks import as_path
from shardmill.ops.from_shards import open_shards
from shardmill.option_groups import ShardOptions
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.identity import Identity
from shardmill.shards.documents import DocumentReader


def open_to_inspect(
    path: Any, options: ShardOptions, *, descend: bool = True
) -> tuple[DocumentReader, Identity]:
    """A `Dataset` stands for all the splits at its path, read as it was opened."""
    tokenizer, dtype, delimiter = options.tokenizer, options.dtype, options.delimiter
    if isinstance(path, Dataset):
        tokenizer = tokenizer or path.hints.tokenizer
        delimiter = path.hints.delimiter if delimiter is None else delimiter
        dtype, path = dtype or path.shards.dtype.name, path.address
    return open_shards(as_path("path", path), tokenizer, dtype, delimiter, descend)
