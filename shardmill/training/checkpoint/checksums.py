"""Finds damage to a run's files, by a folder's checksums and by the types in its JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage.checksums import file_checksum

CHECKSUMS_FILE = "checksums.json"
_VERSION = 1


def write_checksums(folder: Path) -> None:
    found = {path.name: file_checksum(path) for path in sorted(folder.iterdir())}
    (folder / CHECKSUMS_FILE).write_text(json.dumps({"version": _VERSION, "xxh3": found}, indent=1))


class Checksums:
    """Checks a folder's files against its checksums.json. If it has none, every file passes.

    `advice` ends the message for a damaged file.
    """

    def __init__(self, folder: Path, advice: str) -> None:
        self._folder, self.advice = folder, advice
        self.by_name: dict[str, str] = {}
        if (folder / CHECKSUMS_FILE).exists():
            saved = self.read_json(CHECKSUMS_FILE)
            if saved["version"] > _VERSION:
                raise self.too_new(CHECKSUMS_FILE, saved["version"], _VERSION)
            if not isinstance(found := saved.get("xxh3"), dict) or not found:
                raise self.damaged(CHECKSUMS_FILE, "it lists no files")
            if not all(name.isprintable() for name in found):
                raise self.damaged(CHECKSUMS_FILE, "it lists a name that no file can have")
            self.by_name = found

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object that has a `version`."""
        self.require(name)
        try:
            record = json.loads((self._folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from None
        if fault := type_fault(record, {"version": int}):
            raise self.damaged(name, fault)
        return record

    def require(self, name: str) -> None:
        if not (self._folder / name).is_file():
            raise ShardmillError(f"{self._folder / name} is missing: {self.advice}")

    def check(self, name: str) -> None:
        self.require(name)
        if self.by_name and file_checksum(self._folder / name) != self.by_name.get(name):
            raise self.damaged(name, f"it does not match {CHECKSUMS_FILE}")

    def damaged(self, name: str, cause: object) -> ShardmillError:
        return ShardmillError(f"{self._folder / name} is damaged ({cause}): {self.advice}")

    def too_new(self, name: str, version: int, newest: int) -> ShardmillError:
        return ShardmillError(
            f"{self._folder / name} has format {version}, and this release reads up to {newest}: "
            f"upgrade shardmill. If no newer release wrote it, {self.advice}"
        )


def type_fault(record: Any, types: Mapping[str, Any]) -> str | None:
    """Return why `record` is not a dict with fields of these types. A missing field is None."""
    if not isinstance(record, dict):
        return "it holds no JSON object"
    wrong = (name for name, kind in types.items() if not isinstance(record.get(name), kind))
    return next((f'its "{name}" is missing or of the wrong type' for name in wrong), None)
