"""`curate`: it opens the sources, runs the stages, and writes the documents that they keep."""

import functools
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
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
from shardmill.ops.curate import accounts, dry_run, writing
from shardmill.ops.curate.corpus import Corpus, open_corpus
from shardmill.ops.curate.options import CurateOptions
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages import STAGES
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.workspace import Workspace
from shardmill.ops.from_shards import input_entries, name_of, shard_size_of
from shardmill.ops.summary import open_result, summarize
from shardmill.shards.dataset import Dataset
from shardmill.shards.identity import Hints
from shardmill.shards.manifest.manifest import EDITED_FILE, REMOVED_FILE, WORK_DIR, ColumnEntry
from shardmill.shards.writer import Writer, tokenizer_files
from shardmill.storage.folder import folder_at, shown
from shardmill.storage.links import refuse_links_below

# Raise this when the same settings come to remove other documents. A job with a stage that
# `is_versioned` stores it, so that a dataset made under older rules is not taken as finished.
RULES_VERSION = 2

_DRY_RUN = "dry-run"  # a dry run's folder, in the output's work folder


@operation(CurateOptions)
def curate(options: CurateOptions) -> Dataset | dry_run.DryRun:
    """Filter, deduplicate, decontaminate, mix and shuffle shards, and return the new train split.

    All of that applies to train, in that order. Val is kept whole, and its exact copies in train
    are always removed. No source is changed. The same call resumes an unfinished job, and does
    nothing for a finished one. A dry run returns its counts and examples instead.

    `sources` is a dataset, a list of them, or a dict from each to its weight. A `Dataset` there
    stands for all the splits at its path. A test set for `decontaminate` may be a `Dataset` too.

    >>> import shardmill
    >>> mix = {"shards/web": 0.75, "shards/code": 0.25}
    >>> data = shardmill.curate(mix, "shards/mix", dedup="exact", max_tokens="20k", shuffle=True)
    >>> data.num_tokens <= 20_000
    True
    """
    corpus = open_corpus(options.sources, Hints.of(options))
    stages = [spec.stage_type()(spec.own_options(options), corpus) for spec in STAGES]
    if corpus.tokenizer is None and any(stage.is_on and stage.needs_text for stage in stages):
        raise ShardmillError(corpus.why_no_tokenizer)
    out = options.out
    if out and any(shards.lies_at(folder_at(out).location) for shards in corpus.sources):
        raise ShardmillError(
            f"{named('out', out)} is a source, which never changes: write elsewhere"
        )
    if sys.stderr.isatty() and not options.ray and any(map(_is_yet_to_compile, stages)):
        console.say("compiling these stages, which takes up to half a minute the first time")
    if options.dry_run or not out:  # only a dry run may have no `out`
        facts = _dry_run(options, corpus, stages)
        active = [stage for stage in stages if stage.is_on]
        console.report("\n".join(dry_run.lines_of(facts, active)), has_data=True)
        return facts

    job = _job(out, options, corpus, stages)
    result = run_job(job, options)
    lines = accounts.summary_lines(stages, result.manifest.counts)
    names = [name for name in _report_names(stages) if name in result.manifest.files]
    if paths := [shown(job.writer.folder.path(name)) for name in names]:
        lines.append(f"listed in {' and '.join(paths)}")
    summarize(job, result, lines)
    return open_result(job)


def _is_yet_to_compile(stage: Stage) -> bool:
    """Tell whether numba's cache lacks a stage's loops, without the wait for importing numba."""
    cache = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).parent)
    if not (stage.is_on and stage.kernel_file and os.access(cache, os.W_OK)):
        return False
    return not any(cache.rglob(f"{stage.kernel_file}.*.nbi"))


def _job(out: str, options: CurateOptions, corpus: Corpus, stages: list[Stage]) -> Job:
    writer, shard_size = _writer(out, options, corpus, stages)
    workspace = Workspace(corpus, stages, Scratch(writer.work / PASSES))
    also_reads = [path for shards in corpus.sources for path in shards.paths()]
    also_reads += [path for stage in stages for path in stage.input_paths]
    return Job(
        command="curate",
        settings=_settings(options, corpus, workspace.active_stages, shard_size),
        inputs=Inputs(
            input_entries(corpus.sources), also_reads=also_reads, origin_files=corpus.origin_files
        ),
        plan=PlanByPasses(workspace, functools.partial(_run_stages, options, workspace)),
        task_bytes=task_bytes_for(corpus.size),
        encoder=writing.Copier(workspace),
        writer=writer,
        limits=ShardLimits(shard_size),
        extra_files=functools.partial(tokenizer_files, corpus.tokenizer),
    )


def _run_stages(options: CurateOptions, workspace: Workspace, passes: Passes) -> Plan:
    """Choose the documents, and return the plan for writing them.

    The job calls this once its workers are up. It ends by writing the plan's reports, such as
    removed.jsonl, beside the shards.
    """
    pipeline = Pipeline(passes, workspace, shuffles=options.shuffle)
    pipeline.run_stages()
    if not pipeline.kept_tokens(workspace.train_blocks):
        why = pipeline.why_removed(workspace.train_blocks)
        raise NoDataset(f"no train document would be left ({why})")
    parts = {
        REMOVED_FILE: accounts.list_removed(pipeline),
        EDITED_FILE: accounts.list_edited(pipeline),
    }
    parts |= pipeline.reports
    reports = {name: workspace.scratch.read_each(files) for name, files in parts.items() if files}
    tasks = writing.plan_tasks(pipeline, shuffle_seed=options.seed if options.shuffle else None)
    return Plan(lambda first_input: iter(tasks), accounts.manifest_counts(pipeline), reports)


def _dry_run(options: CurateOptions, corpus: Corpus, stages: list[Stage]) -> dry_run.DryRun:
    """Run the stages, return what they would remove, and leave no file or folder behind."""
    with ExitStack() as cleanup:
        out = folder_at(options.out or cleanup.enter_context(tempfile.TemporaryDirectory()))
        refuse_links_below(out, WORK_DIR)
        folder = out / WORK_DIR / _DRY_RUN
        for made in (out, out / WORK_DIR, folder):
            if not os.path.isdir(made.location):
                cleanup.callback(made.remove_if_empty)
        writer, _ = _writer(folder.location, options, corpus, stages)
        workspace = Workspace(corpus, stages, Scratch(writer.work / PASSES))
        with passes_alone(workspace, writer.work, corpus.size, options) as passes:
            pipeline = Pipeline(passes, workspace, shuffles=options.shuffle)
            pipeline.run_stages()
            return dry_run.facts_of(pipeline)


def _writer(
    out: str, options: CurateOptions, corpus: Corpus, stages: list[Stage]
) -> tuple[Writer, int]:
    """Return the output's writer and its shard size, and refuse a size that it cannot write."""
    names = set(map(name_of, corpus.sources))
    name = names.pop() if len(names) == 1 else "mix"
    writer = Writer.to_folder(
        out,
        name,
        corpus.vocabulary,
        has_mask=corpus.has_mask,
        columns=_columns(corpus, stages),
        reports=_report_names(stages),
    )
    shard_size = options.shard_size or shard_size_of(corpus.sources[0], writer)
    writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    return writer, shard_size


def _columns(corpus: Corpus, stages: list[Stage]) -> dict[str, ColumnEntry]:
    """Return the output's columns. After an edit, a score is that of the text before it."""
    may_edit = any(stage.is_on and stage.edit_reason for stage in stages)
    return {
        name: {**entry, "before_edits": True} if may_edit and entry else entry
        for name, entry in corpus.columns.items()
    }


def _report_names(stages: list[Stage]) -> tuple[str, ...]:
    return (REMOVED_FILE, EDITED_FILE, *(name for stage in stages for name in stage.report_names))


def _settings(
    options: CurateOptions, corpus: Corpus, stages: list[Stage], shard_size: int
) -> dict[str, Any]:
    """Return everything that decides the output, as the manifest stores it.

    Every manifest has these keys, in this order, and the stages that are on fill in theirs. A new
    stage's keys follow them only when it is on, so adding one changes no existing manifest.
    """
    settings = {
        "sources": corpus.setting,
        "weights": None,
        "tokenizer": corpus.tokenizer.setting if corpus.tokenizer else None,
        "delimiter": corpus.vocabulary.delimiter,
        "filter": None,
        "decontaminate": None,
        "min_doc_tokens": None,
        "max_doc_tokens": None,
        "dedup": None,
        "similarity": None,
        "max_tokens": None,
        "shuffle": options.shuffle,
        "seed": options.seed,
        "rules_version": RULES_VERSION if any(stage.is_versioned for stage in stages) else None,
        "shard_size": shard_size,
    }
    for stage in stages:
        settings |= stage.settings
    return settings
