"""Analysed tokenizers on disk, so that each is downloaded and worked out once."""

import contextlib
import json
import os
import tempfile
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import quote

from shardmill.io.atomic import atomic_folder
from shardmill.tokenizer.analysis import ByteTable, VocabTraits, analyze
from shardmill.tokenizer.definition import TokenizerDefinition
from shardmill.tokenizer.sources import fetch

# Raise this when an entry's files change. Old entries are then rebuilt, never misread.
_LAYOUT = "tokenizers-5"


class CacheEntry:
    """One definition's folder in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_bytes())
        self.traits = VocabTraits(**about["traits"])
        self.config: dict[str, str] = about["config"]
        self.pattern: str | None = about["pattern"]
        self.engine_json = folder / "engine.json"

    @cached_property
    def table(self) -> ByteTable:
        return ByteTable.load(self.folder / "table.npz")

    def definition(self) -> TokenizerDefinition:
        tokenizer_json = (self.folder / "tokenizer.json").read_bytes()
        return TokenizerDefinition(tokenizer_json, self.config, self.pattern)


def entry_for(definition: TokenizerDefinition, location: str) -> CacheEntry:
    folder = _root() / definition.digest()
    if not folder.is_dir():
        traits, table, engine_json = analyze(definition.tokenizer_json, location)
        about = {
            "traits": asdict(traits),
            "config": definition.config,
            "pattern": definition.pattern,
        }
        files = {
            "about.json": json.dumps(about).encode(),
            "tokenizer.json": definition.tokenizer_json,
            "engine.json": engine_json,
            "table.npz": table.to_bytes(),
        }
        _publish(folder, files)
    return CacheEntry(folder)


def named_entry(name: str) -> CacheEntry:
    """A name keeps its first definition: later use needs no network, and cannot drift."""
    pointer = _root() / f"name-{quote(name, safe='')}"
    if pointer.is_dir() and (folder := _root() / (pointer / "digest").read_text()).is_dir():
        return CacheEntry(folder)
    entry = entry_for(fetch(name), name)
    _publish(pointer, {"digest": entry.folder.name.encode()})
    return entry


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    """Of processes that race, the first wins: an entry is never replaced under its readers."""
    with atomic_folder(folder, keep=True) as draft:
        for name, data in files.items():
            (draft / name).write_bytes(data)


def cache_home() -> Path:
    """Return the folder for all that shardmill caches on this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardmill"
    return Path(os.environ.get("SHARDMILL_CACHE") or default)


def _root() -> Path:
    root = cache_home() / _LAYOUT
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return (
        root if os.path.isdir(root) and os.access(root, os.W_OK) else Path(_temporary_root().name)
    )


@cache
def _temporary_root() -> tempfile.TemporaryDirectory:
    """Stands in for a cache that cannot be written, until the process ends."""
    return tempfile.TemporaryDirectory(prefix="shardmill-")
