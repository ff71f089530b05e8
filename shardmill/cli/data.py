"""The flags of the commands that work on data. The library has their defaults and checks."""

import argparse
import importlib
from typing import Any

from shardmill.cli.command import Parser

_TOKENIZERS = "llama, a tiktoken encoding, a Hub model, or a tokenizer.json"
_ALLOW_LOSSY = "go on where the tokenizer loses some of the text"
_IGNORE_SPLITS = "read val and test files, and rows with a split field, as training data"
_RETOKENIZE = """\
Turn token shards into those of another vocabulary, without the original text.
After any interruption, the same command carries on."""
_RETOKENIZE_EXAMPLES = """\
examples:
  shardmill retokenize shards/fineweb10B-gpt2 shards/fineweb10B-llama3 llama
  shardmill retokenize 00.npy new/00.npy tok.json --from allenai/dolma2-tokenizer --to raw"""
_CURATE = """\
Filter, deduplicate, decontaminate, mix and shuffle shards into a new dataset, in that order.
All of it applies to train. Val is kept whole, and its exact copies in train always go.
After any interruption, the same command carries on.

Several SRCs are merged. With weights, which are shares of the tokens, they are mixed."""
_CURATE_EXAMPLES = """\
examples:
  shardmill curate shards/web --out shards/clean --dedup near --decontaminate hellaswag_val.jsonl
  shardmill curate shards/web:0.9 shards/code:0.1 --out shards/mix --max-tokens 1B --shuffle"""


def retokenize(parser: Parser, arguments: list[str]) -> None:
    parser.description, parser.epilog = _RETOKENIZE, _RETOKENIZE_EXAMPLES
    parser.usage = "%(prog)s SRC DST TOKENIZER [options]"
    add = parser.add_argument
    add("src", metavar="SRC", help="a shard or a folder of shards, on a disk or in s3://")
    add("dst", metavar="DST", help="a file for a file, a folder for a folder")
    add("tokenizer", metavar="TOKENIZER", help=f"gpt2, {_TOKENIZERS}")

    add = parser.add_argument_group("source, where it does not say").add_argument
    add("--from", dest="src_tokenizer", metavar="TOKENIZER", help="its vocabulary")
    add("--src-dtype", metavar="uint16|uint32", help="its width, if it has no header")
    add("--src-delimiter", metavar="TOKEN", help="its delimiter's name or id, or none")
    add("--src-delimiter-side", metavar="before|after|both", help="of each document")
    about = "it begins and ends with whole documents, even with no delimiter there"
    add("--src-whole", action="store_true", help=about)
    about = "go on though its tokens are not those that its tokenizer would give"
    add("--no-source-check", action="store_true", help=about)

    add = parser.add_argument_group("output").add_argument
    about = "llmc (default), or raw: no header, and the delimiter after each document"
    add("--to", metavar="llmc|raw", help=about)
    add("--delimiter", metavar="TOKEN", help="the name or id of the target's delimiter")
    add("--shard-size", metavar="N", help="tokens in a shard (default: as in SRC)")
    about = "what to do with those that the target lacks (default: fail)"
    add("--special-tokens", metavar="fail|drop|text", help=about)
    about = "keep writes such bytes as the target's byte tokens (default: fail)"
    add("--invalid-utf8", metavar="fail|keep", help=about)
    add("--allow-lossy", action="store_true", help=_ALLOW_LOSSY)
    _job_flags(parser)
    _call("ops.convert.retokenize", "retokenize", parser.parse_args(arguments))


def curate(parser: Parser, arguments: list[str]) -> None:
    parser.description, parser.epilog = _CURATE, _CURATE_EXAMPLES
    parser.usage = "%(prog)s SRC[:WEIGHT]... --out DIR [options]"
    parser.add_argument("sources", nargs="+", metavar="SRC", help=argparse.SUPPRESS)

    add = parser.add_argument_group("removing").add_argument
    add("--min-doc-tokens", metavar="N", help="remove shorter documents; the delimiter counts")
    add("--max-doc-tokens", metavar="N", help="remove longer documents")
    add("--dedup", metavar="exact|near", help="remove exact, or also near, copies")
    about = "the least Jaccard similarity of a near copy's five-word shingles (default: 0.8)"
    add("--similarity", metavar="J", help=about)
    about = "remove documents that quote an item of these test sets, which are files or shards"
    add("--decontaminate", nargs="+", action="extend", metavar="TESTS", help=about)

    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="DIR", help="a folder or s3:// URL")
    add("--max-tokens", metavar="N", help="keep a uniform sample of N train tokens")
    add("--shuffle", action="store_true", help="put train's documents in a random order")
    add("--seed", metavar="N", help="of the sample and the shuffle (default: 0)")
    add("--shard-size", metavar="N", help="tokens in a shard (default: as in the first SRC)")
    add("--dry-run", action="store_true", help="only print the counts and a few examples")
    _hint_flags(parser)
    _input_flags(parser, "reading the test sets")
    _job_flags(parser, tokenizes=False)
    _call("ops.curate.curate", "curate", parser.parse_intermixed_args(arguments))


def convert(parser: Parser, arguments: list[str]) -> None:
    add = _shard_flags(parser, "src")
    add("dst", metavar="DST", help="a file for a file, a folder for a folder")
    add("--to", metavar="llmc|raw|npy|megatron|datatrove|jsonl", required=True)
    add("--shard-size", metavar="N", help="tokens in a shard (default: as in SRC)")
    add("--drop-mask", action="store_true", help="leave out a loss mask, to train on every token")
    about = "replace writes such bytes to jsonl as U+FFFD (default: fail)"
    add("--invalid-utf8", metavar="fail|replace", help=about)
    _job_flags(parser, tokenizes=False)
    _call("ops.convert.convert", "convert", parser.parse_args(arguments))


def fit_tokenizer(parser: Parser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="whatever prep reads, or token shards")
    about = "the vocabulary of shards that do not say"
    add("--from", dest="src_tokenizer", metavar="T", help=about)
    add("--vocab-size", required=True, metavar="N", help="with the delimiter")
    add("--superword-from", metavar="N", help="fit a SuperBPE: ids from N on may span spaces")
    add("--out", required=True, metavar="FILE", help="the tokenizer.json to write")
    add("--max-bytes", metavar="N", help="fit to a sample of this much text (default: 500M)")
    add("--overwrite", action="store_true", help="replace FILE if it holds something else")
    add = _input_flags(parser)
    add("--ignore-splits", action="store_true", help=_IGNORE_SPLITS)
    _call("ops.fit_tokenizer", "fit_tokenizer", parser.parse_args(arguments))


def _input_flags(parser: Parser, title: str = "input") -> Any:
    add = parser.add_argument_group(title).add_argument
    add("--text-field", metavar="F", help="the field that holds the text, such as meta.body")
    add("--template", metavar="T", help="build each document from fields: '{title}\\n{body}'")
    add("--separator", metavar="S", help="cut text files into documents here, such as '\\n\\n'")
    about = "of text, JSON and CSV files, such as cp1252 (default: UTF-8)"
    add("--encoding", metavar="NAME", help=about)
    add("--header", metavar="LINE|none", help="where a table's header is, if that is in doubt")
    about = "whether a table's quotes enclose cells or are text, if that is in doubt"
    add("--quoting", metavar="csv|none", help=about)
    about = "on a bad row, stop (default), or skip it and count it"
    add("--on-error", metavar="fail|skip", help=about)
    return add


def _shard_flags(parser: Parser, name: str = "path") -> Any:
    parser.add_argument(name, metavar=name.upper(), help="a dataset, or one shard")
    _hint_flags(parser)
    return parser.add_argument


def _hint_flags(parser: Parser) -> None:
    add = parser.add_argument_group("where the shards do not say").add_argument
    add("--tokenizer", metavar="T", help="their vocabulary")
    add("--dtype", metavar="uint16|uint32", help="their width")
    add("--delimiter", metavar="TOKEN", help="their delimiter's name or id, or none")


def _job_flags(parser: Parser, *, tokenizes: bool = True) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--workers", metavar="N", help="default: one for each usable core")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT, or auto")
    add("--overwrite", action="store_true", help="replace what an earlier job wrote at the output")
    if tokenizes:
        about = "reference leaves the fast engine out; the tokens are the same"
        add("--engine", metavar="auto|reference", help=about)


def _call(module: str, name: str, flags: argparse.Namespace) -> Any:
    """Call with the flags that were given. Importing only now spares --help the wait for NumPy."""
    given = {keyword: value for keyword, value in vars(flags).items() if value is not None}
    return getattr(importlib.import_module(f"shardmill.{module}"), name)(**given)
