"""`retokenize`: turns shards of one vocabulary into those of another, without the original text."""

from dataclasses import replace

from shardmill.calls import operation
from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.run import run_job
from shardmill.ops.convert.job import rewriting_job, writer_for
from shardmill.ops.convert.options import RetokenizeOptions
from shardmill.ops.convert.translate import Translator
from shardmill.ops.summary import open_result, summarize
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.sample import TokenSample, disagreement
from shardmill.shards.documents import Delimiters
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_shards
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import Vocabulary, Writer
from shardmill.tokenizer import load_tokenizer


@operation(RetokenizeOptions)
def retokenize(options: RetokenizeOptions) -> Dataset:
    """Turn token shards into those of another vocabulary, and return the new train split.

    `src` may be a `Dataset`, which stands for all the splits at its path, read with the keywords
    that it was opened with. `tokenizer` is whatever `load_tokenizer` takes. The same call resumes
    an unfinished job, and does nothing for a finished one.

    >>> import shardmill
    >>> data = shardmill.retokenize("shards/web", "shards/web-gpt2", "gpt2")
    >>> data.vocab_size, data.text(0) == shardmill.open("shards/web").text(0)
    (50257, True)
    """
    hints = Hints(
        tokenizer=options.src_tokenizer,
        dtype=options.src_dtype,
        delimiter=options.src_delimiter,
        side=options.src_delimiter_side,
        prefix="src_",
    )
    reader, identity = open_shards(options.src, hints, descend=False)
    reader, shards = replace(reader, assume_complete=options.src_whole), reader.shards
    _refuse_loss_mask(shards)
    target = load_tokenizer(
        options.tokenizer,
        delimiter=options.delimiter,
        engine=options.engine,
        allow_lossy=options.allow_lossy,
    )
    writer = writer_for(shards, options.dst, Vocabulary.of(target), options.to)
    _check_source(shards, identity, check_sample=not options.no_source_check)
    if reader.is_undivided:
        writer = _without_delimiter(writer, shards, options)

    source = identity.tokenizer
    settings = {
        "tokenizer": target.setting,
        "delimiter": target.delimiter,
        "from": source.setting,
        "src_dtype": shards.dtype.name,
        "src_delimiter": reader.delimiters.delimiter,
        "src_delimiter_side": reader.delimiters.side,
        "src_whole": options.src_whole,
        "special_tokens": options.special_tokens,
        "invalid_utf8": options.invalid_utf8,
    }
    encoder = Translator(
        reader, writer, source, target, options.special_tokens, options.invalid_utf8
    )
    job = rewriting_job(
        "retokenize",
        encoder,
        target,
        settings,
        shard_size=options.shard_size,
        engine=options.engine,
    )
    summarize(job, run_job(job, options))
    return open_result(job)


def _refuse_loss_mask(shards: ShardSet) -> None:
    if shards.masks_tokens:
        mask_file = shards.shards[0].mask_file
        where = f", in {mask_file}" if mask_file else ""
        raise ShardmillError(
            f"{shards.path} has a loss mask{where}, which does not fit other tokens. Run "
            "`shardmill prep --chat` on the conversations with the new tokenizer. To train on "
            "every token, first run `shardmill convert --drop-mask`"
        )


def _without_delimiter(writer: Writer, shards: ShardSet, options: RetokenizeOptions) -> Writer:
    """Return the writer for a source that is one stream of text, with no documents."""
    if options.src_whole:
        raise ShardmillError(
            f"{shards.path} has no documents to be whole: drop {named('src_whole', True)}"
        )
    if options.delimiter is not None:
        say(f"there are no documents, so {named('delimiter')} is only saved with the tokenizer")
    return replace(writer, vocabulary=replace(writer.vocabulary, delimiter=None))


def _check_source(shards: ShardSet, identity: Identity, check_sample: bool) -> None:
    """Stop, and name the flag, if the source's vocabulary or delimiters are in doubt."""
    if not identity.is_certain:
        raise ShardmillError(identity.why_unknown)
    if identity.basis in ("manifest", "stamp"):  # shardmill wrote it
        return
    source, delimiters = identity.tokenizer, identity.delimiters
    if check_sample and (mismatch := disagreement(shards, source)):
        advice = TokenSample(shards).advice(identity.hints)
        if source.name in advice:  # it would only suggest the tokenizer that was just tried
            advice = ""
        raise ShardmillError(
            f"{mismatch}. If that is as it should be, add {named('no_source_check', True)}. "
            f"Otherwise correct {named('src_tokenizer')}{advice}"
        )
    if identity.lacks_delimiter:
        expected = source.delimiter if delimiters.delimiter is None else delimiters.delimiter
        raise ShardmillError(
            f"{shards.path} does not hold {source.name}'s delimiter {expected}. Name its own with "
            f"{named('src_delimiter')}, say {named('src_delimiter', 'none')}, or correct "
            f"{named('src_tokenizer')}{TokenSample(shards).advice(identity.hints)}"
        )
    if identity.doubt:
        raise ShardmillError(identity.doubt)
    layout = _describe(delimiters)
    say(f"reading {shards.path} as {shards.format} {shards.dtype}, {source.name}, {layout}")


def _describe(delimiters: Delimiters) -> str:
    if delimiters.side == "none":
        return "no delimiter"
    if delimiters.side == "both":
        return f"{delimiters.bos_id} and {delimiters.eos_id} on both sides of each document"
    return f"{delimiters.delimiter} {delimiters.side} each document"
