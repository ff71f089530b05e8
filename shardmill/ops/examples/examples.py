"""Makes an `Example` from a line of removed.jsonl or edited.jsonl, and puts it into words."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmill.console import brief, plural
from shardmill.ops.examples.comparing import differences, missing_from, shared_passage
from shardmill.ops.examples.excerpts import MOST_TOKENS, Excerpt, Range, excerpt_of, text_of
from shardmill.shards.manifest.manifest import UNITS
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.folder import shown
from shardmill.tokenizer import Tokenizer

Line = dict[str, Any]  # of removed.jsonl or edited.jsonl, or the `match` in one

EXAMPLES_OF_A_REASON = 3  # in a dry run and in a report
_COPIED_KEYS = (
    "reason", "source", "split", "document", "tokens",
    "rule", "column", "value", "limit", "similarity", "cut_tokens",
)  # fmt: skip


@dataclass(frozen=True)
class Example(Excerpt):
    """A document that curate removed or edited, as its source has it.

    The marks show what was cut from it, where it differs from its match, or what it quotes.
    """

    reason: str
    source: str
    split: str
    document: int | None  # None for a fragment
    tokens: int
    rule: str | None = None  # the name under which its limit can be set
    column: str | None = None
    value: float | str | None = None  # what its stage measured, or the fields of a condition
    limit: float | None = None
    similarity: float | None = None
    cut_tokens: int | None = None  # only for an edit
    match: Excerpt | None = None  # the document that it copies, or the test item that it quotes

    @property
    def measure(self) -> str:
        """What was measured, in words such as "0.31 (limit 0.2)". It may be empty."""
        if self.cut_tokens is not None:
            if self.cut_tokens < 0:  # a shorter text may take more tokens
                return f"{plural(self.tokens, 'token')}, and {-self.cut_tokens:,} more once cut"
            cut = f"{self.cut_tokens:,} of {plural(self.tokens, 'token')} cut"
            return cut if self.marks or self.tokens > MOST_TOKENS else f"{cut}, all white space"
        if self.similarity is not None:
            return f"similarity {brief(self.similarity)}"
        words = [self.rule or self.column or ""]
        if self.value is not None:
            is_close = brief(self.value) == brief(self.limit)
            words.append(str(self.value) if is_close else brief(self.value))
        if self.limit is not None:
            words.append(f"(limit {brief(self.limit)})")
        return " ".join(words).strip()


@dataclass(frozen=True)
class Sources:
    """Reads the documents that lines point to."""

    shards_at: Callable[[str], ShardSet]  # opens a source, given its location in a line
    tokenizer: Tokenizer
    delimiter: int | None  # of the curated dataset
    counts: dict[str, Any]  # of the curation

    def example(self, line: Line, length: int, edited: str | None = None) -> Example:
        """Quote `length` characters of a line's document. An edit needs the `edited` text too."""
        text, matched, match = self._text(line), line.get("match"), None
        marks = [] if edited is None else missing_from(edited, text)
        if matched:
            other = matched["phrase"] if "phrase" in matched else self._text(matched)
            if "similarity" in line:
                marks, other_marks = differences(text, other)
            elif edited is None:
                marks, other_marks = shared_passage(text, other)
            else:  # the document may have other cuts before the one that has this match
                repeated, other_marks = shared_passage(_only(marks, text), other)
                marks = [cut for cut in marks if all(cut[1] > start for start, _ in repeated)]
            match = self._excerpt(matched, other, length, other_marks)
        for top in self.counts.get("top", ()):  # its limit is known only once all are ranked
            if "value" in line and line.get("column") == top["column"]:
                line = {"limit": top["lowest"]} | line
        copied = {key: line[key] for key in _COPIED_KEYS if key in line}
        return Example(**self._excerpt(line, text, length, marks), **copied, match=match)

    def _excerpt(self, line: Line, text: str, length: int, marks: list[Range]) -> Excerpt:
        if "phrase" in line:  # an item of a test set
            unit = next(unit for unit in (*UNITS, "document") if unit in line)
            return excerpt_of(f"{shown(line['file'])}, {unit} {line[unit]}", text, length, marks)
        shards, number, columns = self._split(line), line["document"], None
        if shards.columns and number is not None:
            (columns,) = shards.column_reader.read(number, number + 1).to_pylist()
        place = place_name(shards.path, line["split"], number)
        return excerpt_of(place, text, length, marks, columns)

    def _text(self, line: Line) -> str:
        shards = self._split(line)
        start = _position(shards, line)
        stop = min(start + min(line["tokens"], MOST_TOKENS), shards.edges[-1])
        tokens = shards.tokens.read(start, stop)
        # A line counts one delimiter, also where the source has it after the text, or has none.
        if line["document"] is not None and tokens[:1].tolist() != [self.delimiter]:
            tokens = tokens[: line["tokens"] - 1]
        return text_of(tokens, self.tokenizer, self.delimiter)

    def _split(self, line: Line) -> ShardSet:
        return self.shards_at(line["source"]).of_split(line["split"])


def spread(total: int, count: int) -> list[int]:
    """Choose `count` of the numbers below `total`, evenly spaced, or all if there are no more."""
    return sorted({total * n // count for n in range(count)}) if total else []


def place_name(path: str, split: str, document: int | None) -> str:
    """Put a document's place into words, such as "shards/web, train document 7"."""
    return f"{path}, {split} {'start' if document is None else f'document {document}'}"


def terminal_text(excerpt: Excerpt, quote: Callable[[str], str] = str) -> str:
    """Return an excerpt with ... where it leaves text out, and [- -] around what an edit cut."""
    text = excerpt.text
    if "cut_tokens" in excerpt:
        text = "".join(f"[-{piece}-]" if is_cut else piece for piece, is_cut in excerpt.pieces())
    return f"{'...' if excerpt.start else ''}{quote(text)}{'...' if excerpt.continues else ''}"


def _position(shards: ShardSet, line: Line) -> int:
    """Return where a line's document begins in its split."""
    if (number := line["document"]) is None:  # a fragment comes first
        return 0
    for shard, edge in zip(shards.shards, shards.edges, strict=False):
        if shards.manifest and shard.record:
            if number < shard.record.documents:
                return edge + int(shard.record.read(number, number + 1)[0])
            number -= shard.record.documents
        elif shard.name == os.path.basename(line["file"]):  # its origin is its place in this shard
            return edge + line["token"] - 1
    raise AssertionError(f"{shards.path} has its checksums, yet no document {line['document']}")


def _only(passages: list[Range], text: str) -> str:
    """Blank all of a text but these passages, which keep their positions."""
    kept = ""
    for start, stop in passages:
        kept = kept.ljust(start) + text[start:stop]
    return kept
