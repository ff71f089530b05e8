"""`info` describes a dataset: its format, vocabulary, counts and document lengths."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.calls import Facts, operation
from shardmill.console import Progress, byte_size, plural, printable, say, short, side_by_side
from shardmill.ops.from_shards import READ_TOKENS, check_ids
from shardmill.ops.inspect.options import InfoOptions
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_to_inspect

PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_BAR_WIDTH = 40
_KNOWN_FROM = {
    "manifest": "",
    "stamp": ", by the stamp in its header",
    "given": ", as given",
    "metadata": ", by its metadata",
    "magic": ", by its header and its ids",
    "guess": ", by a guess from its ids",
}


@dataclass(frozen=True)
class SplitInfo(Facts):
    shards: int
    tokens: int
    documents: int


@dataclass(frozen=True)
class Info(Facts):
    """The facts of one dataset."""

    path: str
    format: str
    dtype: str
    tokenizer: str | None
    vocab_size: int | None
    fingerprint: str | None
    known_from: str  # what told the vocabulary, such as "manifest" or "guess"
    delimiter: int | None
    delimiter_side: str
    has_mask: bool
    columns: dict[str, str]  # each one's type, by its name
    shards: int
    tokens: int
    documents: int
    text_bytes: int | None
    skipped: dict[str, int]  # rows that prep left out, by reason
    removed: dict[str, int]  # documents that curate left out, by reason
    splits: dict[str, SplitInfo]
    lengths: dict[str, float]  # percentiles and mean of the documents' tokens
    histogram: list[dict[str, int]]


@operation(InfoOptions)
def info(options: InfoOptions) -> Any:
    """Return the `Info` of a dataset, or a list of them for a list of datasets.

    >>> facts = shardmill.info("shards/web")
    >>> facts.vocab_size, facts["dtype"], list(facts.splits)
    (512, 'uint16', ['val', 'train'])
    """
    is_list = isinstance(options.path, list)
    paths = options.path if is_list else [options.path]
    datasets = []
    for reader, identity in [open_to_inspect(path, Hints.of(options)) for path in paths]:
        facts = describe(reader, identity, reader.all_starts())
        if len(paths) > 1 and facts.text_bytes is None:  # bytes per token are what is compared
            facts = replace(facts, text_bytes=_count_text_bytes(reader, identity))
        if reader.shards.gap:
            say(f"warning: {reader.shards.path} seems to lack {reader.shards.gap}")
        if identity.basis == "unknown":
            say(identity.why_unknown)
        datasets.append(facts)
    return datasets if is_list else datasets[0]


def describe(reader: DocumentReader, identity: Identity, starts: Iterable[np.ndarray]) -> Info:
    """Return a dataset's facts, given in pieces the position of each of its documents."""
    shards, counts = reader.shards, reader.shards.recorded_counts
    lengths, val_documents = _count_lengths(reader, starts)
    documents = {"val": val_documents, "train": lengths.total() - val_documents}
    schema = shards.column_reader.schema if shards.columns else ()
    splits = {}
    for name in shards.splits:
        split = shards.only(name)
        splits[name] = SplitInfo(len(split.shards), split.edges[-1], documents[name])
    return Info(
        path=shards.path,
        format=shards.format,
        dtype=shards.dtype.name,
        tokenizer=identity.name,
        vocab_size=identity.vocab_size,
        fingerprint=identity.fingerprint,
        known_from=identity.basis,
        delimiter=identity.delimiters.delimiter,
        delimiter_side=identity.delimiters.side,
        has_mask=shards.has_mask,
        columns={each.name: str(each.type) for each in schema},
        shards=len(shards.shards),
        tokens=reader.length,
        documents=lengths.total(),
        text_bytes=counts.get("text_bytes") or None,
        skipped=counts.get("skipped", {}),
        removed=counts.get("removed", {}),
        splits=splits,
        lengths=_percentiles(lengths),
        histogram=_histogram(lengths),
    )


def _count_text_bytes(reader: DocumentReader, identity: Identity) -> int | None:
    """Add up the bytes of every token, for shards that do not record the size of their text."""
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


def _count_lengths(
    reader: DocumentReader, pieces: Iterable[np.ndarray]
) -> tuple[Counter[int], int]:
    """Return how many documents have each length, and how many documents begin in val."""
    lengths: Counter[int] = Counter()
    if reader.is_undivided:
        return lengths, 0
    end_of_val = reader.shards.only("val").edges[-1]
    in_val = 0
    last_start = np.zeros(0, np.int64)
    for starts in pieces:
        in_val += int(starts.searchsorted(end_of_val))
        edges = np.append(last_start, starts)
        values, counts = np.unique(np.diff(edges), return_counts=True)
        lengths.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        last_start = edges[-1:]
    lengths.update((reader.length - last_start).tolist())
    return lengths, in_val


def _percentiles(lengths: Counter[int]) -> dict[str, float]:
    if not lengths:
        return {}
    values = sorted(lengths)
    ranks = np.cumsum([lengths[value] for value in values])
    found = {
        name: values[ranks.searchsorted(ranks[-1] * percent / 100)]
        for name, percent in PERCENTILES.items()
    }
    tokens = sum(length * documents for length, documents in lengths.items())
    return found | {"mean": round(tokens / lengths.total(), 1)}


def _histogram(lengths: Counter[int]) -> list[dict[str, int]]:
    """Count the documents in bins of length, each twice as wide as the one before."""
    bins: Counter[int] = Counter()
    for length, documents in lengths.items():
        bins[length.bit_length()] += documents
    bits = range(min(bins, default=0), max(bins, default=-1) + 1)
    return [{"from": 2**bit // 2, "to": 2**bit - 1, "documents": bins[bit]} for bit in bits]


def print_info(facts: Info | list[Info], options: InfoOptions) -> None:
    if options.json:
        print(json.dumps(facts, indent=1))
    elif isinstance(facts, list):
        print(_comparison(facts))
    else:
        rows = [f"  {label:<11} {value}" for label, value in rows_of(facts).items()]
        print("\n".join([facts.path, *rows, *_bars(facts.histogram)]))


def rows_of(facts: Info) -> dict[str, str]:
    """Put a dataset's facts into words, each under its label."""
    rows = {
        "format": f"{facts.format}, {facts.dtype}",
        "vocabulary": "unknown",
        "delimiter": "none",
    }
    if facts.has_mask:
        rows["format"] += ", with a loss mask"
    if facts.vocab_size:
        name = facts.tokenizer or "unnamed"
        rows["vocabulary"] = f"{name}, {facts.vocab_size:,} ids{_KNOWN_FROM[facts.known_from]}"
    if facts.delimiter_side != "none":
        side = "around" if facts.delimiter_side == "both" else facts.delimiter_side
        rows["delimiter"] = f"{facts.delimiter}, {side} each document"
    for name, split in facts.splits.items():
        counts = {"token": split.tokens, "document": split.documents, "shard": split.shards}
        rows[name] = ", ".join(plural(count, noun) for noun, count in counts.items())
    if size := facts.text_bytes:
        rows["text"] = f"{byte_size(size)}, {size / facts.tokens:.2f} bytes per token"
    if facts.columns:
        listed = ", ".join(f"{name} ({kind})" for name, kind in facts.columns.items())
        rows["columns"] = printable(listed, keep="")
    for label, reasons in (("skipped", facts.skipped), ("removed", facts.removed)):
        if reasons:
            rows[label] = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    if facts.lengths:
        rows["lengths"] = ", ".join(f"{name} {n:,.0f}" for name, n in facts.lengths.items())
    return rows


def _bars(histogram: list[dict[str, int]]) -> list[str]:
    if not histogram:
        return []
    lines = ["", f"  {'tokens':>17}  documents"]
    tallest = max(each["documents"] for each in histogram)
    for each in histogram:
        bar = "#" * math.ceil(_BAR_WIDTH * each["documents"] / tallest)
        label = f"{each['from']:,}-{each['to']:,}"
        lines.append(f"  {label:>17}  {short(each['documents']):>5} {bar}".rstrip())
    return lines


def _comparison(datasets: list[Info]) -> str:
    columns = [_column(facts, first=datasets[0]) for facts in datasets]
    table = {label: [column[label] for column in columns] for label in columns[0]}
    return side_by_side([facts.path for facts in datasets], [table])


def _column(facts: Info, first: Info) -> dict[str, str]:
    size = facts.text_bytes
    # With another count of documents it is other text, and its tokens cannot be compared.
    is_same_text = first.tokens > 0 and facts.documents == first.documents
    return {
        "vocabulary": facts.tokenizer or "-",
        "ids": f"{facts.vocab_size:,}" if facts.vocab_size else "-",
        "documents": f"{facts.documents:,}",
        "text": byte_size(size) if size else "-",
        "tokens": f"{facts.tokens:,}",
        "share of the first's": f"{facts.tokens / first.tokens:.1%}" if is_same_text else "-",
        "bytes per token": f"{size / facts.tokens:.2f}" if size else "-",
    }
