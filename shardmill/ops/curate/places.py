"""How the reports say where a document is, and how they write a line."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.ops.curate.workspace import Workspace
from shardmill.shards.manifest.manifest import UNITS
from shardmill.storage.folder import shown

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def places_of(
    workspace: Workspace, blocks: np.ndarray, rows: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yield each document's source, split, number, origin and length, as removed.jsonl has them."""
    columns = blocks, rows["number"], rows["length"], rows["origin"]
    for block, number, length, origin in zip(*(each.tolist() for each in columns), strict=True):
        split = workspace.split_of(block)
        place: dict[str, Any] = {"source": split.reader.shards.location, "split": split.name}
        if number < 0:  # a fragment has no number, origin or delimiter
            yield place | {"document": None, "tokens": length}
        else:
            file, unit, position = origin
            place["document"] = number
            place["file"] = workspace.origin_files[file]
            place[UNITS[unit]] = position
            place["tokens"] = length + 1
            yield place


def place_name(place: dict[str, Any]) -> str:
    """Put a place into words, such as "shards/web, train document 7"."""
    number = "start" if place["document"] is None else f"document {place['document']}"
    return f"{shown(place['source'])}, {place['split']} {number}"


def json_line(record: dict[str, Any]) -> bytes:
    return _encode(record).encode(errors="backslashreplace") + b"\n"
