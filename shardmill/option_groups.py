"""Groups of options that several commands share. A command's options inherit those it needs."""

import codecs
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from shardmill.checks import as_choice, as_token, wrong_value
from shardmill.options import Options, option

TOKENIZER_HELP = "gpt2, llama, a tiktoken encoding, a Hub model, or a tokenizer.json"
ALLOW_LOSSY_HELP = "go on even if the tokenizer cannot represent some of the text"
IGNORE_SPLITS_HELP = "read val and test files, and rows with a split field, as training data"
VAL_SET_HELP = (
    "score these held-out sets in bits per byte: shards, or anything that prep reads. "
    "Of data with a val split, only that split is used"
)
VAL_SET_SIZE, VAL_SET_SIZE_HELP = "1MB", "sample a larger held-out set down to this much text"
WORKERS_HELP = "how many processes work (default: one for each usable core)"


def as_header(setting: str, value: Any) -> int | str:
    if value == "none":
        return "none"
    if not re.fullmatch("[1-9][0-9]{0,8}", str(value)):
        raise wrong_value(setting, value, "a line's number, from 1, or 'none'")
    return int(value)


def as_encoding(setting: str, value: Any) -> str:
    """Return the encoding's standard name, so that windows-1252 resumes a job of cp1252."""
    try:
        "".encode(value)  # also refuses codecs that are not for text, such as hex
    except (LookupError, ValueError, TypeError):
        expected = "a known text encoding, such as cp1252, latin-1 or shift_jis"
        raise wrong_value(setting, value, expected) from None
    return codecs.lookup(value).name


def as_dtype(setting: str, value: Any) -> str:
    """Return the name of a token's type, from that name or from a NumPy dtype."""
    return as_choice(setting, getattr(value, "name", value), ("uint16", "uint32"))


@dataclass(frozen=True)
class InputOptions(Options):
    """How to find the documents in files of text."""

    text_field: str | None = option(
        None, "the field that holds the text, such as meta.body", group="input", metavar="FIELD"
    )
    template: str | None = option(
        None, r"build each document from fields, as in '{title}\n{body}'", group="input"
    )
    separator: str | None = option(
        None, r"cut text files into documents at this text, such as '\n\n'", group="input"
    )
    encoding: str | None = option(
        None,
        "the encoding of text, JSON and CSV files, such as cp1252 (default: UTF-8)",
        group="input",
        metavar="NAME",
        check=as_encoding,
    )
    header: int | str | None = option(
        None,
        "the line that holds a table's header, from 1, or none",
        group="input",
        metavar="LINE|none",
        check=as_header,
    )
    quoting: Literal["csv", "none"] | None = option(
        None, "csv if a table's quotes enclose cells, or none if they are text", group="input"
    )
    on_error: Literal["fail", "skip"] = option(
        "fail", "stop at a bad row, or skip it and count it", group="input"
    )


@dataclass(frozen=True)
class FittingOptions(InputOptions):
    """A command that reads text from files or shards, and writes one file."""

    borrowed: ClassVar = {"chat": "prep", "src_delimiter": "retokenize"}

    overwrite: bool = option(False, "replace the output file if it holds something else")
    src_tokenizer: Any = option(
        None,
        "the vocabulary of shards that do not name theirs",
        group="input",
        flag="--from",
        metavar="TOKENIZER",
    )
    ignore_splits: bool = option(False, IGNORE_SPLITS_HELP, group="input")


@dataclass(frozen=True)
class ShardOptions(Options):
    """What other programs' shards do not say about themselves."""

    tokenizer: Any = option(None, "the shards' vocabulary", group="if the shards do not say")
    dtype: Literal["uint16", "uint32"] | None = option(
        None, "the type of the shards' tokens", group="if the shards do not say", check=as_dtype
    )
    delimiter: str | int | None = option(
        None,
        "the name or id of the token between the shards' documents, or none",
        group="if the shards do not say",
        metavar="TOKEN",
        check=as_token,
    )


@dataclass(frozen=True)
class JobOptions(Options):
    """Where a resumable job runs, and whether it may replace an earlier one's output."""

    workers: int | None = option(None, WORKERS_HELP, group="running")
    ray: str | None = option(
        None, "run on this Ray cluster: HOST:PORT, or auto", group="running", metavar="ADDRESS"
    )
    overwrite: bool = option(
        False, "replace what an earlier job wrote at the output", group="running"
    )


@dataclass(frozen=True)
class TokenizingOptions(JobOptions):
    """A job that turns text into tokens."""

    engine: Literal["auto", "reference"] = option(
        "auto", "reference turns the fast tokenizer off; the tokens are the same", group="running"
    )
    allow_lossy: bool = option(False, ALLOW_LOSSY_HELP, group="output")
