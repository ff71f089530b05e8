"""`load_tokenizer`, which makes a `Tokenizer` from a name, a path or another library's object."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.calls import public_call
from shardmill.checks import as_choice, as_local_path
from shardmill.errors import ShardmillError
from shardmill.storage.folder import folder_at
from shardmill.storage.listed import listed_checksums, read_if_present
from shardmill.tokenizer.cache import entry_for, named_entry
from shardmill.tokenizer.definition import parse_json
from shardmill.tokenizer.loading import other_formats
from shardmill.tokenizer.loading.delimiter import with_delimiter
from shardmill.tokenizer.loading.lookup import (
    builtin_name,
    fetch,
    from_files,
    from_object,
    from_transformers,
)
from shardmill.tokenizer.tokenizer import SAVED_VERSION, Tokenizer

# `Any` is an object of transformers or tokenizers, which are too slow to import for a type.
TokenizerLike = str | os.PathLike[str] | Tokenizer | Any

_TRANSFORMERS_FILES = ("tokenizer_config.json", "config.json", "added_tokens.json")


@public_call()
def load_tokenizer(
    spec: TokenizerLike,
    *,
    delimiter: str | int | None = None,
    engine: str = "auto",
    allow_lossy: bool = False,
) -> Tokenizer:
    """Load a tokenizer by name, from files, or from another library's object.

    Args:
        spec: `"gpt2"`, `"llama"`, a tiktoken encoding's name, a Hub name, a tokenizer.json or its
            folder, a vocab.json with its merges.txt, a fast tokenizer of transformers, a
            `tokenizers.Tokenizer`, a `tiktoken.Encoding` or a `Tokenizer`.
            An object is copied as it is now, with any tokens that were added to it. If
            `AutoTokenizer` changed a rule of the model's tokenizer.json, the changed rule is used.
        delimiter: The name or id of the token between documents, if there is no obvious one.
        engine: `"reference"` turns the fast engine off. The tokens are the same.
        allow_lossy: Encode documents even if some of their text does not come back from the tokens.

    >>> import shardmill, tokenizers
    >>> shardmill.load_tokenizer("gpt2")
    <Tokenizer gpt2: 50,257 ids, delimiter 50256>
    >>> from_object = shardmill.load_tokenizer(tokenizers.Tokenizer.from_file("tok.json"))
    >>> from_object.fingerprint == shardmill.load_tokenizer("tok.json").fingerprint
    True
    """
    as_choice("engine", engine, ("auto", "reference"))
    as_choice("allow_lossy", allow_lossy, (False, True))
    loaded = _load(spec, delimiter)
    if isinstance(spec, Tokenizer):  # it keeps the settings that it was loaded with
        engine = spec.engine if engine == "auto" else engine
        allow_lossy = allow_lossy or spec.allow_lossy
    if (engine, allow_lossy) == (loaded.engine, loaded.allow_lossy):
        return loaded
    return Tokenizer(loaded.cache_entry, loaded.name, loaded.delimiter, engine, allow_lossy)


def _load(spec: TokenizerLike, delimiter: str | int | None) -> Tokenizer:
    if isinstance(spec, Tokenizer):
        if delimiter is None:
            return spec
        return with_delimiter(spec.cache_entry, spec.name, delimiter)
    if not isinstance(spec, str | os.PathLike):
        definition, name = from_object(spec)
        return with_delimiter(entry_for(definition, name), name, delimiter)
    path = Path(os.path.expanduser(as_local_path("tokenizer", spec)))
    builtin = builtin_name(spec) if isinstance(spec, str) else None
    if builtin is None and path.exists():
        return _from_path(path, delimiter)
    name = builtin or str(spec)
    if not isinstance(spec, str) or name.endswith(".json") or name.startswith((".", "/", "~")):
        raise ShardmillError(f"tokenizer {spec}: no such file or folder")
    return with_delimiter(named_entry(name, fetch), name, delimiter)


def read_tokenizer(
    read: Callable[[str], bytes | None],
    location: str,
    name: str,
    delimiter: str | int | None = None,
) -> Tokenizer:
    """Load a tokenizer's folder. `read` returns a file by name, or None if it is missing.

    `location` names the folder in errors. A folder that `Tokenizer.save` wrote has its own `name`.
    """
    saved = read("vocabulary.json")
    ours = {} if saved is None else parse_json(saved, f"{location}/vocabulary.json")
    is_ours = ours.keys() >= {"version", "name", "delimiter", "pattern"}
    definition = from_files(read, location, is_final=is_ours)
    if is_ours:
        if ours["version"] > SAVED_VERSION:
            raise ShardmillError(f"{location} was saved by a newer shardmill: upgrade to read it")
        definition, name = replace(definition, pattern=ours["pattern"]), ours["name"]
        delimiter = ours["delimiter"] if delimiter is None else delimiter
    return with_delimiter(entry_for(definition, location), name, delimiter, location)


def _from_path(path: Path, delimiter: str | int | None) -> Tokenizer:
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and not (path / "tokenizer.json").exists() and (path / "tokenizer").is_dir():
        folder /= "tokenizer"  # the path is a dataset or a run
    name = folder.absolute().name
    file = folder / "tokenizer.json" if path.is_dir() else path
    if not file.exists():
        file = other_formats.main_file(folder) or file
    if pair := other_formats.vocab_and_merges(file):
        vocab_file, merges_file = pair
        if any((folder / config).exists() for config in _TRANSFORMERS_FILES):
            definition = from_transformers(str(folder))
        else:
            definition = other_formats.from_vocab_and_merges(vocab_file, merges_file)
        return with_delimiter(entry_for(definition, str(path)), name, delimiter, str(path))
    if file.name == "tokenizer.json":
        return read_tokenizer(_checked_reader(folder.absolute()), str(path), name, delimiter)
    data = file.read_bytes()
    if other_formats.is_llama3(data):
        return load_tokenizer("llama3", delimiter=delimiter)
    other_formats.refuse_other_format(data, str(file))
    # The file has another name than tokenizer.json, so config files beside it are not its own.
    return read_tokenizer({"tokenizer.json": data}.get, str(file), file.stem, delimiter)


def _checked_reader(folder: Path) -> Callable[[str], bytes | None]:
    """Return a function that reads a tokenizer's files, and checks those of a dataset."""
    parent = folder_at(folder.parent)
    listed = listed_checksums(parent)
    return lambda name: read_if_present(parent, f"{folder.name}/{name}", listed)
