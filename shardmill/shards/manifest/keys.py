"""Says what each key of manifest.json may hold. Code that has a `Manifest` can rely on it all."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmill.shards.manifest.schema import (
    BadKey,
    list_of,
    one_of,
    or_null,
    record,
    require,
    text,
    value,
    whole,
)

_HEADER_BYTES = {"llmc": 1024, "npy": 128, "megatron": 0, "datatrove": 0, "raw": 0}

# A path cannot hold NUL or a surrogate, except those by which Python escapes non-UTF-8 bytes.
_NOT_IN_A_PATH = r"\0\ud800-\udc7f\udd00-\udfff"
_NAME = rf"(?!\.\.?(/|\Z))[^/{_NOT_IN_A_PATH}]{{1,255}}"

FILE_NAME = text("a file's name, with no folder", _NAME)
INNER_PATH = text("a path inside the dataset", rf"{_NAME}(/{_NAME}){{0,3}}")
WORD = text("a word", r"[a-z][a-z0-9_-]{0,39}")
COUNT = whole(0)
_PATH = text("a path", rf"[^{_NOT_IN_A_PATH}]*")
_TEXT = text("text", ".*")
_XXH3 = text("a checksum of 16 hex digits", "[0-9a-f]{16}")
_NAME_AND_DIGEST = record({"name": _TEXT, "digest": _TEXT})
_PLAIN = value(
    "a plain value",
    lambda found: math.isfinite(found) if type(found) is float else type(found) not in (list, dict),
)
_NUMBER = value("a number", lambda found: type(found) in (int, float))
_FRACTION = value("a number from 0 to 1", lambda n: type(n) in (int, float) and 0 <= n <= 1)
_BY_REASON = record({}, others=COUNT)


def _check_setting(found: Any) -> None:
    if isinstance(found, dict):
        _NAME_AND_DIGEST(found)
    elif isinstance(found, list):
        list_of(_PLAIN)(found)
    else:
        _PLAIN(found)


SETTINGS = record(
    {},
    {
        "shard_size": or_null(whole(1)),
        "val_fraction": _FRACTION,
        "val_files": COUNT,
        "tokenizer": or_null(_NAME_AND_DIGEST),
        "from": _NAME_AND_DIGEST,
    },
    others=_check_setting,
    keys=WORD,
)
INPUTS = list_of(
    record(
        {"path": _PATH, "size": COUNT, "version": _TEXT},
        {"checksum": _XXH3, "checksum_bytes": COUNT},
    ),
    may_be_empty=False,
)
_TRAIN_SOURCE = record(
    {"path": _PATH, **dict.fromkeys(("source_tokens", "documents", "tokens"), COUNT)},
    others=_PLAIN,
)
_TEST_SET = record(
    {
        "file": _PATH,
        "fields": list_of(_TEXT),
        **dict.fromkeys(("rows", "bad_rows", "too_short", "documents", "boilerplate"), COUNT),
    },
    others=_PLAIN,
)
_COUNTS = record(
    {"documents": COUNT, "tokens": COUNT},
    {
        "skipped": _BY_REASON,
        "removed": _BY_REASON,
        "removed_tokens": _BY_REASON,
        "edited": _BY_REASON,
        "cut_tokens": record({}, others=whole(-(2**63))),  # a shorter text may take more tokens
        "train_sources": list_of(_TRAIN_SOURCE),
        "test_sets": list_of(_TEST_SET),
        "top": list_of(record({"column": _TEXT, "lowest": or_null(_NUMBER), "share": _FRACTION})),
    },
    others=COUNT,
)
_COUNTS_BY_COMMAND = {
    "retokenize": ("source_tokens",),
    "curate": ("source_documents", "source_tokens", "removed", "removed_tokens", "train_sources"),
}
_SHARD = record(
    {
        "file": FILE_NAME,
        "split": one_of("val", "train"),
        "tokens": whole(1),
        "documents": COUNT,
        "bytes": COUNT,
        "xxh3": _XXH3,
        "sidecars": record({"starts": _XXH3, "origins": _XXH3}, {"mask": _XXH3, "blocks": _XXH3}),
    },
    {
        "companions": record({}, others=_XXH3, keys=FILE_NAME),
        "columns": or_null(record({"bytes": COUNT, "xxh3": _XXH3, "types": _XXH3})),
    },
)
_COLUMN = record({}, {"scorer": _NAME_AND_DIGEST, "before_edits": _PLAIN})
_TOKENIZER = record(
    {
        "name": or_null(_TEXT),
        "fingerprint": or_null(text("32 hex digits", "[0-9a-f]{32}")),
        "vocab_size": or_null(whole(1, 2**31 - 1)),
    }
)
_MANIFEST = record(
    {
        "format": _TEXT,
        "version": whole(1),
        "name": FILE_NAME,
        "command": WORD,
        "shard_format": WORD,
        "dtype": one_of("uint16", "uint32"),
        "tokenizer": _TOKENIZER,
        "delimiter": or_null(COUNT),
        "delimiter_side": one_of("before", "after", "none"),
        "settings": SETTINGS,
        "counts": _COUNTS,
        "shards": list_of(_SHARD, may_be_empty=False),
        "files": record({}, others=_XXH3, keys=INNER_PATH),
        "inputs": INPUTS,
    },
    {
        "origin_files": or_null(list_of(_PATH)),
        "columns": record({}, others=_COLUMN),
        "checksum": _XXH3,
    },
)


def check_keys(fields: Any, has_index: Callable[[str], bool]) -> None:
    """Raise `BadKey` for the first key that is wrong by itself, or contradicts another.

    `has_index` says whether a shard of some name has its sidecars beside the manifest.
    """
    _MANIFEST(fields)
    _check_vocabulary(fields)
    _check_shards(fields)
    _check_counts(fields)
    _check_names(fields, has_index)


def _check_vocabulary(fields: dict[str, Any]) -> None:
    delimiter, size = fields["delimiter"], fields["tokenizer"]["vocab_size"]
    if fields["tokenizer"]["fingerprint"] and not size:
        raise BadKey("is null, though there is a fingerprint", "tokenizer", "vocab_size")
    if (delimiter is None) != (fields["delimiter_side"] == "none"):
        raise BadKey("contradicts delimiter", "delimiter_side")
    if delimiter is not None and delimiter > np.iinfo(fields["dtype"]).max:
        raise BadKey("is too large for dtype", "delimiter")
    if delimiter is not None and size and delimiter >= size:
        raise BadKey("is not below tokenizer.vocab_size", "delimiter")


def _check_shards(fields: dict[str, Any]) -> None:
    shards = fields["shards"]
    width = np.dtype(fields["dtype"]).itemsize
    expected_header = _HEADER_BYTES.get(fields["shard_format"])
    limit = fields["settings"].get("shard_size")
    names: set[str] = set()
    for number, shard in enumerate(shards):
        place, companions = ("shards", number), shard.get("companions", ())
        for name in (shard["file"], *companions):
            if name in names:
                key = "companions" if name in companions else "file"
                raise BadKey("repeats a name", *place, key)
            names.add(name)
        header = shard["bytes"] - shard["tokens"] * width
        if header < 0 or expected_header not in (None, header):
            raise BadKey("contradicts its tokens, dtype or shard_format", *place, "bytes")
        # A format with companions keeps documents whole, so its shards may be larger.
        if limit and shard["tokens"] > limit and not companions:
            raise BadKey("is above settings.shard_size", *place, "tokens")
        if number and (shards[number - 1]["split"], shard["split"]) == ("train", "val"):
            raise BadKey("is val, which must come before train", *place, "split")
        if ("mask" in shard["sidecars"]) != ("mask" in shards[0]["sidecars"]):
            raise BadKey("differ from those of the first shard by a mask", *place, "sidecars")
        if bool(shard.get("columns")) != bool(fields.get("columns")):
            raise BadKey("contradicts the dataset's columns", *place, "columns")


def _check_counts(fields: dict[str, Any]) -> None:
    counts, shards = fields["counts"], fields["shards"]
    require(counts, _COUNTS_BY_COMMAND.get(fields["command"], ()), "counts")
    if counts["tokens"] != sum(shard["tokens"] for shard in shards):
        raise BadKey("is not the sum of the tokens in shards", "counts", "tokens")
    # With no delimiter, an empty document may be counted and yet lie in no shard.
    unlisted = counts["documents"] - sum(shard["documents"] for shard in shards)
    if unlisted < 0 or (unlisted and fields["delimiter"] is not None):
        raise BadKey("is not the sum of the documents in shards", "counts", "documents")
    if stopped_in := counts.get("stopped_in_input"):
        require(counts, ["input_bytes"], "counts")
        if stopped_in > len(fields["inputs"]):
            raise BadKey("is past the last of inputs", "counts", "stopped_in_input")
    if "from" in fields["settings"] and not counts.get("source_tokens"):
        raise BadKey("is 0 or missing, beside settings.from", "counts", "source_tokens")
    require(counts.get("cut_tokens", {}), counts.get("edited", ()), "counts", "cut_tokens")
    if removed := counts.get("removed"):
        require(counts.get("removed_tokens", {}), removed, "counts", "removed_tokens")
        if not counts.get("source_documents"):
            raise BadKey("is 0 or missing, beside counts.removed", "counts", "source_documents")


def _check_names(fields: dict[str, Any], has_index: Callable[[str], bool]) -> None:
    """Refuse names with control characters, unless a real file seems to have that name."""
    problem, shards = "holds a control character", fields["shards"]
    if not (fields["name"].isprintable() or shards[0]["file"].startswith(fields["name"])):
        raise BadKey(problem, "name")
    for number, shard in enumerate(shards):
        if not (shard["file"].isprintable() or has_index(shard["file"])):
            raise BadKey(problem, "shards", number, "file")
        if shard["file"].isprintable() and not "".join(shard.get("companions", ())).isprintable():
            raise BadKey(problem, "shards", number, "companions")
    for name in fields["files"]:
        if not name.isprintable():
            raise BadKey(problem, "files", name)
    name, setting = fields["tokenizer"]["name"], fields["settings"].get("tokenizer") or {}
    if name and not name.isprintable() and name != setting.get("name"):
        raise BadKey(problem, "tokenizer", "name")
