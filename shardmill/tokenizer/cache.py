"""Keeps analyzed tokenizers on disk, so that each is downloaded and analyzed only once."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from shardmill.storage.atomic import atomic_folder
from shardmill.storage.caches.home import cache_home, writable_cache
from shardmill.tokenizer.analysis import VocabTraits, analyze
from shardmill.tokenizer.bpe.rules import Rules, read_rules
from shardmill.tokenizer.byte_table import ByteTable
from shardmill.tokenizer.definition import TokenizerDefinition

# Raise these when an entry's files change. Old entries are then rebuilt, never misread.
_LAYOUT, _RULES_LAYOUT = "tokenizers-5", "bpe-1"


class CacheEntry:
    """One definition's folder in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_bytes())
        self.traits = VocabTraits(**about["traits"])
        self.config: dict[str, str] = about["config"]
        self.pattern: str | None = about["pattern"]
        self.engine_json = folder / "engine.json"  # the tokenizer.json that the engines load

    @cached_property
    def table(self) -> ByteTable:
        return ByteTable.load(self.folder / "table.npz")

    def definition(self) -> TokenizerDefinition:
        tokenizer_json = (self.folder / "tokenizer.json").read_bytes()
        return TokenizerDefinition(tokenizer_json, self.config, self.pattern)

    def bpe_rules(self) -> Rules | None:
        """Return what our BPE engine needs, or None if the vocabulary is not of its kind."""
        if self.pattern is not None:
            return None
        import tokenizers

        # The rules say which characters are numbers, and a new version may know more of them.
        folder = _folder(f"{self.folder.name}-{_RULES_LAYOUT}-{tokenizers.__version__}")
        if not folder.is_dir():
            rules = read_rules(json.loads(self.engine_json.read_bytes()))
            _publish(folder, {"rules.npz": rules.to_bytes() if rules else b""})
        file = folder / "rules.npz"
        return Rules.load(file) if file.stat().st_size else None


def entry_for(definition: TokenizerDefinition, location: str) -> CacheEntry:
    """Return a definition's entry, and analyze it if it is new. `location` names it in errors."""
    folder = _folder(definition.digest())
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


def named_entry(name: str, fetch: Callable[[str], TokenizerDefinition]) -> CacheEntry:
    """Return the entry for a name such as "gpt2", and call `fetch` only the first time.

    A name keeps its first definition, so later use needs no network and gives the same tokens.
    """
    pointer = _folder(f"name-{quote(name, safe='')}")
    if pointer.is_dir() and (folder := _folder((pointer / "digest").read_text())).is_dir():
        return CacheEntry(folder)
    entry = entry_for(fetch(name), name)
    _publish(pointer, {"digest": entry.folder.name.encode()})
    return entry


def _folder(name: str) -> Path:
    """Return an entry's path. A read-only cache, as in a container's image, serves what it has."""
    folder = cache_home() / _LAYOUT / name
    return folder if os.path.isdir(folder) else writable_cache(_LAYOUT) / name


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    """Write an entry atomically. If processes race, the first wins, so no reader sees a change."""
    with atomic_folder(folder, keep=True) as draft:
        for name, data in files.items():
            (draft / name).write_bytes(data)
