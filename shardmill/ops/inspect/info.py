"""What `shardmill info` and `verify` find out about shards, and print."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.console import Progress, byte_size, plural, say, short, side_by_side
from shardmill.errors import ShardmillError, named
from shardmill.ops.from_shards import READ_TOKENS, check_ids
from shardmill.shards.add_checksums import add_block_checksums
from shardmill.shards.documents import DocumentReader
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_to_inspect
from shardmill.shards.shard_set import recorded_files
from shardmill.storage.folder import shown
from shardmill.storage.listed import check_file

_PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_BAR_WIDTH = 40
_BASES = {
    "manifest": "",
    "stamp": ", by the stamp in its header",
    "given": ", as given",
    "metadata": ", by its metadata",
    "magic": ", by its header and its ids",
    "guess": ", by a guess from its ids",
}


def info(paths: list[str], as_json: bool, **hints: Any) -> None:
    opened = [open_to_inspect(path, Hints(**hints)) for path in paths]
    facts = [_facts(*each) for each in opened]
    if len(facts) == 1:
        print(json.dumps(facts[0], indent=1) if as_json else "\n".join(_lines(facts[0])))
    else:
        for each, (reader, identity) in zip(facts, opened, strict=True):
            each["text_bytes"] = each["text_bytes"] or _text_bytes(reader, identity)
        print(json.dumps(facts, indent=1) if as_json else _columns(facts))
    for reader, identity in opened:
        if reader.shards.gap:
            say(f"warning: {reader.shards.path} seems to lack {reader.shards.gap}")
        if identity.basis == "unknown":
            say(identity.why_unknown)


def _facts(reader: DocumentReader, identity: Identity) -> dict[str, Any]:
    shards, manifest = reader.shards, reader.shards.manifest
    lengths, val_documents = _lengths(reader)
    documents = {"val": val_documents, "train": lengths.total() - val_documents}
    counts = manifest.counts if manifest and len(manifest.shards) == len(shards.shards) else {}
    return {
        "path": shards.path,
        "format": shards.format,
        "dtype": shards.dtype.name,
        "tokenizer": identity.name,
        "vocab_size": identity.vocab_size,
        "fingerprint": identity.fingerprint,
        "known_from": identity.basis,
        "delimiter": identity.delimiters.delimiter,
        "delimiter_side": identity.delimiters.side,
        "has_mask": shards.has_mask,
        "shards": len(shards.shards),
        "tokens": reader.length,
        "documents": lengths.total(),
        "text_bytes": counts.get("text_bytes") or None,
        "skipped": counts.get("skipped", {}),
        "removed": counts.get("removed", {}),
        "splits": {
            split: {
                "shards": len(shards.only(split).shards),
                "tokens": shards.only(split).edges[-1],
                "documents": documents[split],
            }
            for split in shards.splits
        },
        "lengths": _percentiles(lengths),
        "histogram": _histogram(lengths),
    }


def _text_bytes(reader: DocumentReader, identity: Identity) -> int | None:
    """Of shards that do not record it, from every token's length."""
    if not identity.is_certain or identity.source is None:
        return None
    size = 0
    with Progress("counting bytes", reader.length, "tokens") as progress:
        for start in range(0, reader.length, READ_TOKENS):
            tokens = reader.shards.tokens.read(start, min(start + READ_TOKENS, reader.length))
            check_ids(reader.shards, start, tokens, identity)
            size += int(identity.tokenizer.byte_lengths[tokens].sum())
            progress.advance(len(tokens))
    return size


def _lengths(reader: DocumentReader) -> tuple[Counter[int], int]:
    """How many documents have each length, and how many begin in val."""
    lengths: Counter[int] = Counter()
    if reader.is_undivided:
        return lengths, 0
    end_of_val, in_val = reader.shards.only("val").edges[-1], 0
    last = np.zeros(0, np.int64)
    for starts in reader.all_starts():
        in_val += int(starts.searchsorted(end_of_val))
        edges = np.append(last, starts)
        values, counts = np.unique(np.diff(edges), return_counts=True)
        lengths.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        last = edges[-1:]
    lengths.update((reader.length - last).tolist())
    return lengths, in_val


def _percentiles(lengths: Counter[int]) -> dict[str, float]:
    if not lengths:
        return {}
    values = sorted(lengths)
    ranks = np.cumsum([lengths[value] for value in values])
    found = {
        name: values[ranks.searchsorted(ranks[-1] * share / 100)]
        for name, share in _PERCENTILES.items()
    }
    return found | {"mean": round(sum(v * n for v, n in lengths.items()) / lengths.total(), 1)}


def _histogram(lengths: Counter[int]) -> list[dict[str, int]]:
    """Each bin is twice as wide as the one before."""
    bins: Counter[int] = Counter()
    for length, documents in lengths.items():
        bins[length.bit_length()] += documents
    bits = range(min(bins, default=0), max(bins, default=-1) + 1)
    return [{"from": 2**bit // 2, "to": 2**bit - 1, "documents": bins[bit]} for bit in bits]


def _lines(facts: dict[str, Any]) -> list[str]:
    vocabulary = "unknown"
    if facts["vocab_size"]:
        basis = _BASES[facts["known_from"]]
        vocabulary = f"{facts['tokenizer'] or 'unnamed'}, {facts['vocab_size']:,} ids{basis}"
    side = facts["delimiter_side"].replace("both", "around")
    rows = {
        "format": f"{facts['format']}, {facts['dtype']}" + ", with a loss mask" * facts["has_mask"],
        "vocabulary": vocabulary,
        "delimiter": "none" if side == "none" else f"{facts['delimiter']}, {side} each document",
    }
    for split, held in facts["splits"].items():
        parts = [plural(held[f"{noun}s"], noun) for noun in ("token", "document", "shard")]
        rows[split] = ", ".join(parts)
    if size := facts["text_bytes"]:
        rows["text"] = f"{byte_size(size)}, {size / facts['tokens']:.2f} bytes per token"
    for key in filter(facts.get, ("skipped", "removed")):
        rows[key] = ", ".join(f"{n:,} {why}" for why, n in facts[key].items())
    if facts["lengths"]:
        rows["lengths"] = ", ".join(f"{name} {n:,.0f}" for name, n in facts["lengths"].items())
    lines = [facts["path"], *(f"  {name:<11} {value}" for name, value in rows.items())]

    if histogram := facts["histogram"]:
        lines += ["", f"  {'tokens':>17}  documents"]
    tallest = max((entry["documents"] for entry in histogram), default=1)
    for entry in histogram:
        bar = "#" * -(-_BAR_WIDTH * entry["documents"] // tallest)
        label = f"{entry['from']:,}-{entry['to']:,}"
        lines.append(f"  {label:>17}  {short(entry['documents']):>5} {bar}".rstrip())
    return lines


def _columns(datasets: list[dict[str, Any]]) -> str:
    def cells(facts: dict[str, Any]) -> dict[str, Any]:
        size, tokens, first = facts["text_bytes"], facts["tokens"], datasets[0]["tokens"]
        has_as_many = facts["documents"] == datasets[0]["documents"]  # or it is other text
        return {
            "vocabulary": facts["tokenizer"],
            "ids": facts["vocab_size"] and f"{facts['vocab_size']:,}",
            "documents": f"{facts['documents']:,}",
            "text": size and byte_size(size),
            "tokens": f"{tokens:,}",
            "share of the first's": has_as_many and first and f"{tokens / first:.1%}",
            "bytes per token": size and f"{size / tokens:.2f}",
        }

    columns = list(map(cells, datasets))
    table = {label: [column[label] or "-" for column in columns] for label in columns[0]}
    return side_by_side([facts["path"] for facts in datasets], [table])


def verify(upgrade: bool = False, **source: Any) -> int:
    """Opening checks headers and sizes. After that, every damaged file is named."""
    reader, identity = open_to_inspect(source.pop("path"), Hints(**source))
    shards, faults = reader.shards, []
    reader = replace(reader, shards=shards.unchecked())  # each file is checked whole, just before

    def attempt(check: Callable[..., None], *arguments: object) -> bool:
        try:
            check(*arguments)
        except ShardmillError as error:
            faults.append(error)
            say(f"error: {error}")
            return False
        return True

    attempt(_check_set, reader, identity)
    records = {s.record.meta_dir: s.record for s in shards.shards if s.record}
    for meta_dir, record in records.items():
        for name, xxh3 in record.manifest.files.items():
            attempt(check_file, meta_dir, name, xxh3)
    with Progress("verify", reader.length, "tokens") as progress:
        for number, shard in enumerate(shards.shards):
            files = recorded_files(shards.folder, shard)
            passed = [attempt(check_file, *file) for file in files]
            if all(passed):
                attempt(_check_tokens, reader, identity, number)
            progress.advance(shard.tokens)
    if faults:
        return 1

    checks = {
        "sizes": True,
        "headers": bool(FORMATS[shards.format].magic),
        "checksums": all(shard.record for shard in shards.shards),
        "ids": identity.vocab_size is not None,
        "index": shards.has_index,
    }
    held = f"{plural(reader.length, 'token')} in {plural(len(shards.shards), 'shard')}"
    print(f"{shards.path} is sound: {held}")
    print(f"  checked {', '.join(name for name in checks if checks[name])}")
    if not checks["checksums"]:
        print("  there is no manifest with checksums, so a changed token may go unseen")
    if not checks["ids"]:
        print(
            "  it does not name its vocabulary: to check the ids, give it with "
            f"{named('tokenizer')}"
        )
    if upgrade:
        is_new = add_block_checksums(shards)
        print("  added block checksums" if is_new else "  it has block checksums already")
    return 0


def _check_set(reader: DocumentReader, identity: Identity) -> None:
    shards = reader.shards
    if shards.gap:
        raise ShardmillError(f"{shown(shards.folder.path(shards.gap))} is missing")
    if identity.may_be_damaged:
        raise ShardmillError(identity.why_unknown)
    shards.mask  # noqa: B018  (another program's labels are checked as they are read)


def _check_tokens(reader: DocumentReader, identity: Identity, number: int) -> None:
    shards, delimiters = reader.shards, reader.delimiters
    first, last = shards.edges[number : number + 2]
    for start in range(first, last, READ_TOKENS):
        stop = min(start + READ_TOKENS, last)
        tokens = shards.tokens.read(start, stop)
        check_ids(shards, start, tokens, identity)
        if not shards.has_index:
            continue
        starts = shards.indexed_starts(start, stop) - start
        if shards.manifest is None or delimiters.side == "none":
            continue  # other programs' documents need not all have their delimiter
        if delimiters.bos_id is not None:
            wrong = starts[tokens[starts] != delimiters.bos_id]
        else:
            wrong = starts[(starts > 0) & (tokens[starts - 1] != delimiters.eos_id)]
        if len(wrong):
            raise ShardmillError(
                f"{shards.describe(start + int(wrong[0]))}: the index has a document begin here, "
                "but the delimiter is not there"
            )
