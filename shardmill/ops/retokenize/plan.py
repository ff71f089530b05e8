"""From the flags to a job."""

from argparse import Namespace
from dataclasses import replace

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.jobs.job import Job, tokenizer_setting
from shardmill.ops.from_shards import job_from_shards, writer_for
from shardmill.ops.retokenize.encoder import Retokenizer
from shardmill.ops.retokenize.source import settle_source
from shardmill.ops.retokenize.translate import Translator
from shardmill.shards.discover import find_shards
from shardmill.shards.writer import Vocabulary
from shardmill.tokenizer import load_tokenizer


def plan_job(flags: Namespace) -> Job:
    shards = find_shards(flags.src, flags.src_dtype, descend=False)
    if shards.mask is not None:
        raise ShardmillError(
            f"{shards.path} has a loss mask, and a chat template that belongs to its vocabulary. "
            "Run `python -m prep --chat` on the conversations with the new tokenizer"
        )
    target = load_tokenizer(flags.tokenizer, delimiter=flags.delimiter, engine=flags.engine)
    writer = writer_for(shards, flags.dst, Vocabulary.of(target), flags.to)
    source, reader = settle_source(shards, flags)
    if reader.is_undivided:
        writer = replace(writer, vocabulary=replace(writer.vocabulary, delimiter=None))
    for role, tokenizer in (("source", source), ("target", target)):
        if example := tokenizer.traits.loses:
            say(f"warning: the {role} {tokenizer.name} does not keep text whole: {example}")

    settings = {
        "tokenizer": tokenizer_setting(target),
        "delimiter": target.delimiter,
        "from": tokenizer_setting(source),
        "src_dtype": shards.dtype.name,
        "src_delimiter": reader.delimiters.delimiter,
        "src_delimiter_side": reader.delimiters.side,
        "src_whole": flags.src_whole,
        "special_tokens": flags.special_tokens,
        "invalid_utf8": flags.invalid_utf8,
    }
    translator = Translator(source, target, flags.special_tokens, flags.invalid_utf8)
    encoder = Retokenizer(reader, translator, writer)
    return job_from_shards(
        "retokenize", shards, writer, target, encoder, settings, flags.shard_size
    )
