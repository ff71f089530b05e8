"""The command that prints a document."""

import codecs
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, printable, say
from shardmill.ops.from_shards import open_shards
from shardmill.shards.dataset import Dataset

_BOUNDARY = "│"


def show(doc: int, split: str, tokens: bool, **source: Any) -> None:
    reader, identity = open_shards(**source)
    data, tokenizer = Dataset(reader.shards, identity, split), identity.tokenizer
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: showing it as {identity.name}")
    if not -len(data) <= doc < len(data):
        raise ShardmillError(
            f"there is no document {doc}: {split} has {len(data):,}, counted from 0"
        )
    ids, text = data[doc], data.text(doc)
    if tokens:
        # A character that takes several tokens is shown at its last.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = "".join(decoder.decode(tokenizer.token_bytes(t)) + _BOUNDARY for t in ids)
    heading = f"document {doc % len(data)} of {split}, {plural(len(ids), 'token')}"
    print(printable(f"{heading}, from {data.origin(doc)}\n\n{text}"))
