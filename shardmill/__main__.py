import importlib
from typing import Any

from shardmill.console import Parser, count, run_command
from shardmill.jobs.flags import add_job_flags

_FORMATS = ["llmc", "raw", "npy", "megatron", "datatrove", "jsonl"]


def main() -> int | None:
    flags = _parser().parse_args()
    return importlib.import_module(f"shardmill.tools.{flags.tool.replace('-', '_')}").run(flags)


def _parser() -> Parser:
    parser = Parser("python -m shardmill", "Look into token shards, and convert them.")
    tools = parser.add_subparsers(dest="tool", required=True, metavar="TOOL", parser_class=Parser)

    def tool(name: str, about: str, *, path: str | None = "PATH") -> Any:
        own = tools.add_parser(name, prog=f"{parser.prog} {name}", help=about, description=about)
        if path:
            own.add_argument("path", metavar=path, help="a dataset, or one shard")
            add = own.add_argument_group("where the shards do not say").add_argument
            add("--tokenizer", metavar="T", help="their vocabulary")
            add("--dtype", choices=["uint16", "uint32"], help="their width")
            add("--delimiter", metavar="TOKEN", help="their delimiter's name or id, or none")
        return own

    add = tool("info", "counts, vocabulary and document lengths").add_argument
    add("--json", action="store_true", help="print one JSON object")

    add = tool("show", "a document as text, and where it came from").add_argument
    add("--doc", type=int, default=0, metavar="N", help="from 0; -1 is the last (default: 0)")
    add("--split", default="train", help="train (default) or val")
    add("--tokens", action="store_true", help="mark where each token ends")

    tool("verify", "check checksums, headers, ids and the index")

    convert = tool("convert", "write the same documents in another format", path="SRC")
    add = convert.add_argument
    add("dst", metavar="DST", help="a file for a file, a folder for a folder")
    add("--to", choices=_FORMATS, required=True)
    add("--shard-size", type=count, metavar="N", help="tokens in a shard (default: as in SRC)")
    add_job_flags(convert, tokenizes=False)

    add = tool("fit-tokenizer", "fit a byte-level BPE to text", path=None).add_argument
    add("sources", nargs="+", metavar="SOURCE", help="whatever prep reads, or token shards")
    add("--from", dest="source", metavar="T", help="the vocabulary of shards that do not say")
    add("--vocab-size", type=count, required=True, metavar="N", help="with the delimiter")
    add("--out", required=True, metavar="FILE", help="the tokenizer.json to write")
    about = "fit to a sample of this much text (default: 500M)"
    add("--max-bytes", type=count, default=500_000_000, metavar="N", help=about)
    add("--text-field", metavar="F", help="as in prep")
    add("--template", metavar="T", help="as in prep")
    add("--separator", metavar="S", help="as in prep")
    add("--on-error", choices=["fail", "skip"], default="fail", help="as in prep")
    add("--overwrite", action="store_true", help="replace FILE if it holds something else")
    return parser


if __name__ == "__main__":
    run_command(main, uses_blas=False)
