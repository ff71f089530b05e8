"""`score`: it decides which columns are still to be added, scores them, and publishes them."""

import json
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from shardmill.calls import operation
from shardmill.console import Progress, report, say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.executors import Pool
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.jobs.passes.scratch import Scratch
from shardmill.jobs.run import LockCheck, journaled_passes, task_runner
from shardmill.ops.score.options import ScoreOptions
from shardmill.ops.score.scorers import load_scorer
from shardmill.ops.score.scorers.base import Scorer
from shardmill.ops.score.summary import Scored, describe, summary_lines
from shardmill.ops.score.tasks import Scoring, common_type, score_block, write_shard_columns
from shardmill.ops.score.workplace import Workplace
from shardmill.shards.identity import Hints
from shardmill.shards.manifest.manifest import ColumnEntry, Manifest
from shardmill.shards.open import OpenedShards, open_shards
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.checksums import checksum


@operation(ScoreOptions)
def score(options: ScoreOptions) -> Scored:
    """Add a column to every document of val and train, in place, and describe its values.

    `scorers` is a dict from each column's name to its scorer. That may also be a function that
    takes a list of texts, and returns a number, a string, a bool or None for each. The same call
    resumes an unfinished job, and does nothing for a finished one.

    >>> import shardmill
    >>> code = shardmill.curate("shards/code", "shards/scored")
    >>> facts = shardmill.score(code, {"commas": lambda texts: [t.count(",") for t in texts]})
    >>> code.columns("commas")[0][0].as_py() == code.text(0).count(",")
    True
    """
    opened = _open(options)
    scorers = {name: load_scorer(name, given) for name, given in options.scorers.items()}
    workplace = Workplace(opened.shards)
    missing = _missing(opened.shards, scorers, options)
    if missing or not workplace.is_tidy():
        with workplace.locked() as check_lock:
            opened = _open(options)  # another job may have ended before this one got the lock
            if missing := _missing(opened.shards, scorers, options):
                _add_columns(opened, missing, workplace, options, check_lock)
                opened = _open(options)
            workplace.discard(scorers)
    facts = describe(opened.shards, scorers, list(missing))
    if not options.json:
        report("\n".join(summary_lines(facts)))
    return facts


def print_json(facts: Scored, options: ScoreOptions) -> None:
    if options.json:
        print(json.dumps(facts, indent=1))


def _open(options: ScoreOptions) -> OpenedShards:
    opened = open_shards(options.path, Hints(tokenizer=options.tokenizer), descend=False)
    shards = opened.shards
    if shards.manifest is None:
        raise ShardmillError(
            f"{shards.path} has no manifest to list columns in. Give it one with "
            "`shardmill convert SRC DST --to llmc`, and score DST"
        )
    if len(shards.shards) != len(shards.manifest.shards):
        raise ShardmillError(
            f"{shards.path} is part of a dataset, whose shards all have the same columns. "
            "Score its folder"
        )
    if not shards.documents_before(opened.reader.length):
        raise ShardmillError(f"{shards.path} has no documents to score")
    return opened


def _missing(
    shards: ShardSet, scorers: dict[str, Scorer], options: ScoreOptions
) -> dict[str, Scorer]:
    """Return the scorers that have yet to run. Refuse to replace a column that is not theirs."""
    _check_names_differ(shards, scorers)
    missing = {}
    for name, scorer in scorers.items():
        entry = shards.columns.get(name)
        if entry is None or entry.get("scorer", {}).get("digest") != scorer.digest:
            if entry is not None and not options.overwrite:
                raise _refusal(shards, name, entry, scorer)
            missing[name] = scorer
        # A function's digest does not cover the files that it reads, so `overwrite` runs it again.
        elif entry.get("before_edits") or (options.overwrite and callable(options.scorers[name])):
            missing[name] = scorer
    return missing


def _check_names_differ(shards: ShardSet, names: Iterable[str]) -> None:
    """Refuse a name that differs from another only in case, which curate and DuckDB ignore."""
    taken = {name.lower(): name for name in shards.columns}
    for name in names:
        if name not in shards.columns and taken.setdefault(name.lower(), name) != name:
            raise ShardmillError(
                f"the column {name} differs from {taken[name.lower()]} only in case. "
                "Choose another name"
            )


def _refusal(shards: ShardSet, name: str, entry: ColumnEntry, scorer: Scorer) -> ShardmillError:
    origin = "that was kept from its input"
    if earlier := entry.get("scorer"):
        origin = f"that was scored by {earlier['name']}"
        if earlier["name"] == scorer.name:
            origin += ", which has changed since"
    return ShardmillError(
        f"{shards.path} has a column {name} {origin}. Choose another name, or add "
        f"{named('overwrite', True)} to replace it"
    )


def _add_columns(
    opened: OpenedShards,
    scorers: dict[str, Scorer],
    workplace: Workplace,
    options: ScoreOptions,
    check_lock: LockCheck,
) -> None:
    shards, tokenizer = opened.shards, opened.identity.tokenizer
    # Values are reused only if they are of the same scorer and the same documents.
    data = [tokenizer.fingerprint, *(shard.xxh3 for shard in _manifest(shards).shards)]
    scratch = {
        name: Scratch(workplace.folder_of(name) / checksum(repr([each.digest, data]).encode()))
        for name, each in scorers.items()
    }
    scoring = Scoring(opened.reader, tokenizer, scorers, scratch, workplace.new_files)

    def workers(pool: Pool) -> int:
        full_tasks = max(opened.reader.length // each.task_tokens for each in scorers.values())
        room = [] if options.ray else [each.most_workers() for each in scorers.values()]
        return min(pool.capacity, 1 + full_tasks, *room)

    with task_runner(scoring, workplace.new_files, options, workers, check_lock) as runner:
        types = {field.name: field.type for field in _schema(shards)}
        for name in scorers:
            types[name] = _score_column(scoring, name, runner, check_lock)
        manifest = _write_files(scoring, pa.schema(types), runner)
    workplace.publish(manifest, check_lock)


def _score_column(
    scoring: Scoring, name: str, runner: TaskRunner, check_lock: LockCheck
) -> pa.DataType:
    """Score the blocks that no earlier run has scored, and return the column's type."""
    shards = scoring.reader.shards
    blocks = [block for shard in range(len(shards.shards)) for block in scoring.blocks(name, shard)]
    with journaled_passes(runner, scoring.scratch[name].folder, check_lock) as passes:
        if passes.is_resumed:
            say(f"resuming the column {name} of {shards.path}")
        types = passes.run(f"{name} #{scoring.block_tokens(name)}", score_block, blocks)
    return common_type(name, map(pa.type_for_alias, types))


def _write_files(scoring: Scoring, schema: pa.Schema, runner: TaskRunner) -> Manifest:
    """Write each shard's new file of columns, and return the manifest that lists them."""
    old, entries = _manifest(scoring.reader.shards), []
    files = runner.map(write_shard_columns, [(shard, schema) for shard in range(len(old.shards))])
    with Progress("writing columns", len(old.shards), "shards") as progress:
        for entry, file in zip(old.shards, files, strict=True):
            entries.append(replace(entry, columns=file))
            progress.advance(1)
    added = {
        name: ColumnEntry(scorer={"name": scorer.name, "digest": scorer.digest})
        for name, scorer in scoring.scorers.items()
    }
    return replace(old, shards=entries, columns=old.columns | added)


def _manifest(shards: ShardSet) -> Manifest:
    assert shards.manifest is not None  # `_open` refuses shards that have none
    return shards.manifest


def _schema(shards: ShardSet) -> pa.Schema:
    return shards.column_reader.schema if shards.columns else pa.schema([])
