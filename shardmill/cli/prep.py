import argparse
from collections.abc import Sequence

from shardmill.cli.command import Parser, add_job_flags, count
from shardmill.ops.prepare.recipes import FINEWEB_VERSIONS, RECIPES

_DESCRIPTION = f"""\
Tokenize text into llm.c-format shards. After any interruption, the same command carries on.

A SOURCE is a file, a folder, a glob, an https:// or s3:// URL, or hf:org/name[:config[:split]].
A RECIPE is one of {", ".join(RECIPES)}."""

_EXAMPLES = """\
examples:
  python -m prep corpus/ --tokenizer llama
  python -m prep 'code/*.parquet' --template '// File: {file}\\n{code}'
  python -m prep fineweb-edu --max-tokens 1B"""


def main(prog: str, arguments: Sequence[str]) -> None:
    flags = _parser(prog).parse_intermixed_args(arguments)
    from shardmill.cli.summary import run_and_report
    from shardmill.ops.prepare.plan import plan_job

    run_and_report(plan_job(flags), flags)


def _parser(prog: str) -> Parser:
    parser = Parser(prog, _DESCRIPTION, _EXAMPLES)
    parser.usage = "%(prog)s (SOURCE... | RECIPE) [options]"
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=argparse.SUPPRESS)

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--out", metavar="DIR", help="a folder or s3:// URL (default: a folder in shards/)")
    about = "gpt2 (default), llama, a tiktoken encoding, a Hub model, or a tokenizer.json"
    add("--tokenizer", default="gpt2", metavar="T", help=about)
    add("--delimiter", metavar="TOKEN", help="the name or id of the token before each document")
    add("--shard-size", type=count, metavar="N", help="tokens in a shard (default: 100M)")
    add("--max-tokens", type=count, metavar="N", help="stop at the last document that fits in N")
    add = output.add_mutually_exclusive_group().add_argument
    about = "hold out this share of documents, by a hash of their text (default: 0.01)"
    add("--val-fraction", type=_fraction, metavar="F", help=about)
    add(
        "--val-tokens", type=_count_or_zero, metavar="N", help="hold out the first N, as llm.c does"
    )

    add = parser.add_argument_group("input").add_argument
    add("--text-field", metavar="F", help="the field that holds the text, such as meta.body")
    add("--template", metavar="T", help="build each document from fields: '{title}\\n{body}'")
    add("--chat", action="store_true", help="read conversations, and train on the replies only")
    add("--chat-template", metavar="FILE", help="a Jinja template to use for --chat")
    add("--separator", metavar="S", help="cut text files into documents here, such as '\\n\\n'")
    about = "on a bad row, stop (default), or skip it and list it in a report"
    add("--on-error", choices=["fail", "skip"], default="fail", help=about)

    add = parser.add_argument_group("recipes").add_argument
    add("--input", metavar="PATH", help="read the recipe's files from here, with no download")
    add("--version", choices=FINEWEB_VERSIONS, help="which FineWeb sample (default: 10B)")
    add_job_flags(parser)
    return parser


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not from 0 up to 1, such as 0.01")


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)
