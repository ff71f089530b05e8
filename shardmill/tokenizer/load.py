"""From what a user types to a `Tokenizer`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardmill.errors import ShardmillError
from shardmill.tokenizer.cache import entry_for, named_entry
from shardmill.tokenizer.delimiter import settle_delimiter
from shardmill.tokenizer.sources import builtin_name, from_files, parse_json
from shardmill.tokenizer.tokenizer import SAVED_VERSION, Tokenizer


def load_tokenizer(
    spec: str | Path, *, delimiter: str | int | None = None, engine: str = "auto"
) -> Tokenizer:
    """Load `gpt2`, `llama`, a tiktoken encoding, a Hub name, a tokenizer.json or its folder.

    `delimiter` is a token's name or id, for a tokenizer that has no obvious one.
    `engine="reference"` leaves the fast engine out. The tokens are the same.
    """
    if engine not in ("auto", "reference"):
        raise ShardmillError(f"engine is 'auto' or 'reference', not {engine!r}")
    builtin = builtin_name(spec) if isinstance(spec, str) else None
    path = Path(spec).expanduser()
    if builtin is None and path.exists():
        return _from_path(path, delimiter, engine)
    name = builtin or str(spec)
    if isinstance(spec, Path) or name.endswith(".json") or name.startswith((".", "/", "~")):
        raise ShardmillError(f"tokenizer {spec}: no such file or folder")
    entry, token = settle_delimiter(named_entry(name), delimiter, name)
    return Tokenizer(entry, name, token, engine)


def read_tokenizer(
    read: Callable[[str], bytes | None],
    place: str,
    name: str,
    delimiter: str | int | None = None,
    engine: str = "auto",
) -> Tokenizer:
    """Load the folder at `place`, whose files `read` gives by name."""
    definition = from_files(read, place)
    if (saved := read("vocabulary.json")) is not None:
        ours = parse_json(saved, f"{place}/vocabulary.json")
        if ours.keys() >= {"version", "name", "delimiter", "pattern"}:
            if ours["version"] > SAVED_VERSION:
                raise ShardmillError(f"{place} was saved by a newer shardmill: upgrade to read it")
            definition, name = replace(definition, pattern=ours["pattern"]), ours["name"]
            delimiter = ours["delimiter"] if delimiter is None else delimiter
    entry, token = settle_delimiter(entry_for(definition, place), delimiter, place)
    return Tokenizer(entry, name, token, engine)


def _from_path(path: Path, delimiter: str | int | None, engine: str) -> Tokenizer:
    if path.is_file() and path.name != "tokenizer.json":
        # The config files beside it, if there are any, belong to some other tokenizer.
        files = {"tokenizer.json": path.read_bytes()}
        return read_tokenizer(files.get, str(path), path.stem, delimiter, engine)
    folder = path if path.is_dir() else path.parent
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer").is_dir():
        folder /= "tokenizer"  # a dataset's or a run's

    def read(name: str) -> bytes | None:
        return (folder / name).read_bytes() if (folder / name).is_file() else None

    return read_tokenizer(read, str(path), folder.absolute().name, delimiter, engine)
