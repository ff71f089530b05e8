"""Shards back to text, as JSON lines."""

import os
from collections.abc import Iterator

import orjson

from shardmill.errors import ShardmillError
from shardmill.io.console import Progress, plural, say
from shardmill.io.folder import parent_and_name, shown
from shardmill.ops.from_shards import check_shard_at
from shardmill.shards.documents import DocumentReader
from shardmill.tokenizer import Tokenizer

_READ_TOKENS = 1 << 22


def write_jsonl(reader: DocumentReader, tokenizer: Tokenizer, place: str, overwrite: bool) -> None:
    shards, (folder, name) = reader.shards, parent_and_name(place)
    if reader.is_undivided:
        raise ShardmillError(f"{shards.path} has no documents to make lines of")
    if shards.gap:
        raise ShardmillError(f"{shards.path} lacks {shards.gap}. Copy it again")
    files = {name: shards.splits}
    if not shards.is_single_file and not name.lower().endswith((".jsonl", ".json")):
        folder, files = folder / name, {f"{split}.jsonl": (split,) for split in shards.splits}
    sources = set(map(os.path.realpath, shards.paths()))
    for name in filter(folder.stat, files):
        if os.path.realpath(folder.path(name)) in sources:
            raise ShardmillError(f"{place} is the source itself: write somewhere else")
        if not overwrite:
            raise ShardmillError(f"{shown(folder.path(name))} exists. Add --overwrite")

    for name, splits in files.items():
        lines = mended = 0
        with folder.create(name) as file:
            for split in splits:
                for utf8 in documents_of(reader, tokenizer, split):
                    text = str(utf8, "utf-8", "replace")
                    lines, mended = lines + 1, mended + ("\ufffd" in text and text.encode() != utf8)
                    file.write(orjson.dumps({"text": text, "split": split}) + b"\n")
        print(f"{shown(folder.path(name))}: {plural(lines, 'document')}")
        if mended:
            say(f"in {mended:,} of them, bytes that are no whole character became U+FFFD")


def documents_of(
    reader: DocumentReader, tokenizer: Tokenizer, split: str
) -> Iterator[bytes | memoryview]:
    """The text of each document that begins in a split."""
    shards = reader.shards
    with Progress(split, shards.only(split).edges[-1], "tokens") as progress:
        for shard, edge in zip(shards.shards, shards.edges, strict=False):
            if shard.split != split or not shard.tokens:
                continue
            check_shard_at(shards, edge)
            for start in range(edge, edge + shard.tokens, _READ_TOKENS):
                for span in reader.spans(start, min(start + _READ_TOKENS, edge + shard.tokens)):
                    if (offset := span.first_outside(tokenizer.vocab_size)) is not None:
                        place = shards.describe(span.position + offset)
                        raise ShardmillError(f"{place} is not in {tokenizer.name}'s vocabulary")
                    yield from tokenizer.decode_ranges(
                        span.tokens, span.starts, span.stops, span.opens
                    )
                    progress.advance(len(span.tokens))
