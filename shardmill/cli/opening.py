"""The shards that a tool's flags name."""

from argparse import Namespace

from shardmill.shards.discover import find_shards
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, Identity, identify


def open_shards(flags: Namespace, *, descend: bool = True) -> tuple[DocumentReader, Identity]:
    shards = find_shards(flags.path, flags.dtype, descend=descend)
    identity = identify(shards, Hints(flags.tokenizer, flags.delimiter))
    return DocumentReader(shards, identity.delimiters), identity
