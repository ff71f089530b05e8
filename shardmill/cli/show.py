"""`python -m shardmill show`."""

import codecs
from argparse import Namespace

from shardmill.cli.opening import open_shards
from shardmill.errors import ShardmillError
from shardmill.io.console import plural, printable, say
from shardmill.shards.dataset import Dataset

_BOUNDARY = "│"


def run(flags: Namespace) -> None:
    reader, identity = open_shards(flags)
    data, tokenizer = Dataset(reader.shards, identity, flags.split), identity.tokenizer
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: showing it as {identity.name}")
    if not -len(data) <= flags.doc < len(data):
        raise ShardmillError(
            f"there is no document {flags.doc}: {flags.split} has {len(data):,}, counted from 0"
        )
    tokens = data[flags.doc]
    text = data.text(flags.doc)
    if flags.tokens:
        # A character that takes several tokens is shown at its last.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = "".join(decoder.decode(tokenizer.token_bytes(t)) + _BOUNDARY for t in tokens)
    heading = f"document {flags.doc % len(data)} of {flags.split}, {plural(len(tokens), 'token')}"
    print(printable(f"{heading}, from {data.origin(flags.doc)}\n\n{text}"))
