from collections.abc import Sequence

from shardmill.cli.command import Parser, add_job_flags, count

_DESCRIPTION = """\
Turn token shards into those of another vocabulary, without the original text.
After any interruption, the same command carries on."""

_EXAMPLES = """\
examples:
  python -m retokenize shards/fineweb10B-gpt2 shards/fineweb10B-llama3 llama
  python -m retokenize 00.npy new/00.npy tok.json --from allenai/dolma2-tokenizer --to raw"""


def main(prog: str, arguments: Sequence[str]) -> None:
    flags = _parser(prog).parse_args(arguments)
    from shardmill.cli.summary import run_and_report
    from shardmill.ops.retokenize.plan import plan_job

    run_and_report(plan_job(flags), flags)


def _parser(prog: str) -> Parser:
    parser = Parser(prog, _DESCRIPTION, _EXAMPLES)
    parser.usage = "%(prog)s SRC DST TOKENIZER [options]"
    add = parser.add_argument
    add("src", metavar="SRC", help="a shard or a folder of shards, on a disk or in s3://")
    add("dst", metavar="DST", help="a file for a file, a folder for a folder")
    about = "gpt2, llama, a tiktoken encoding, a Hub model, or a tokenizer.json"
    add("tokenizer", metavar="TOKENIZER", help=about)

    add = parser.add_argument_group("source, where it does not say").add_argument
    add("--from", dest="source", metavar="TOKENIZER", help="its vocabulary")
    add("--src-dtype", choices=["uint16", "uint32"], help="its width, if it has no header")
    add("--src-delimiter", metavar="TOKEN", help="its delimiter's name or id, or none")
    add("--src-delimiter-side", choices=["before", "after", "both"], help="of each document")
    about = "it begins and ends with whole documents, even with no delimiter there"
    add("--src-whole", action="store_true", help=about)
    about = "go on though its tokens are not those that its tokenizer would give"
    add("--no-source-check", action="store_true", help=about)

    add = parser.add_argument_group("output").add_argument
    about = "llmc (default), or raw: no header, and the delimiter after each document"
    add("--to", choices=["llmc", "raw"], default="llmc", help=about)
    add("--delimiter", metavar="TOKEN", help="the name or id of the target's delimiter")
    add("--shard-size", type=count, metavar="N", help="tokens in a shard (default: as in SRC)")
    about = "what to do with those that the target lacks (default: fail)"
    add("--special-tokens", choices=["fail", "drop", "text"], default="fail", help=about)
    about = "keep writes such bytes as the target's byte tokens (default: fail)"
    add("--invalid-utf8", choices=["fail", "keep"], default="fail", help=about)
    add_job_flags(parser)
    return parser
