"""Real datasets and tokenizers, small enough to make in every test."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.shards.writer import Chunk, Writer, tokenizer_files
from shardmill.tokenizer.definition import GPT2_PATTERN, from_ranks
from shardmill.tokenizer.loading.load import read_tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ("v1", "v1-3d4b139")  # a folder of FIXTURES for each


@functools.cache
def byte_tokenizer(vocab_size=257):
    """Ids below 256 are bytes and the last is the delimiter. Text never gives those between."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    ranks |= {b"\xff<%d>" % rank: rank for rank in range(256, vocab_size - 1)}
    definition = from_ranks(ranks, GPT2_PATTERN, {"<|endoftext|>": vocab_size - 1}, {})
    files = {"tokenizer.json": definition.tokenizer_json}
    return read_tokenizer(files.get, "bytes", f"bytes{vocab_size}")


def make_dataset(
    folder,
    train,
    val=(),
    *,
    tokenizer=None,
    shard_size=1000,
    masks=None,
    format="llmc",
    columns=None,
):
    """Write documents, given as lists of ids, each with the delimiter before it.

    `columns` has for each name a list of values: those of train's documents, and then val's.
    """
    tokenizer = tokenizer or byte_tokenizer()
    writer = Writer.to_folder(
        str(folder),
        "data",
        Vocabulary.of(tokenizer),
        format=format,
        has_mask=bool(masks),
        columns={name: {} for name in columns or ()},
    )
    Path(writer.work.location).mkdir(parents=True)
    shards = []
    for split, documents in (("val", val), ("train", train)):
        if not len(documents):
            continue
        tokens = np.concatenate([[tokenizer.delimiter, *ids] for ids in documents])
        starts = np.cumsum([0, *(len(ids) + 1 for ids in documents)])[:-1]
        origins = np.array([(0, 0, row + 1) for row in range(len(starts))], ORIGIN)
        mask = np.ones(len(tokens), np.uint8)
        if masks and split == "train":
            mask = np.concatenate([[0, *flags] for flags in masks]).astype(np.uint8)
        table = pa.table(columns)[0 if split == "train" else len(train) :] if columns else None
        edges = [*range(0, len(tokens), shard_size), len(tokens)]
        for number, (first, stop) in enumerate(itertools.pairwise(edges)):
            begun = (first <= starts) & (starts < stop)
            chunk = Chunk(
                tokens[first:stop].astype(tokenizer.dtype),
                starts[begun] - first,
                origins[begun],
                mask[first:stop] if masks else None,
                table.take(np.flatnonzero(begun)) if columns else None,
            )
            shards.append(writer.write_shard(split, number, first, stop - first, [chunk]))
    counts = {"documents": len(train) + len(val), "tokens": sum(s.tokens for s in shards)}
    writer.finish(
        tokenizer_files(tokenizer),
        command="prep",
        settings={"shard_size": shard_size},
        counts=counts,
        shards=shards,
        inputs=[{"path": "input.jsonl", "size": 0, "version": ""}],
    )
    writer.work.remove_tree()
    return Path(folder)


def without_block_sums(folder):
    """Make a dataset what version 1 of the format was: whole files have checksums, blocks none."""
    path = Path(folder, "manifest.json")
    fields = json.loads(path.read_bytes()) | {"version": 1}
    fields.pop("checksum", None)
    for shard in fields["shards"]:
        del shard["sidecars"]["blocks"]
        Path(folder, f"index/{shard['file']}.blocks").unlink()
    path.write_text(json.dumps(fields))
    return Path(folder)


def zero_in_place(path, start, count):
    """Maps and open files see this, as they do not see a new file."""
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(count))
