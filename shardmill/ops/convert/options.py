"""The options of `retokenize` and `convert`, as commands and as Python calls."""

from dataclasses import dataclass
from typing import Any, Literal

from shardmill.checks import as_path, as_path_or_dataset, as_token
from shardmill.errors import SettingError, named
from shardmill.option_groups import (
    TOKENIZER_HELP,
    JobOptions,
    ShardOptions,
    TokenizingOptions,
    as_dtype,
)
from shardmill.options import REQUIRED, argument, option

_SRC_HELP = "a shard or a folder of shards, on a disk or in s3://"
_DST_HELP = "where to write: a file if the source is one, and otherwise a folder"
_SHARD_SIZE_HELP = "tokens in a shard (default: as in the source)"
_SOURCE = "if the source's shards do not say"


@dataclass(frozen=True)
class RetokenizeOptions(TokenizingOptions):
    """Turn token shards into those of another vocabulary, without the original text.
    After an interruption, the same command resumes."""

    examples = (
        "shardmill retokenize shards/fineweb10B-gpt2 shards/fineweb10B-llama3 llama",
        "shardmill retokenize 00.npy new/00.npy tok.json --from allenai/dolma2-tokenizer --to raw",
    )

    src: Any = argument(_SRC_HELP, check=as_path_or_dataset)
    dst: str = argument(_DST_HELP, check=as_path)
    tokenizer: Any = argument(f"the new vocabulary: {TOKENIZER_HELP}")

    src_tokenizer: Any = option(
        None, "the source's vocabulary", group=_SOURCE, flag="--from", metavar="TOKENIZER"
    )
    src_dtype: Literal["uint16", "uint32"] | None = option(
        None, "the type of the source's tokens, if it has no header", group=_SOURCE, check=as_dtype
    )
    src_delimiter: str | int | None = option(
        None,
        "the name or id of the token between the source's documents, or none",
        group=_SOURCE,
        metavar="TOKEN",
        check=as_token,
    )
    src_delimiter_side: Literal["before", "after", "both"] | None = option(
        None, "on which side of each document the source's delimiter stands", group=_SOURCE
    )
    src_whole: bool = option(
        False,
        "the source's first and last documents are whole, even where no delimiter shows that",
        group=_SOURCE,
    )
    no_source_check: bool = option(
        False,
        "go on even if a sample of the source's text does not encode back to the same tokens",
        group=_SOURCE,
    )

    to: Literal["llmc", "raw"] = option(
        "llmc",
        "the new format; raw has no header, and its delimiter follows each document",
        group="output",
    )
    delimiter: str | int | None = option(
        None, "the name or id of the new delimiter", group="output", metavar="TOKEN", check=as_token
    )
    shard_size: int | None = option(None, _SHARD_SIZE_HELP, group="output")
    special_tokens: Literal["fail", "drop", "text"] = option(
        "fail",
        "at a special token that the new vocabulary lacks: stop, drop it, or write it as text",
        group="output",
    )
    invalid_utf8: Literal["fail", "keep"] = option(
        "fail", "at bytes that are not UTF-8: stop, or keep them as byte tokens", group="output"
    )


@dataclass(frozen=True)
class ConvertOptions(ShardOptions, JobOptions):
    """Write the same documents in another shard format, or as text in JSON lines."""

    examples = (
        "shardmill convert shards/web shards/web-megatron --to megatron",
        "shardmill convert shards/web web.jsonl --to jsonl",
    )

    src: Any = argument(_SRC_HELP, check=as_path_or_dataset)
    dst: str = argument(_DST_HELP, check=as_path)
    # `convert` checks this against the table of formats, which is too slow to import for --help.
    to: str = option(
        REQUIRED,
        "the new format: llmc, raw, npy, megatron, datatrove or jsonl",
        by_position=True,
        group="output",
        metavar="FORMAT",
    )
    shard_size: int | None = option(None, _SHARD_SIZE_HELP, group="output")
    drop_mask: bool = option(
        False, "leave out a loss mask, so that every token is trained on", group="output"
    )
    invalid_utf8: Literal["fail", "replace"] = option(
        "fail", "at bytes that are not UTF-8: stop, or write U+FFFD to the jsonl", group="output"
    )

    def check_conflicts(self) -> None:
        if self.to == "jsonl":
            for name in ("shard_size", "ray"):
                if getattr(self, name) is not None:
                    raise SettingError(
                        f"jsonl is written by one process, and has no shards: drop {named(name)}",
                        name,
                    )
        elif self.invalid_utf8 != "fail":
            raise SettingError(
                f"only jsonl is decoded to text: drop {named('invalid_utf8')}", "invalid_utf8"
            )
