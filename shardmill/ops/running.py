"""What the calls that run a job share: their settings for it, the summary, and the result."""

from shardmill.errors import as_choice, as_count, check_types
from shardmill.io.console import byte_size, plural, report
from shardmill.io.folder import shown
from shardmill.jobs.job import Job
from shardmill.jobs.run import JobResult, run_job
from shardmill.shards.dataset import Dataset
from shardmill.shards.discover import find_shards
from shardmill.shards.identity import Hints, identify
from shardmill.shards.manifest import REPORT, Manifest

_NOTES = {
    "repaired": "lone surrogates became U+FFFD in {n:,} of the documents",
    "fragments": "kept {n:,} fragment{s} of a document, with no delimiter added",
    "lost_bytes": "{n:,} byte{s} could not be kept",
    "dropped_special_tokens": "dropped {n:,} special token{s}",
}


class Runner:
    """Runs jobs, with the settings that never change what they write."""

    def __init__(
        self, workers: int | str | None, ray: str | None, overwrite: bool, engine: str = "auto"
    ) -> None:
        check_types((str,), 'an address, such as "auto"', ray=ray)
        check_types((bool,), "True or False", overwrite=overwrite)
        self.workers = None if workers is None else as_count("workers", workers)
        self.ray, self.overwrite = ray, overwrite
        self.engine = as_choice("engine", engine, ("auto", "reference"))

    def run(self, job: Job) -> JobResult:
        return run_job(job, **vars(self))


def open_result(job: Job) -> Dataset:
    """The train split of what a job wrote, or val if there is no other."""
    writer = job.writer
    path = writer.folder.path(writer.name) if writer.is_single_file else writer.folder.location
    shards = find_shards(path)
    return Dataset(shards, identify(shards, Hints()), shards.splits[-1])


def summarize(job: Job, result: JobResult) -> None:
    lines = _summary(job, result.manifest)
    if result.workers:
        rate = f"{byte_size(result.text_bytes / result.seconds)}/s, " * bool(result.text_bytes)
        lines.append(f"{result.seconds:.1f} s, {rate}{plural(result.workers, 'worker')}")
    else:
        lines.append("already finished: nothing to do")
    report("\n  ".join(lines))


def _summary(job: Job, manifest: Manifest) -> list[str]:
    counts = manifest.counts
    text, tokens = counts["text_bytes"], counts["tokens"]

    def amount(number: int, name: str | None) -> str:
        density = f", {text / number:.2f} bytes per token" if text else ""
        return f"{number:,} tokens" + f" of {name}" * bool(name) + density

    size = f", {byte_size(text)} of text" if text else ""
    lines = [f"{job.writer.path}: {plural(counts['documents'], 'document')}{size}"]
    if source := manifest.settings.get("from"):
        lines.append(f"in     {amount(counts['source_tokens'], source['name'])}")
    lines.append(f"out    {amount(tokens, manifest.tokenizer['name'])}")
    for split in () if job.writer.is_single_file else ("val", "train"):
        shards = [shard for shard in manifest.shards if shard.split == split]
        held = f"{sum(s.tokens for s in shards):,} tokens in {plural(len(shards), 'shard')}"
        lines.append(f"{split:<6} {held if shards else 'none'}")
    if skipped := counts["skipped"]:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in skipped.items())
        of_rows = f" of {plural(counts['rows'], 'row')} read" if "rows" in counts else ""
        lines.append(f"skipped {sum(skipped.values()):,}{of_rows}: {reasons}")
    for key, note in _NOTES.items():
        if number := counts.get(key):
            lines.append(note.format(n=number, s="s" * (number != 1)))
    if REPORT in manifest.files:
        lines.append(f"the rows are listed in {shown(job.writer.meta_dir.path(REPORT))}")
    return lines
