"""The `shardmill` executable: it finds the command, and imports that one alone."""

import difflib
import importlib
import sys
from typing import Any, NoReturn

from shardmill import __version__
from shardmill.cli.command import Parser, add_job_flags, count, run_command

_FORMATS = ["llmc", "raw", "npy", "megatron", "datatrove", "jsonl"]

_DATA_COMMANDS = {
    "prep": "tokenize text into shards",
    "retokenize": "turn shards into those of another vocabulary",
    "convert": "write the same documents in another format",
    "fit-tokenizer": "fit a byte-level BPE to text",
    "info": "counts, vocabulary and document lengths",
    "show": "a document as text, and where it came from",
    "verify": "check checksums, headers, ids and the index",
}
_MODEL_COMMANDS = {
    "train": "train a model, or carry on with a run",
    "generate": "continue a prompt",
    "evaluate": "score a model on shards and on tasks",
    "export": "write a model as a folder that transformers loads",
    "trace": "the batch that a run trained on at one step",
}
_COMMANDS = _DATA_COMMANDS | _MODEL_COMMANDS


def main(command: str | None = None, prog: str | None = None) -> NoReturn:
    """Run `command`, or else the one that the first argument names, and exit."""
    arguments = sys.argv[1:]
    if command is None:
        command, arguments = _command_named(arguments), arguments[1:]
    prog = prog or f"shardmill {command}"
    run_command(lambda: _run(command, prog, arguments), uses_blas=command in _MODEL_COMMANDS)


def _command_named(arguments: list[str]) -> str:
    if arguments and arguments[0] in _COMMANDS:
        return arguments[0]
    listing = "\n\n".join(
        "\n".join([title, *(f"  {name:<15}{about}" for name, about in commands.items())])
        for title, commands in (("data:", _DATA_COMMANDS), ("models:", _MODEL_COMMANDS))
    )
    about = f"From raw text to a trained GPT.\n\n{listing}"
    parser = Parser("shardmill", about, "`shardmill COMMAND --help` lists a command's options.")
    parser.usage = "%(prog)s COMMAND [options]"
    parser.add_argument("--version", action="version", version=f"shardmill {__version__}")
    parser.parse_known_args(arguments[:1])
    if not arguments:
        parser.exit(2, parser.format_help())
    if close := difflib.get_close_matches(arguments[0].lower(), _COMMANDS, n=1):
        parser.error(f"there is no command {arguments[0]!r}. Did you mean {close[0]}?")
    parser.error(f"there is no command {arguments[0]!r}. Begin with one of {', '.join(_COMMANDS)}")


def _run(command: str, prog: str, arguments: list[str]) -> int | None:
    if command in ("prep", "retokenize", *_MODEL_COMMANDS):
        return importlib.import_module(f"shardmill.cli.{command}").main(prog, arguments)
    flags = _parser().parse_args([command, *arguments])
    package = "ops" if flags.tool in ("convert", "fit-tokenizer") else "cli"
    return importlib.import_module(f"shardmill.{package}.{flags.tool.replace('-', '_')}").run(flags)


def _parser() -> Parser:
    parser = Parser("shardmill", "Look into token shards, and convert them.")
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
