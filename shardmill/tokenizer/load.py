"""From a name, a path or an object to a `Tokenizer`, with its delimiter."""

import contextlib
import json
import numbers
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.calls import public_call
from shardmill.checks import as_choice, as_local_path
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.storage.folder import folder_at
from shardmill.storage.listed import read_if_present
from shardmill.tokenizer import other_formats
from shardmill.tokenizer.cache import CacheEntry, entry_for, named_entry
from shardmill.tokenizer.definition import parse_json
from shardmill.tokenizer.lookup import builtin_name, from_files, from_object, from_transformers
from shardmill.tokenizer.tokenizer import SAVED_VERSION, Tokenizer

# `Any` is an object of transformers or tokenizers, which are too slow to import for a type.
TokenizerLike = str | os.PathLike[str] | Tokenizer | Any

_TRANSFORMERS_FILES = ("tokenizer_config.json", "config.json", "added_tokens.json")
_ADDED_WHEN_MISSING = "<|endoftext|>"
# These come before a config's BOS and EOS, which in chat models mark turns, not documents.
_DOCUMENT_TOKENS = ("<|begin_of_text|>", "<|endoftext|>")
_USUAL_NAMES = (
    "<s>", "<bos>", "<|bos|>", "[BOS]", "<|startoftext|>",
    "</s>", "<eos>", "<|eos|>", "[EOS]", "<|end_of_text|>", "<eod>", "<|eod|>", "<eot>", "<|eot|>",
)  # fmt: skip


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
            An object is copied as it is now, with any tokens that were added to it. Where
            `AutoTokenizer` has replaced a rule of a model's tokenizer.json, the object's counts.
        delimiter: The name or id of the token between documents, if there is no obvious one.
        engine: `"reference"` leaves the fast engine out. The tokens are the same.
        allow_lossy: Let it make training data of text that does not come back from its tokens.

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
    if isinstance(spec, Tokenizer):  # it keeps what it was loaded with
        engine = spec.engine if engine == "auto" else engine
        allow_lossy = allow_lossy or spec.allow_lossy
    if (engine, allow_lossy) == (loaded.engine, loaded.allow_lossy):
        return loaded
    return Tokenizer(loaded.cache_entry, loaded.name, loaded.delimiter, engine, allow_lossy)


def _load(spec: TokenizerLike, delimiter: str | int | None) -> Tokenizer:
    if isinstance(spec, Tokenizer):
        if delimiter is None:
            return spec
        return _with_delimiter(spec.cache_entry, spec.name, delimiter)
    if not isinstance(spec, str | os.PathLike):
        definition, name = from_object(spec)
        return _with_delimiter(entry_for(definition, name), name, delimiter)
    path = Path(os.path.expanduser(as_local_path("tokenizer", spec)))
    builtin = builtin_name(spec) if isinstance(spec, str) else None
    if builtin is None and path.exists():
        return _from_path(path, delimiter)
    name = builtin or str(spec)
    if not isinstance(spec, str) or name.endswith(".json") or name.startswith((".", "/", "~")):
        raise ShardmillError(f"tokenizer {spec}: no such file or folder")
    return _with_delimiter(named_entry(name), name, delimiter)


def read_tokenizer(
    read: Callable[[str], bytes | None],
    location: str,
    name: str,
    delimiter: str | int | None = None,
) -> Tokenizer:
    """Load the folder at `location`, whose files `read` gives by name."""
    saved = read("vocabulary.json")
    ours = {} if saved is None else parse_json(saved, f"{location}/vocabulary.json")
    is_ours = ours.keys() >= {"version", "name", "delimiter", "pattern"}
    definition = from_files(read, location, is_final=is_ours)
    if is_ours:
        if ours["version"] > SAVED_VERSION:
            raise ShardmillError(f"{location} was saved by a newer shardmill: upgrade to read it")
        definition, name = replace(definition, pattern=ours["pattern"]), ours["name"]
        delimiter = ours["delimiter"] if delimiter is None else delimiter
    return _with_delimiter(entry_for(definition, location), name, delimiter, location)


def _from_path(path: Path, delimiter: str | int | None) -> Tokenizer:
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and not (path / "tokenizer.json").exists() and (path / "tokenizer").is_dir():
        folder /= "tokenizer"  # a dataset's or a run's
    name, file = folder.absolute().name, folder / "tokenizer.json" if path.is_dir() else path
    if not file.exists():
        file = other_formats.main_file(folder) or file
    if pair := other_formats.vocab_and_merges(file):
        if any((folder / config).exists() for config in _TRANSFORMERS_FILES):
            definition = from_transformers(str(folder))
        else:
            definition = other_formats.from_vocab_and_merges(*pair)
        return _with_delimiter(entry_for(definition, str(path)), name, delimiter, str(path))
    if file.name == "tokenizer.json":
        return read_tokenizer(_checked_reader(folder.absolute()), str(path), name, delimiter)
    data = file.read_bytes()
    if other_formats.is_llama3(data):
        return load_tokenizer("llama3", delimiter=delimiter)
    other_formats.refuse_other_format(data, str(file))
    # The config files beside it, if there are any, belong to some other tokenizer.
    return read_tokenizer({"tokenizer.json": data}.get, str(file), file.stem, delimiter)


def _checked_reader(folder: Path) -> Callable[[str], bytes | None]:
    """Return what reads a tokenizer's files. A dataset's are checked against its manifest."""
    parent, listed = folder_at(folder.parent), {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # it is no dataset
        manifest = json.loads(parent.read("manifest.json"))
        listed = dict(manifest["files"]) if manifest["format"] == "shardmill dataset" else {}
    return lambda name: read_if_present(parent, f"{folder.name}/{name}", listed)


def _with_delimiter(
    entry: CacheEntry, name: str, wanted: str | int | None, location: str = ""
) -> Tokenizer:
    """Find the delimiter's id. The definition is extended if it has to be made a special token."""
    traits, location = entry.traits, location or name
    if wanted is None:
        wanted = _obvious_delimiter(entry, location)
    if isinstance(wanted, bool) or not isinstance(wanted, str | numbers.Integral):
        raise SettingError(
            f"{named('delimiter')}: {wanted!r} is neither a token's name nor its id", "delimiter"
        )
    if wanted in traits.special_tokens:
        return Tokenizer(entry, name, traits.special_tokens[str(wanted)])
    if not isinstance(wanted, str) or (wanted.isascii() and wanted.isdigit()):
        if not 0 <= int(wanted) < traits.vocab_size:
            raise ShardmillError(
                f"{named('delimiter')} {wanted} is past {location}'s {traits.vocab_size:,} ids"
            )
        return Tokenizer(entry, name, int(wanted))

    tokens = entry.table.entries[: traits.vocab_size]
    if wanted.encode() in tokens:
        token = tokens.index(wanted.encode())
        if wanted not in (*traits.added_tokens, *_DOCUMENT_TOKENS):
            return Tokenizer(entry, name, token)
    elif wanted == _ADDED_WHEN_MISSING:
        token = traits.vocab_size
        say(f"{location} has no delimiter, so {wanted} is added to it as id {token}")
    else:
        raise ShardmillError(f"{location} has no token {wanted!r}. {_advice(entry)}")
    entry = entry_for(entry.definition().with_special_token(wanted, token), location)
    return Tokenizer(entry, name, token)


def possible_delimiters(tokenizer: Tokenizer) -> list[int]:
    """The ids that someone else's shards may have between documents, the likeliest first."""
    names = (tokenizer.bos_token, tokenizer.eos_token, *_DOCUMENT_TOKENS, *_USUAL_NAMES)
    others = [tokenizer.special_tokens[name] for name in names if name in tokenizer.special_tokens]
    return list(dict.fromkeys([tokenizer.delimiter, *others]))


def usual_delimiter(tokenizer: Tokenizer) -> int | None:
    """For shards that have none, whose tokenizer was loaded with 0 so that no token is added."""
    with contextlib.suppress(ShardmillError):
        ids = tokenizer.traits.added_tokens | tokenizer.special_tokens
        return tokenizer.delimiter or ids.get(_obvious_delimiter(tokenizer.cache_entry, ""))
    return None


def _obvious_delimiter(entry: CacheEntry, location: str) -> str:
    specials = entry.traits.special_tokens
    roles = [entry.config[role] for role in ("bos_token", "eos_token") if role in entry.config]
    for name in (*_DOCUMENT_TOKENS, *roles, *_USUAL_NAMES):
        if name in specials or name in entry.traits.added_tokens:
            return name
    if not specials:
        return _ADDED_WHEN_MISSING
    free = [n for n in specials if not any(use in n.lower() for use in ("unk", "pad", "mask"))]
    if len(free) == 1:
        return free[0]
    raise ShardmillError(
        f"it is not clear which token of {location} separates documents. {_advice(entry)}"
    )


def _advice(entry: CacheEntry) -> str:
    specials = list(entry.traits.special_tokens.items())
    listed = ", ".join(f"{name} ({token})" for name, token in specials[:12]) or "none"
    more = ", ..." if len(specials) > 12 else ""
    return (
        f"Give {named('delimiter')} an id or a name; its special tokens are: {listed}{more}. "
        f"{named('delimiter')} '{_ADDED_WHEN_MISSING}' adds that token if it is missing"
    )
