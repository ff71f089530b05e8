"""Shards of one vocabulary to shards of another, without the original text."""

import os
from dataclasses import replace
from typing import Literal

from shardmill.calls import public_call
from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.run import run_job
from shardmill.ops.convert.translate import Translator
from shardmill.ops.from_shards import job_from_shards, writer_for
from shardmill.ops.summary import Count, checks_settings, open_result, summarize
from shardmill.option_groups import JobOptions
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.sample import TokenSample, disagreement
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_shards
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import Vocabulary
from shardmill.tokenizer import TokenizerLike, load_tokenizer


@public_call()
@checks_settings
def retokenize(
    src: str | os.PathLike[str] | Dataset,
    dst: str | os.PathLike[str],
    tokenizer: TokenizerLike,
    *,
    src_tokenizer: TokenizerLike | None = None,
    src_dtype: Literal["uint16", "uint32", None] = None,
    src_delimiter: str | int | None = None,
    src_delimiter_side: Literal["before", "after", "both", None] = None,
    src_whole: bool = False,
    no_source_check: bool = False,
    to: Literal["llmc", "raw"] = "llmc",
    delimiter: str | int | None = None,
    shard_size: Count = None,
    special_tokens: Literal["fail", "drop", "text"] = "fail",
    invalid_utf8: Literal["fail", "keep"] = "fail",
    allow_lossy: bool = False,
    workers: Count = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: Literal["auto", "reference"] = "auto",
) -> Dataset:
    """Turn token shards into those of another vocabulary, and return the new train split.

    The same call resumes an unfinished job, and does nothing for a finished one.

    Args:
        src: A shard or a folder of shards. A `Dataset` stands for all the splits at its path,
            read with the keywords that it was opened with.
        dst: A file for a file, and a folder for a folder.
        tokenizer: The new vocabulary: whatever `load_tokenizer` takes.
        src_tokenizer: The vocabulary of a source that does not say. The command calls it `--from`.
        src_dtype: The width of a source that has no header.
        src_delimiter: The name or id of the source's delimiter, or `"none"`.
        src_delimiter_side: On which side of each document it stands.
        src_whole: The source begins and ends with whole documents, even with no delimiter there.
        no_source_check: Go on though its tokens are not those that its tokenizer would give.
        to: `"raw"` writes no header, and the delimiter after each document.
        delimiter: The name or id of the new delimiter.
        shard_size: Tokens in a shard, such as `"100M"`. By default as in the source.
        special_tokens: What to do with those that the new vocabulary lacks.
        invalid_utf8: `"keep"` writes bytes that are no whole character as byte tokens.
        allow_lossy: Go on where the new tokenizer loses some of the text.
        workers, ray, overwrite, engine: As for `prepare`.

    >>> import shardmill
    >>> data = shardmill.retokenize("shards/web", "shards/web-gpt2", "gpt2")
    >>> data.vocab_size, data.text(0) == shardmill.open("shards/web").text(0)
    (50257, True)
    """
    hints = Hints(
        tokenizer=src_tokenizer,
        dtype=src_dtype,
        delimiter=src_delimiter,
        side=src_delimiter_side,
        prefix="src_",
    )
    reader, identity = open_shards(src, hints, descend=False)
    shards = reader.shards
    _refuse_loss_mask(shards)
    target = load_tokenizer(tokenizer, delimiter=delimiter, engine=engine, allow_lossy=allow_lossy)
    writer = writer_for(shards, os.fspath(dst), Vocabulary.of(target), to)
    _check_source(shards, identity, check=not no_source_check)
    source, reader = identity.tokenizer, replace(reader, assume_complete=src_whole)
    if reader.is_undivided:
        if src_whole:
            raise ShardmillError(
                f"{shards.path} has no documents to be whole: drop {named('src_whole', True)}"
            )
        if delimiter is not None:
            say(f"there are no documents, so {named('delimiter')} is only saved with the tokenizer")
        writer = replace(writer, vocabulary=replace(writer.vocabulary, delimiter=None))

    settings = {
        "tokenizer": target.setting,
        "delimiter": target.delimiter,
        "from": source.setting,
        "src_dtype": shards.dtype.name,
        "src_delimiter": reader.delimiters.delimiter,
        "src_delimiter_side": reader.delimiters.side,
        "src_whole": bool(src_whole),
        "special_tokens": special_tokens,
        "invalid_utf8": invalid_utf8,
    }
    translator = Translator(reader, writer, source, target, special_tokens, invalid_utf8)
    job = job_from_shards("retokenize", translator, target, settings, shard_size, engine)
    summarize(job, run_job(job, JobOptions(workers=workers, ray=ray, overwrite=overwrite)))
    return open_result(job)


def _refuse_loss_mask(shards: ShardSet) -> None:
    if shards.masks_tokens:
        name = shards.shards[0].mask_file
        raise ShardmillError(
            f"{shards.path} has a loss mask{f', in {name}' if name else ''}, which does not fit "
            "other tokens. Run `shardmill prep --chat` on the conversations with the new "
            "tokenizer. To train on every token, first run `shardmill convert --drop-mask`"
        )


def _check_source(shards: ShardSet, identity: Identity, check: bool) -> None:
    """Stop, and name the flag, if the source's vocabulary or delimiters are in doubt."""
    if not identity.is_certain:
        raise ShardmillError(identity.why_unknown)
    source, delimiters = identity.tokenizer, identity.delimiters
    if identity.basis not in ("manifest", "stamp"):
        if check:
            _check_agreement(shards, identity)
        if identity.lacks_delimiter:
            lacking = source.delimiter if delimiters.delimiter is None else delimiters.delimiter
            raise ShardmillError(
                (
                    f"{shards.path} does not hold {source.name}'s delimiter {lacking}. Name its "
                    f"own with {named('src_delimiter')}, say {named('src_delimiter', 'none')}, or "
                    f"correct {named('src_tokenizer')}"
                )
                + TokenSample(shards).advice(identity.hints)
            )
        if identity.doubt:
            raise ShardmillError(identity.doubt)
        where = {"both": "on both sides of", "none": ""}.get(delimiters.side, delimiters.side)
        ids = " and ".join(str(t) for t in (delimiters.bos_id, delimiters.eos_id) if t is not None)
        layout = f"{ids} {where} each document" if where else "no delimiter"
        say(f"reading {shards.path} as {shards.format} {shards.dtype}, {source.name}, {layout}")


def _check_agreement(shards: ShardSet, identity: Identity) -> None:
    source = identity.tokenizer
    if mismatch := disagreement(shards, source):
        advice = TokenSample(shards).advice(identity.hints)
        raise ShardmillError(
            f"{mismatch}. If that is as it should be, add {named('no_source_check', True)}. "
            f"Otherwise correct {named('src_tokenizer')}{'' if source.name in advice else advice}"
        )
