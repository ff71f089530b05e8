"""`curate`: it opens the sources, runs the stages, and writes the documents that they keep."""

import functools
import os
import tempfile
from contextlib import ExitStack
from typing import Any

from shardmill import console
from shardmill.calls import operation
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import Inputs, Job, NoDataset, Plan, PlanByPasses, ShardLimits
from shardmill.jobs.journal import PASSES
from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.passes.scratch import Scratch
from shardmill.jobs.run import passes_alone, run_job
from shardmill.jobs.tasks import task_bytes_for
from shardmill.ops.curate import report, writing
from shardmill.ops.curate.corpus import Corpus, open_corpus
from shardmill.ops.curate.options import CurateOptions
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages import STAGES
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.workspace import Workspace
from shardmill.ops.from_shards import shard_size_of
from shardmill.ops.summary import open_result, summarize
from shardmill.shards.dataset import Dataset
from shardmill.shards.identity import Hints
from shardmill.shards.manifest.manifest import REMOVED, WORK_DIR
from shardmill.shards.writer import Writer, tokenizer_files
from shardmill.storage.folder import Folder, folder_at, shown
from shardmill.storage.links import refuse_links_below

# Raise this when the same settings come to remove other documents. A job with a stage that
# `is_versioned` stores it, so that a dataset made under older rules is not taken as finished.
RULES_VERSION = 2

# Every manifest has these settings, in this order, and null where one is not given. Any other
# setting follows them, and only if its stage is on, so a new stage changes no existing manifest.
_ALWAYS_STORED = (
    "sources", "weights", "tokenizer", "delimiter", "filter", "decontaminate", "min_doc_tokens",
    "max_doc_tokens", "dedup", "similarity", "max_tokens", "shuffle", "seed", "rules", "shard_size",
)  # fmt: skip
_LARGEST_BLOCK = 1 << 22  # tokens
_DRY_RUN = "dry-run"  # a dry run's folder, in the output's work folder


@operation(CurateOptions)
def curate(options: CurateOptions) -> Dataset | None:
    """Filter, deduplicate, decontaminate, mix and shuffle shards, and return the new train split.

    All of that applies to train, in that order. Val is kept whole, and its exact copies in train
    are always removed. No source is changed. The same call resumes an unfinished job, and does
    nothing for a finished one. A dry run returns None.

    `sources` is a dataset, a list of them, or a dict from each to its weight. A `Dataset` there
    stands for all the splits at its path. A test set for `decontaminate` may be a `Dataset` too.

    >>> import shardmill
    >>> mix = {"shards/web": 0.75, "shards/code": 0.25}
    >>> data = shardmill.curate(mix, "shards/mix", dedup="exact", max_tokens="20k", shuffle=True)
    >>> data.num_tokens <= 20_000
    True
    """
    hints = Hints.of(options)
    corpus = open_corpus(options.sources, hints)
    stages = [row.stage_type()(row.own_options(options), corpus) for row in STAGES]
    if corpus.tokenizer is None and any(stage.is_on and stage.needs_text for stage in stages):
        raise ShardmillError(corpus.sources[0].identity.why_unknown)
    if options.out:
        _check_is_no_source(options.out, corpus)
    if options.dry_run:
        _dry_run(options, corpus, stages)
        return None

    job = _job(options, corpus, stages)
    result = run_job(job, options)
    lines = report.summary_lines(stages, result.manifest.counts)
    names = [name for name in _report_names(stages) if name in result.manifest.files]
    if paths := [shown(job.writer.folder.path(name)) for name in names]:
        lines.append(f"listed in {' and '.join(paths)}")
    summarize(job, result, lines)
    return open_result(job)


def _check_is_no_source(out: str, corpus: Corpus) -> None:
    location = folder_at(out).location
    if any(source.shards.lies_at(location) for source in corpus.sources):
        raise ShardmillError(
            f"{named('out', out)} is a source, which never changes: write elsewhere"
        )


def _job(options: CurateOptions, corpus: Corpus, stages: list[Stage]) -> Job:
    assert options.out is not None
    writer = _writer(options.out, corpus, stages)
    shard_size = _shard_size(options, corpus, writer)
    workspace = _workspace(corpus, stages, writer.work)
    also_reads = [path for source in corpus.sources for path in source.shards.paths()]
    also_reads += [path for stage in stages for path in stage.input_paths]
    return Job(
        command="curate",
        settings=_settings(options, corpus, stages, shard_size),
        inputs=Inputs(
            corpus.input_entries(), also_reads=also_reads, origin_files=corpus.origin_files
        ),
        plan=PlanByPasses(workspace, functools.partial(_plan, options, corpus, workspace)),
        task_bytes=task_bytes_for(corpus.size),
        encoder=writing.Copier(workspace),
        writer=writer,
        limits=ShardLimits(shard_size),
        extra_files=functools.partial(tokenizer_files, corpus.tokenizer),
    )


def _plan(options: CurateOptions, corpus: Corpus, workspace: Workspace, passes: Passes) -> Plan:
    """Run the stages. Return the tasks that write the kept documents, and the reports."""
    pipeline = Pipeline(passes, workspace, shuffles=options.shuffle)
    pipeline.run_stages()
    if not pipeline.kept_tokens(workspace.train_blocks):
        why = pipeline.why_removed(workspace.train_blocks)
        raise NoDataset(f"no train document would be left ({why})")
    parts = {REMOVED: report.list_removed(pipeline), **pipeline.reports}
    reports = {name: workspace.scratch.read_each(files) for name, files in parts.items() if files}
    tasks = writing.plan_tasks(pipeline, shuffle_seed=options.seed if options.shuffle else None)
    return Plan(lambda first_input: iter(tasks), report.manifest_counts(pipeline, corpus), reports)


def _dry_run(options: CurateOptions, corpus: Corpus, stages: list[Stage]) -> None:
    """Run the stages, print what they would remove, and leave no file or folder behind."""
    with ExitStack() as cleanup:
        out = folder_at(options.out or cleanup.enter_context(tempfile.TemporaryDirectory()))
        refuse_links_below(out, WORK_DIR)
        folder = out / WORK_DIR / _DRY_RUN
        for made in (out, out / WORK_DIR, folder):
            if not os.path.isdir(made.location):
                cleanup.callback(made.remove_if_empty)
        writer = _writer(folder.location, corpus, stages)
        _shard_size(options, corpus, writer)  # refuses one that the real job would refuse
        workspace = _workspace(corpus, stages, writer.work)
        with passes_alone(workspace, writer.work, corpus.size, options) as passes:
            pipeline = Pipeline(passes, workspace, shuffles=options.shuffle)
            pipeline.run_stages()
            console.report("\n".join(report.dry_run_lines(pipeline, corpus)), has_data=True)


def _writer(out: str, corpus: Corpus, stages: list[Stage]) -> Writer:
    return Writer.to_folder(
        out, corpus.name, corpus.vocabulary, has_mask=corpus.has_mask, reports=_report_names(stages)
    )


def _shard_size(options: CurateOptions, corpus: Corpus, writer: Writer) -> int:
    shard_size = options.shard_size or shard_size_of(corpus.sources[0].shards, writer)
    writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    return shard_size


def _report_names(stages: list[Stage]) -> tuple[str, ...]:
    return (REMOVED, *(name for stage in stages for name in stage.report_names))


def _workspace(corpus: Corpus, stages: list[Stage], work: Folder) -> Workspace:
    task_tokens = task_bytes_for(corpus.size) // corpus.vocabulary.dtype.itemsize
    return Workspace(
        splits=corpus.splits,
        origin_files=corpus.origin_files,
        vocabulary=corpus.vocabulary,
        tokenizer=corpus.tokenizer,
        has_mask=corpus.has_mask,
        block_tokens=min(task_tokens, _LARGEST_BLOCK),
        scratch=Scratch(work / PASSES),
        stages=[stage for stage in stages if stage.is_on],
        reasons=["kept", *(reason for stage in stages for reason in stage.reasons)],
    )


def _settings(
    options: CurateOptions, corpus: Corpus, stages: list[Stage], shard_size: int
) -> dict[str, Any]:
    """Return everything that decides the output, as the manifest stores it."""
    settings = dict.fromkeys(_ALWAYS_STORED) | {
        "sources": corpus.setting,
        "tokenizer": corpus.tokenizer.setting if corpus.tokenizer else None,
        "delimiter": corpus.vocabulary.delimiter,
        "shuffle": options.shuffle,
        "seed": options.seed,
        "shard_size": shard_size,
    }
    for stage in stages:
        if stage.is_on:
            settings |= stage.settings
            if stage.is_versioned:
                settings["rules"] = RULES_VERSION
    return settings
