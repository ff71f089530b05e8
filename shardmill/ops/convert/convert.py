"""Shards to the same documents in another format, or back to text."""

from typing import Literal

from shardmill.checks import as_choice
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.run import run_job
from shardmill.ops import from_shards
from shardmill.ops.convert.to_jsonl import write_jsonl
from shardmill.ops.summary import Count, checks_settings, summarize
from shardmill.option_groups import JobOptions
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_rewrite
from shardmill.tokenizer import TokenizerLike

# llm.c's format is our own too, and there the mask is a sidecar.
_FORMATS_WITH_MASK = ("llmc", *(name for name in FORMATS if FORMATS[name].mask_suffix))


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
    drop_mask: bool = False,
    invalid_utf8: Literal["fail", "replace"] = "fail",
    workers: Count = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the documents of `src` to `dst` in the format `to`, as `shardmill convert` does."""
    as_choice("to", to, [*(name for name in FORMATS if FORMATS[name].is_writable), "jsonl"])
    for keyword, value in {"shard_size": shard_size, "ray": ray}.items():
        if to == "jsonl" and value is not None:
            raise SettingError(f"one process writes jsonl, and in no shards: drop {named(keyword)}")
    if to != "jsonl" and invalid_utf8 != "fail":
        raise SettingError(
            f"only jsonl is decoded to text: drop {named('invalid_utf8')}", "invalid_utf8"
        )
    hints = Hints(tokenizer=tokenizer, dtype=dtype, delimiter=delimiter)
    reader, identity = open_to_rewrite(src, hints)
    shards = reader.shards
    has_mask = not drop_mask and shards.masks_tokens
    if has_mask and to not in _FORMATS_WITH_MASK:
        raise ShardmillError(
            f"{shards.path} has a loss mask, for which {to} has no place. Convert it to "
            f"{' or '.join(_FORMATS_WITH_MASK)}, or add {named('drop_mask', True)} to train on "
            "every token"
        )
    if to == "jsonl":
        if workers and workers > 1:
            say(
                f"jsonl is written by one process, so of {named('workers', workers)} only one is "
                "used"
            )
        write_jsonl(reader, identity.tokenizer, dst, overwrite, invalid_utf8)
        return

    tokenizer = identity.tokenizer if identity.source else None
    vocabulary = from_shards.vocabulary_of(reader, identity, to)
    writer = from_shards.writer_for(shards, dst, vocabulary, to, has_mask)
    if reader.delimiters.side == "both":
        side = writer.delimiter_side
        say(f"of the two delimiters around each document, only the one {side} is kept")
    settings = {
        "tokenizer": tokenizer and tokenizer.setting,
        "dtype": shards.dtype.name,
        "delimiter": writer.vocabulary.delimiter,
        **({"drop_mask": True} if drop_mask else {}),
    }
    copier = from_shards.ShardEncoder(reader, writer)
    job = from_shards.job_from_shards("convert", copier, tokenizer, settings, shard_size)
    summarize(job, run_job(job, JobOptions(workers=workers, ray=ray, overwrite=overwrite)))
