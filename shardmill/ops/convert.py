"""Shards to the same documents in another format, or back to text."""

import os

import numpy as np

from shardmill.errors import ShardmillError, as_choice
from shardmill.io.console import plural, report, say
from shardmill.io.folder import parent_and_name, shown
from shardmill.jobs.run import run_job
from shardmill.ops import from_shards
from shardmill.ops.running import Count, checks_settings, summarize
from shardmill.shards.documents import DocumentReader
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Identity
from shardmill.shards.writer import Vocabulary
from shardmill.tokenizer import Tokenizer, TokenizerLike


@checks_settings
def convert(
    src: str,
    dst: str,
    to: str,
    *,
    tokenizer: TokenizerLike | None = None,
    dtype: str | None = None,
    delimiter: str | int | None = None,
    shard_size: Count = None,
    workers: Count = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the documents of `src` to `dst` in the format `to`, as `shardmill convert` does."""
    as_choice("to", to, [*FORMATS, "jsonl"])
    reader, identity = from_shards.open_shards(src, tokenizer, dtype, delimiter, descend=False)
    shards = reader.shards
    if identity.lacks_delimiter:
        raise ShardmillError(
            f"it is not clear what parts the documents of {shards.path}. "
            "Give --delimiter an id, or none, or name the vocabulary with --tokenizer"
        )
    if identity.basis == "guess":
        say(f"{shards.path} does not name its vocabulary: it is taken to be {identity.name}")
    if shards.mask is not None:
        say(f"warning: the loss mask of {shards.path} is not carried over")
    if to == "jsonl":
        _write_jsonl(reader, identity.tokenizer, dst, overwrite)
        return

    tokenizer = identity.tokenizer if identity.source else None
    writer = from_shards.writer_for(shards, dst, _vocabulary(reader, identity, to), to)
    if reader.delimiters.side == "both":
        side = writer.delimiter_side
        say(f"of the two delimiters around each document, only the one {side} is kept")
    settings = {
        "tokenizer": tokenizer and tokenizer.setting,
        "dtype": shards.dtype.name,
        "delimiter": writer.vocabulary.delimiter,
    }
    copier = from_shards.ShardEncoder(reader, writer)
    job = from_shards.job_from_shards("convert", copier, tokenizer, settings, shard_size)
    summarize(job, run_job(job, workers=workers, ray=ray, overwrite=overwrite))


def _vocabulary(reader: DocumentReader, identity: Identity, format: str) -> Vocabulary:
    delimiters, size = reader.delimiters, identity.vocab_size
    delimiter = delimiters.delimiter
    if delimiters.side == "both" and FORMATS[format].delimiter_side == "after":
        delimiter = delimiters.eos_id
    has_own_index = bool(FORMATS[format].companion_suffixes)
    if delimiter is None and identity.source and not (has_own_index or reader.is_undivided):
        delimiter = identity.tokenizer.delimiter  # this format has nothing else to part documents
    is_narrow = size <= 1 << 16 if size else reader.shards.dtype.itemsize <= 2
    dtype = np.dtype("<u2" if is_narrow else "<u4")
    return Vocabulary(dtype, delimiter, identity.name, identity.fingerprint, size)


def _write_jsonl(reader: DocumentReader, tokenizer: Tokenizer, dst: str, overwrite: bool) -> None:
    import orjson

    shards, (folder, name) = reader.shards, parent_and_name(dst)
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
            raise ShardmillError(f"{dst} is the source itself: write somewhere else")
        if not overwrite:
            raise ShardmillError(f"{shown(folder.path(name))} exists. Add --overwrite")

    for name, splits in files.items():
        lines = repaired = 0
        with folder.create(name) as file:
            for split in splits:
                for utf8 in from_shards.decoded_documents(reader, tokenizer, split):
                    text = str(utf8, "utf-8", "replace")
                    lines += 1
                    repaired += "\ufffd" in text and text.encode() != utf8
                    file.write(orjson.dumps({"text": text, "split": split}) + b"\n")
        report(f"{shown(folder.path(name))}: {plural(lines, 'document')}")
        if repaired:
            say(f"in {repaired:,} of them, bytes that are no whole character became U+FFFD")
