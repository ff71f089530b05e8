"""What the operations share: the checks of their settings, the summary, and the result."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args, get_origin

from shardmill.calls import P, T
from shardmill.checks import as_bytes, as_choice, as_count, as_number
from shardmill.console import byte_size, plural, report
from shardmill.errors import SettingError, named
from shardmill.jobs.job import Job
from shardmill.jobs.run import JobResult
from shardmill.ops.unread_inputs import unread_lines
from shardmill.shards.dataset import Dataset
from shardmill.shards.manifest.manifest import REPORT, Manifest
from shardmill.shards.open import open_shards
from shardmill.shards.writer import Writer
from shardmill.storage.folder import shown

Count: TypeAlias = Any  # a number, or text such as "100M". `checks_settings` makes it an int.

_COUNTS = ["shard_size", "max_tokens", "val_tokens", "workers", "vocab_size"]
_COUNTS += ["min_doc_tokens", "max_doc_tokens", "seed", "superword_from"]
_TYPES: list[tuple[str, Any, tuple[str, ...]]] = [
    ("True or False", bool, ("chat", "overwrite", "src_whole", "no_source_check")),
    ("True or False", bool, ("shuffle", "dry_run", "ignore_splits", "allow_lossy", "drop_mask")),
    ("a string", str, ("text_field", "template", "separator", "encoding", "where")),
    ("a path", str | os.PathLike, ("out", "input", "chat_template", "dst")),
    ("a path", str | os.PathLike | Dataset, ("src",)),
    ("a token's name or id", str | numbers.Integral, ("delimiter", "src_delimiter")),
    ("a function", Callable, ("filter",)),
    ('an address, such as "auto"', str, ("ray",)),
]
# A line for each of these counts that is not zero. {s} makes a plural.
_NOTES = {
    "repaired": "lone surrogates became U+FFFD in {n:,} of the documents",
    "fragments": "kept {n:,} fragment{s} of a document, with no delimiter added",
    "lost_bytes": "{n:,} byte{s} could not be kept",
    "dropped_special_tokens": "dropped {n:,} special token{s}",
    "no_targets": "nothing to train on in {n:,} of the rows read: they have no reply that counts",
}


def checks_settings(operation: Callable[P, T]) -> Callable[P, T]:
    """Check an operation's arguments before it runs. A keyword means the same in all of them."""
    signature = inspect.signature(operation)

    @functools.wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        given = signature.bind(*args, **kwargs)
        for keyword, value in given.arguments.items():
            parameter = signature.parameters[keyword]
            if value is not None or not (parameter.default is None or parameter.default is False):
                given.arguments[keyword] = _checked(keyword, value, parameter.annotation)
        return operation(*given.args, **given.kwargs)

    return call


def _checked(keyword: str, value: Any, annotation: Any) -> Any:
    if get_origin(annotation) is Literal:
        return as_choice(keyword, value, get_args(annotation))
    if keyword in _COUNTS:
        return as_count(keyword, value, least=0 if keyword in ("val_tokens", "seed") else 1)
    if keyword == "max_bytes":
        return as_bytes(keyword, value)
    if keyword == "val_fraction":
        return as_number(keyword, value, zero=True, below=1)
    if keyword == "similarity":
        return as_number(keyword, value, most=1)
    for what, kind, keywords in _TYPES:
        is_stray_bool = isinstance(value, bool) and kind is not bool
        if keyword in keywords and (is_stray_bool or not isinstance(value, kind)):
            raise SettingError(f"{named(keyword)}: {value!r:.60} is not {what}")
    return value


def open_result(job: Job) -> Dataset:
    """Open the train split of what a job wrote, or val if that is its only split."""
    opened = open_shards(job.writer.address)
    return opened.dataset(opened.shards.splits[-1])


def summarize(
    job: Job, result: JobResult, more: Sequence[str] = (), *, choices: Sequence[str] = ()
) -> None:
    """Print what a job wrote. An operation's `choices` follow the sizes, and `more` comes last."""
    manifest = result.manifest
    lines = [
        *_size_lines(job.writer, manifest),
        *choices,
        *_left_out_lines(job.writer, manifest),
        *more,
        _speed_line(result),
    ]
    report("\n  ".join(lines))


def _size_lines(writer: Writer, manifest: Manifest) -> list[str]:
    counts = manifest.counts
    text_bytes = counts["text_bytes"]

    def amount(tokens: int, vocabulary: str | None) -> str:
        of_vocabulary = f" of {vocabulary}" if vocabulary else ""
        density = f", {text_bytes / tokens:.2f} bytes per token" if text_bytes else ""
        return f"{tokens:,} tokens{of_vocabulary}{density}"

    size = f", {byte_size(text_bytes)} of text" if text_bytes else ""
    lines = [f"{writer.path}: {plural(counts['documents'], 'document')}{size}"]
    if source := manifest.settings.get("from"):
        lines.append(f"in     {amount(counts['source_tokens'], source['name'])}")
    lines.append(f"out    {amount(counts['tokens'], manifest.tokenizer['name'])}")
    if not writer.is_single_file:
        for split in ("val", "train"):
            shards = [shard for shard in manifest.shards if shard.split == split]
            held = f"{sum(s.tokens for s in shards):,} tokens in {plural(len(shards), 'shard')}"
            lines.append(f"{split:<6} {held if shards else 'none'}")
    return lines


def _left_out_lines(writer: Writer, manifest: Manifest) -> list[str]:
    """Say what was skipped, never read, repaired or lost."""
    counts, lines = manifest.counts, []
    if skipped := counts["skipped"]:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in skipped.items())
        of_rows = f" of {plural(counts['rows'], 'row')} read" if "rows" in counts else ""
        lines.append(f"skipped {sum(skipped.values()):,}{of_rows}: {reasons}")
    lines += unread_lines(manifest)
    for key, note in _NOTES.items():
        if number := counts.get(key):
            lines.append(note.format(n=number, s="" if number == 1 else "s"))
    if REPORT in manifest.files:
        lines.append(f"the rows are listed in {shown(writer.meta_dir.path(REPORT))}")
    return lines


def _speed_line(result: JobResult) -> str:
    if not result.workers:
        return "already finished: nothing to do"
    rate = f"{byte_size(result.text_bytes / result.seconds)}/s, " if result.text_bytes else ""
    return f"{result.seconds:.1f} s, {rate}{plural(result.workers, 'worker')}"
