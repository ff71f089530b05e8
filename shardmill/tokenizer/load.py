"""From what a user types to a `Tokenizer`."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, as_choice, names_keywords
from shardmill.tokenizer.cache import entry_for, named_entry
from shardmill.tokenizer.delimiter import settle_delimiter
from shardmill.tokenizer.sources import builtin_name, from_files, from_object, parse_json
from shardmill.tokenizer.tokenizer import SAVED_VERSION, Tokenizer

# `Any` is an object of transformers or tokenizers, which are too slow to import for a type.
TokenizerLike = str | os.PathLike[str] | Tokenizer | Any


@names_keywords()
def load_tokenizer(
    spec: TokenizerLike, *, delimiter: str | int | None = None, engine: str = "auto"
) -> Tokenizer:
    """Load a tokenizer by name, from files, or from another library's object.

    Args:
        spec: `"gpt2"`, `"llama"`, a tiktoken encoding's name, a Hub name, a tokenizer.json or its
            folder, a fast tokenizer of transformers, a `tokenizers.Tokenizer` or a `Tokenizer`.
            An object is copied as it is now, with any tokens that were added to it.
        delimiter: The name or id of the token between documents, if there is no obvious one.
        engine: `"reference"` leaves the fast engine out. The tokens are the same.

    >>> import shardmill, tokenizers
    >>> shardmill.load_tokenizer("gpt2")
    <Tokenizer gpt2: 50,257 ids, delimiter 50256>
    >>> from_object = shardmill.load_tokenizer(tokenizers.Tokenizer.from_file("tok.json"))
    >>> from_object.fingerprint == shardmill.load_tokenizer("tok.json").fingerprint
    True
    """
    as_choice("engine", engine, ("auto", "reference"))
    if isinstance(spec, Tokenizer):
        if delimiter is None and engine == "auto":
            return spec
        wanted = spec.delimiter if delimiter is None else delimiter
        entry, token = settle_delimiter(spec.cache_entry, wanted, spec.name)
        return Tokenizer(entry, spec.name, token, spec.engine if engine == "auto" else engine)
    if not isinstance(spec, str | os.PathLike):
        definition, name = from_object(spec)
        entry, token = settle_delimiter(entry_for(definition, name), delimiter, name)
        return Tokenizer(entry, name, token, engine)
    builtin = builtin_name(spec) if isinstance(spec, str) else None
    path = Path(spec).expanduser()
    if builtin is None and path.exists():
        return _from_path(path, delimiter, engine)
    name = builtin or str(spec)
    if not isinstance(spec, str) or name.endswith(".json") or name.startswith((".", "/", "~")):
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
