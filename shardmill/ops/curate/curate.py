"""Shards to a chosen part of them: `curate`, from its settings to its stages and its job."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, Literal

from shardmill import console
from shardmill.calls import public_call
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.job import Inputs, Job, NoDataset, Plan, PlanByPasses, ShardLimits
from shardmill.jobs.journal import PASSES
from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.passes.scratch import Scratch
from shardmill.jobs.run import passes_alone, run_job
from shardmill.jobs.tasks import task_bytes_for
from shardmill.ops.curate import report, writing
from shardmill.ops.curate.inputs import (
    Source,
    common_vocabulary,
    inputs_of,
    open_sources,
    splits_of,
)
from shardmill.ops.curate.matching.testsets import TestSets, read_test_sets
from shardmill.ops.curate.stages import contamination, exact, filters, near, sampling
from shardmill.ops.curate.table import Stages, Workspace
from shardmill.ops.from_shards import name_of, shard_size_of
from shardmill.ops.summary import Count, checks_settings, open_result, summarize
from shardmill.ops.user_filter import PortableFilter
from shardmill.option_groups import JobOptions
from shardmill.readers import ReadOptions
from shardmill.shards.dataset import Dataset
from shardmill.shards.manifest.manifest import BOILERPLATE, REMOVED, WORK_DIR
from shardmill.shards.writer import Writer, tokenizer_files
from shardmill.storage.checksums import checksum
from shardmill.storage.folder import folder_at, shown
from shardmill.storage.links import refuse_links_below
from shardmill.tokenizer import TokenizerLike

PathLike = str | os.PathLike[str]

_SIMILARITY = 0.8
_RULES = 2  # raise it when the same settings come to remove other documents
_LARGEST_BLOCK = 1 << 22  # tokens
_DRY_RUN = "dry-run"  # in the output's work folder


@dataclass(frozen=True)
class _Choices:
    """The settings that decide which documents are written, and in what order."""

    min_doc_tokens: int | None
    max_doc_tokens: int | None
    dedup: str | None
    similarity: float | None
    max_tokens: int | None
    shuffle: bool
    seed: int


@public_call()
@checks_settings
def curate(
    sources: PathLike | Dataset | Sequence[PathLike | Dataset] | Mapping[Any, float],
    out: PathLike | None = None,
    *,
    filter: Callable[[str], Any] | None = None,
    min_doc_tokens: Count = None,
    max_doc_tokens: Count = None,
    dedup: Literal["exact", "near", None] = None,
    similarity: float | None = None,
    decontaminate: PathLike | Dataset | Sequence[PathLike | Dataset] | None = None,
    max_tokens: Count = None,
    shuffle: bool = False,
    seed: int = 0,
    dry_run: bool = False,
    shard_size: Count = None,
    tokenizer: TokenizerLike | None = None,
    dtype: Literal["uint16", "uint32", None] = None,
    delimiter: str | int | None = None,
    text_field: str | None = None,
    template: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: int | Literal["none"] | None = None,
    quoting: Literal["csv", "none", None] = None,
    on_error: Literal["fail", "skip"] = "fail",
    workers: Count = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> Dataset | None:
    """Filter, deduplicate, decontaminate, mix and shuffle shards, and return the new train split.

    All of that applies to train, in that order. Val is kept whole, and its exact copies in train
    always go. No source is changed. The same call resumes an unfinished job, and does nothing for
    a finished one.

    Args:
        sources: A dataset, a list of them, or a mapping of them to their shares of the tokens. A
            `Dataset` stands for all the splits at its path.
        out: A folder or an s3:// URL. Only a dry run can do without.
        filter: Gets each document's text, and returns whether to keep it.
        min_doc_tokens, max_doc_tokens: Bounds on a document's length, with its delimiter.
        dedup: Remove documents that copy an earlier one or one in val: `"exact"`, or also `"near"`.
        similarity: The least Jaccard similarity of a near copy's five-word shingles. Default 0.8.
        decontaminate: Test sets: files that prep reads, shards, or a `Dataset`. Documents that
            quote one of their items are removed.
        max_tokens: Keep a uniform sample of this many tokens, such as `"1B"`.
        shuffle: Put the documents in a uniformly random order.
        seed: Of the sample and of the shuffle.
        dry_run: Only print the counts and some examples, and return None.
        shard_size: Tokens in a shard. By default as in the first source.
        tokenizer, dtype, delimiter: As for `shardmill.open`, for sources that do not say.
        text_field, template, separator, encoding, header, quoting, on_error: How to read the test
            sets, as for `prepare`.
        workers, ray, overwrite: As for `prepare`.

    >>> import shardmill
    >>> mix = {"shards/web": 0.75, "shards/code": 0.25}
    >>> data = shardmill.curate(mix, "shards/mix", dedup="exact", max_tokens="20k", shuffle=True)
    >>> data.num_tokens <= 20_000
    True
    """
    if not out and (not dry_run or ray):
        raise SettingError(
            f"give {named('out')} a folder" + ", which the nodes share" * bool(dry_run)
        )
    if similarity is not None and dedup != "near":
        raise SettingError(
            f"{named('similarity')} goes with {named('dedup', 'near')}", "similarity"
        )
    if min_doc_tokens and max_doc_tokens and min_doc_tokens > max_doc_tokens:
        raise SettingError(
            f"{named('min_doc_tokens')} is above {named('max_doc_tokens')}, so nothing would be "
            "kept",
            "min_doc_tokens",
        )
    similarity = similarity or (_SIMILARITY if dedup == "near" else None)
    choices = _Choices(
        min_doc_tokens, max_doc_tokens, dedup, similarity, max_tokens, bool(shuffle), seed
    )
    opened = open_sources(sources, tokenizer, dtype, delimiter)
    reading = {
        "text_field": text_field,
        "template": template,
        "separator": separator,
        "encoding": encoding,
        "header": header,
        "quoting": quoting,
    }
    test_sets = _test_sets(decontaminate, reading, on_error, tokenizer)
    function = None if filter is None else PortableFilter(filter)

    with ExitStack() as stack:
        folder = folder_at(out or stack.enter_context(tempfile.TemporaryDirectory()))
        if any(source.reader.shards.lies_at(folder.location) for source in opened):
            raise ShardmillError(
                f"{named('out')} {out} is a source, which never changes: write elsewhere"
            )
        if dry_run:
            refuse_links_below(folder, WORK_DIR)
            for parent in (folder, folder / WORK_DIR, folder / WORK_DIR / _DRY_RUN):
                if not os.path.isdir(parent.location):
                    stack.callback(parent.remove_if_empty)
            folder = folder / WORK_DIR / _DRY_RUN
        running = JobOptions(workers=workers, ray=ray, overwrite=overwrite)
        writer, workspace = _output(opened, folder.location, function, test_sets, choices)
        shard_size = shard_size or shard_size_of(opened[0].reader.shards, writer)
        writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
        if dry_run:
            with passes_alone(workspace, writer.work, _size(opened, writer), running) as passes:
                stages, _ = _choose(passes, workspace, opened, choices)
                console.report("\n".join(_dry_run_lines(stages, opened)), has_data=True)
            return None

    job = _job(opened, writer, workspace, choices, shard_size)
    result = run_job(job, running)
    lines = report.summary_lines(result.manifest.counts)
    if listed := [name for name in (REMOVED, BOILERPLATE) if name in result.manifest.files]:
        lines.append(f"listed in {' and '.join(shown(folder.path(name)) for name in listed)}")
    summarize(job, result, lines)
    return open_result(job)


def _test_sets(
    given: Any, reading: dict[str, Any], on_error: str, tokenizer: TokenizerLike | None
) -> TestSets | None:
    if given is None:
        for keyword in (keyword for keyword, value in reading.items() if value is not None):
            raise SettingError(
                f"{named(keyword)} says how to read the files of {named('decontaminate')}",
                "decontaminate",
            )
        return None
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths:
        raise SettingError(
            f"{named('decontaminate')} is empty: name the files of the test sets", "decontaminate"
        )
    return read_test_sets(paths, ReadOptions(**reading, on_error=on_error), tokenizer)


def _size(sources: list[Source], writer: Writer) -> int:
    tokens = sum(source.reader.shards.edges[-1] for source in sources)
    return tokens * writer.vocabulary.dtype.itemsize


def _output(
    sources: list[Source],
    out: str,
    function: PortableFilter | None,
    test_sets: TestSets | None,
    choices: _Choices,
) -> tuple[Writer, Workspace]:
    """Return the writer of the new dataset, and the context of the passes."""
    vocabulary, tokenizer = common_vocabulary(sources)
    if tokenizer is None and (function or test_sets or choices.dedup):
        raise ShardmillError(sources[0].identity.why_unknown)
    all_shards = [source.reader.shards for source in sources]
    has_mask = any(shards.has_mask for shards in all_shards)
    name = name_of(all_shards[0]) if len(set(map(name_of, all_shards))) == 1 else "mix"
    writer = Writer.to_folder(
        out, name, vocabulary, has_mask=has_mask, reports=(REMOVED, BOILERPLATE)
    )
    size = _size(sources, writer)
    block_tokens = min(task_bytes_for(size) // vocabulary.dtype.itemsize, _LARGEST_BLOCK)
    splits, origin_files = splits_of(sources)
    scratch = Scratch(writer.work / PASSES)
    workspace = Workspace(
        splits,
        origin_files,
        block_tokens,
        vocabulary,
        tokenizer,
        has_mask,
        scratch,
        function,
        test_sets,
    )
    return writer, workspace


def _job(
    sources: list[Source], writer: Writer, workspace: Workspace, choices: _Choices, shard_size: int
) -> Job:
    all_shards, splits = [source.reader.shards for source in sources], workspace.splits
    tokenizer, function, test_sets = workspace.tokenizer, workspace.filter, workspace.test_sets
    weights = [source.weight for source in sources]
    layout = [[s.source, s.name, s.reader.length, asdict(s.reader.delimiters)] for s in splits]
    names = " and ".join(os.path.basename(shards.location) for shards in all_shards)
    has_val = any(split.name == "val" for split in splits)
    has_rules = choices.similarity or test_sets or has_val or (choices.dedup and writer.has_mask)
    return Job(
        command="curate",
        writer=writer,
        extra_files=lambda: tokenizer_files(tokenizer),
        encoder=writing.Copier(workspace),
        plan=PlanByPasses(workspace, lambda passes: _plan(passes, workspace, sources, choices)),
        task_bytes=task_bytes_for(_size(sources, writer)),
        limits=ShardLimits(shard_size),
        settings={
            "sources": {"name": names, "digest": checksum(json.dumps(layout).encode())},
            "weights": None if None in weights else weights,
            "tokenizer": tokenizer and tokenizer.setting,
            "delimiter": writer.vocabulary.delimiter,
            "filter": function and function.setting,
            "decontaminate": test_sets and test_sets.setting,
            **asdict(choices),
            "rules": _RULES if has_rules else None,
            "shard_size": shard_size,
        },
        inputs=Inputs(
            inputs_of(sources),
            also_reads=[
                *(path for shards in all_shards for path in shards.paths()),
                *(path for file in (test_sets.files if test_sets else ()) for path in file.reads),
            ],
            origin_files=workspace.origin_files,
        ),
    )


def _choose(
    passes: Passes, workspace: Workspace, sources: list[Source], choices: _Choices
) -> tuple[Stages, list[str]]:
    """Run the stages. Returns them, and the scratch files that list the boilerplate."""
    stages, boilerplate = Stages(passes, workspace), []
    is_sampled = bool(choices.max_tokens) or sources[0].weight is not None
    bounds = choices.min_doc_tokens, choices.max_doc_tokens
    options = (*bounds, workspace.filter, choices.dedup, workspace.test_sets, choices.shuffle)
    too_short = contamination.check_test_sets(stages) if workspace.test_sets else []
    filters.list_documents(stages)
    filters.by_length(stages, *bounds, is_merge=not (is_sampled or any(options)))
    if workspace.filter:
        filters.by_function(stages)
    # Without a mask, exact dedup removes the copies of val too.
    if workspace.train_blocks.start and (workspace.has_mask or not choices.dedup):
        exact.remove_copies(stages, only_of_val=True)
    if choices.dedup:
        exact.remove_copies(stages, only_of_val=False)
    if choices.similarity:
        near.remove_near_copies(stages, choices.similarity)
    if workspace.test_sets:
        boilerplate = contamination.remove_contaminated(stages, too_short)
    if is_sampled:
        sampling.sample(stages, sources, choices.max_tokens, choices.seed)
    return stages, boilerplate


def _plan(passes: Passes, workspace: Workspace, sources: list[Source], choices: _Choices) -> Plan:
    stages, boilerplate = _choose(passes, workspace, sources, choices)
    if not stages.kept(train := workspace.train_blocks)[1]:
        raise NoDataset(f"no train document would be left ({stages.reasons(train)})")
    counts = report.counts_of(stages, sources)
    files = {REMOVED: report.list_removed(stages), BOILERPLATE: boilerplate}
    tasks = writing.plan_tasks(stages, choices.seed if choices.shuffle else None)
    reports = {name: workspace.scratch.read_each(parts) for name, parts in files.items() if parts}
    return Plan(lambda first: iter(tasks), counts, reports)


def _dry_run_lines(stages: Stages, sources: list[Source]) -> list[str]:
    counts = report.counts_of(stages, sources)
    documents, tokens = (
        console.plural(sum(source[f"{noun}s"] for source in counts["train_sources"]), noun)
        for noun in ("document", "token")
    )
    return [
        f"dry run, so nothing was written. Train would have {documents}, {tokens}",
        *(f"  {line}" for line in report.summary_lines(counts)),
        *report.example_lines(stages),
    ]
