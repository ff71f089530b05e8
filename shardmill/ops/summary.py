"""How an operation that writes shards ends: it prints a summary, and opens what it wrote."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from shardmill.console import byte_size, plural, report
from shardmill.errors import named
from shardmill.jobs.job import Job
from shardmill.jobs.run import JobResult
from shardmill.jobs.tasks import PAST_THE_LIMIT, STOPPED_IN
from shardmill.shards.dataset import Dataset
from shardmill.shards.manifest.manifest import SKIPPED_FILE, Manifest
from shardmill.shards.open import open_shards
from shardmill.shards.writer import Writer
from shardmill.storage.folder import shown

_PLACES_NAMED = 8

# A line for each of these counts that is not zero. {s} makes a plural.
_NOTES = {
    "repaired": "lone surrogates became U+FFFD in {n:,} of the documents",
    "fragments": "kept {n:,} fragment{s} of a document, with no delimiter added",
    "lost_bytes": "{n:,} byte{s} could not be kept",
    "dropped_special_tokens": "dropped {n:,} special token{s}",
    "no_targets": "nothing to train on in {n:,} of the rows read: they have no reply that counts",
}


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
    if manifest.columns:
        lines.append(f"columns: {', '.join(manifest.columns)}")
    return lines


def _left_out_lines(writer: Writer, manifest: Manifest) -> list[str]:
    """Say what was skipped, never read, repaired or lost."""
    counts, lines = manifest.counts, []
    if skipped := counts["skipped"]:
        spelled = {PAST_THE_LIMIT: f"past {named('max_tokens')}"}  # the manifest stores the flag
        reasons = ", ".join(f"{n:,} {spelled.get(why, why)}" for why, n in skipped.items())
        of_rows = f" of {plural(counts['rows'], 'row')} read" if "rows" in counts else ""
        lines.append(f"skipped {sum(skipped.values()):,}{of_rows}: {reasons}")
    lines += _unread_lines(manifest)
    for key, note in _NOTES.items():
        if number := counts.get(key):
            lines.append(note.format(n=number, s="" if number == 1 else "s"))
    if SKIPPED_FILE in manifest.files:
        lines.append(f"the rows are listed in {shown(writer.meta_dir.path(SKIPPED_FILE))}")
    return lines


def _unread_lines(manifest: Manifest) -> list[str]:
    """Say which input the job never read, if it stopped at --max-tokens."""
    reached = manifest.counts.get(STOPPED_IN)  # how many inputs it began
    if not reached:
        return []
    paths = [entry["path"] for entry in manifest.inputs]
    sizes = [entry["size"] for entry in manifest.inputs]
    line = f"{named('max_tokens')} was reached in {shown(paths[reached - 1])}"
    total = sum(sizes)
    if not total:  # the size is not known
        return [f"{line}, and the rest was never read"]
    unread = max(total - manifest.counts["input_bytes"], sum(sizes[reached:]))
    lines = [f"{line}: about {unread / total:.0%} of the input ({byte_size(unread)}) is left out"]
    if places := _unread_places(paths[:reached], paths[reached:]):
        listed = ", ".join(places[:_PLACES_NAMED])
        if len(places) > _PLACES_NAMED:
            listed += f" and {len(places) - _PLACES_NAMED:,} more"
        files = f"{len(paths) - reached:,} of {plural(len(paths), 'file')}"
        lines.append(f"never reached {files}: {listed}")
    return lines


def _unread_places(read: Sequence[str], unread: Sequence[str]) -> list[str]:
    """Name the folders of which no file was read, and then the other unread files."""
    partly_read = {folder for path in read for folder in _folders_above(path)}
    files, paths_by_folder = [], defaultdict(list)
    for path in unread:
        if untouched := [folder for folder in _folders_above(path) if folder not in partly_read]:
            paths_by_folder[untouched[0]].append(path)
        else:
            files.append(path)
    # Name the deepest folder that holds all of a group's files.
    folders = [_folders_above(posixpath.commonprefix(p))[-1] for p in paths_by_folder.values()]
    return [shown(place) for place in folders + files]


def _folders_above(path: str) -> list[str]:
    """Return ["/", "/a/"] for "/a/b"."""
    return [path[: at + 1] for at, character in enumerate(path) if character == "/"]


def _speed_line(result: JobResult) -> str:
    if not result.workers:
        return "already finished: nothing to do"
    rate = f"{byte_size(result.text_bytes / result.seconds)}/s, " if result.text_bytes else ""
    return f"{result.seconds:.1f} s, {rate}{plural(result.workers, 'worker')}"
