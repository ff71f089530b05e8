"""`convert`: writes the same documents in another format, or as text."""

from dataclasses import dataclass

from shardmill.calls import Facts, operation
from shardmill.checks import as_choice
from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.run import run_job
from shardmill.ops.convert.encoder import ShardEncoder
from shardmill.ops.convert.job import rewriting_job, writer_for
from shardmill.ops.convert.options import ConvertOptions
from shardmill.ops.convert.to_jsonl import write_jsonl
from shardmill.ops.from_shards import vocabulary_of
from shardmill.ops.summary import summarize
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Hints
from shardmill.shards.open import OpenedShards, open_to_rewrite

# llm.c's format has no place for a mask, but it is also ours, and we keep the mask in a sidecar.
_FORMATS_WITH_MASK = ("llmc", *(name for name in FORMATS if FORMATS[name].mask_suffix))


@dataclass(frozen=True)
class Converted(Facts):
    """What `convert` wrote. It also works as the path of that file or folder."""

    path: str
    format: str
    documents: int
    tokens: int | None = None  # jsonl has no tokens, shards or vocabulary
    shards: int | None = None
    vocab_size: int | None = None

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@operation(ConvertOptions)
def convert(options: ConvertOptions) -> Converted:
    """Write the documents of some shards in another format, or as text in JSON lines.

    `src` may be a `Dataset`, which stands for all the splits at its path. The result describes the
    output, and can be passed on as its path. The same call resumes an unfinished job, and does
    nothing for a finished one. jsonl is the exception: it is always written whole.

    >>> import shardmill
    >>> written = shardmill.convert("shards/web", "shards/web-megatron", to="megatron")
    >>> written.format, written.documents
    ('megatron', 1500)
    >>> shardmill.open(written).text(0) == shardmill.open("shards/web").text(0)
    True
    """
    writable = [name for name, format in FORMATS.items() if format.is_writable]
    as_choice("to", options.to, [*writable, "jsonl"])
    source = open_to_rewrite(options.src, Hints.of(options))
    has_mask = not options.drop_mask and source.shards.masks_tokens
    if has_mask and options.to not in _FORMATS_WITH_MASK:
        raise ShardmillError(
            f"{source.shards.path} has a loss mask, for which {options.to} has no place. Convert "
            f"it to {' or '.join(_FORMATS_WITH_MASK)}, or add {named('drop_mask', True)} to train "
            "on every token"
        )
    if options.to == "jsonl":
        path, documents = write_jsonl(source.reader, source.identity.tokenizer, options)
        return Converted(path, "jsonl", documents)
    return _to_shards(source, options, has_mask)


def _to_shards(source: OpenedShards, options: ConvertOptions, has_mask: bool) -> Converted:
    reader, identity = source
    tokenizer = identity.tokenizer if identity.source else None
    vocabulary = vocabulary_of(reader, identity, options.to)
    writer = writer_for(reader.shards, options.dst, vocabulary, options.to, has_mask)
    if reader.delimiters.side == "both":
        side = writer.delimiter_side
        say(f"of the two delimiters around each document, only the one {side} is kept")
    settings = {
        "tokenizer": tokenizer.setting if tokenizer else None,
        "dtype": reader.shards.dtype.name,
        "delimiter": vocabulary.delimiter,
        **({"drop_mask": True} if options.drop_mask else {}),
    }
    encoder = ShardEncoder(reader, writer)
    job = rewriting_job("convert", encoder, tokenizer, settings, shard_size=options.shard_size)
    result = run_job(job, options)
    summarize(job, result)
    manifest = result.manifest
    return Converted(
        path=writer.path,
        format=options.to,
        documents=manifest.counts["documents"],
        tokens=manifest.counts["tokens"],
        shards=len(manifest.shards),
        vocab_size=vocabulary.vocab_size,
    )
