"""`python -m shardmill verify`."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from shardmill.cli.opening import open_shards
from shardmill.errors import ShardmillError
from shardmill.io.console import Progress, plural, say
from shardmill.io.folder import shown
from shardmill.shards.checksums import check_file, recorded_files
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Identity

_READ_TOKENS = 1 << 22


def run(flags: Namespace) -> int:
    """Opening checks headers and sizes. After that, every damaged file is named."""
    reader, identity = open_shards(flags)
    shards, faults = reader.shards, []

    def attempt(check: Callable[..., None], *arguments: object) -> bool:
        try:
            check(*arguments)
        except ShardmillError as error:
            faults.append(error)
            say(f"error: {error}")
            return False
        return True

    attempt(_check_whole, reader, identity)
    records = {s.record.meta_dir: s.record for s in shards.shards if s.record}
    for meta_dir, record in records.items():
        for name, xxh3 in record.manifest.files.items():
            attempt(check_file, meta_dir, name, xxh3)
    with Progress("verify", reader.length, "tokens") as progress:
        for number, shard in enumerate(shards.shards):
            files = recorded_files(shards.folder, shard)
            passed = [attempt(check_file, *file) for file in files]
            if all(passed):
                attempt(_check_tokens, reader, identity, number)
            progress.advance(shard.tokens)
    if faults:
        return 1

    checks = {
        "sizes": True,
        "headers": shards.format in ("llmc", "npy"),
        "checksums": all(shard.record for shard in shards.shards),
        "ids": identity.vocab_size is not None,
        "index": shards.has_index,
    }
    held = f"{plural(reader.length, 'token')} in {plural(len(shards.shards), 'shard')}"
    print(f"{shards.path} is sound: {held}")
    print(f"  checked {', '.join(name for name in checks if checks[name])}")
    if not checks["checksums"]:
        print("  there is no manifest with checksums, so a changed token may go unseen")
    if not checks["ids"]:
        print("  to check the ids, name the vocabulary with --tokenizer")
    return 0


def _check_whole(reader: DocumentReader, identity: Identity) -> None:
    shards = reader.shards
    if shards.gap:
        raise ShardmillError(f"{shown(shards.folder.path(shards.gap))} is missing")
    if shards.format == "llmc" and identity.basis == "unknown":
        raise ShardmillError(identity.doubt)


def _check_tokens(reader: DocumentReader, identity: Identity, number: int) -> None:
    shards, delimiters, size = reader.shards, reader.delimiters, identity.vocab_size
    first, last = shards.edges[number : number + 2]
    for start in range(first, last, _READ_TOKENS):
        stop = min(start + _READ_TOKENS, last)
        tokens = shards.tokens.read(start, stop)
        if tokens.min() < 0 or (size is not None and tokens.max() >= size):
            offset = int(np.argmax((tokens < 0) | (tokens >= (size or np.inf))))
            raise ShardmillError(
                f"{shards.describe(start + offset)}: id {tokens[offset]:,} is not in "
                f"{identity.name or 'the'} vocabulary"
            )
        if not shards.has_index:
            continue
        starts = shards.indexed_starts(start, stop) - start
        if shards.manifest is None:
            continue  # other programs' documents need not all have their delimiter
        if delimiters.bos_id is not None:
            wrong = starts[tokens[starts] != delimiters.bos_id]
        else:
            starts = starts[starts > 0]
            wrong = (
                starts[tokens[starts - 1] != delimiters.eos_id]
                if delimiters.side == "after"
                else []
            )
        if len(wrong):
            raise ShardmillError(
                f"{shards.describe(start + int(wrong[0]))}: the index has a document begin here, "
                "but the delimiter is not there"
            )
