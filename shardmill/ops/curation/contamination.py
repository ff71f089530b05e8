"""The stage that removes train documents which share a phrase with a test set.

Hits go to an exchange by phrase, where those of boilerplate are set aside. The rest go back to
their documents' blocks.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.io.console import plural, say
from shardmill.io.folder import shown
from shardmill.jobs.exchange import FAN_OUT, Exchange, Inbox, Parcel, in_runs
from shardmill.jobs.job import NoDataset
from shardmill.ops.curation.report import json_line
from shardmill.ops.curation.table import ROW_BITS, Stages, Table, Verdict, Workspace, ids_of, row_of
from shardmill.ops.curation.testsets import FEWEST_WORDS, PHRASE_WORDS, TestSets

MOST_DOCUMENTS = 10  # a phrase that is in more distinct documents is boilerplate

_NEEDED = (
    f"{FEWEST_WORDS} words ({PHRASE_WORDS} for an option in a list, or in a script with no spaces)"
)
_HIT = np.dtype([("partition", "<u4"), ("phrase", "<u4"), ("id", "<i8"), ("content", "<u8")])


def check_test_sets(stages: Stages) -> list[int]:
    """Before anything that takes long. Returns how many rows of each file are too short."""
    passes, test_sets = stages.passes, _test_sets(stages.workspace)
    # Twice, so that two workers make their index side by side and neither waits.
    too_short = passes.run("test sets", _count_short_rows, [(), ()])[0]
    for file, count in zip(test_sets.files, too_short, strict=True):
        if count == file.rows:
            raise NoDataset(
                f"no item of {shown(file.path)} has {_NEEDED}, so none would be looked for. "
                "Join its fields with --template, or leave it out"
            )
        if count:
            say(
                f"warning: in {shown(file.path)}, {plural(count, file.unit)} of {file.rows:,} "
                f"cannot be looked for: an item needs {_NEEDED}"
            )
    return too_short


def remove_contaminated(stages: Stages, too_short: list[int]) -> list[str]:
    """Returns the scratch files that list the boilerplate."""
    workspace, passes, test_sets = stages.workspace, stages.passes, _test_sets(stages.workspace)
    hits = workspace.exchange("hits", _HIT, min(len(workspace.blocks) // 16, FAN_OUT))
    counted = workspace.exchange("counted-hits", _HIT, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, hits) for block in workspace.train_blocks]
    inboxes = hits.deliver(passes, passes.run("phrases", _send_hits, tasks))
    tasks = [(task, hits, inbox, counted) for task, inbox in enumerate(inboxes)]
    sent, boilerplate = zip(*passes.run("boilerplate", _sift, tasks), strict=True)
    passes.discard(hits.name)
    tasks = [(counted, inbox) for inbox in counted.deliver(passes, sent)]
    documents = stages.advance("contamination", _judge, tasks)
    passes.discard(counted.name)

    by_file = [sum(map(Counter, each), Counter[str]()) for each in (documents, boilerplate)]
    stages.counts["test_sets"] = [
        {
            "file": file.path,
            "fields": list(file.fields),
            "rows": file.rows,
            "bad_rows": file.bad_rows,
            "too_short": too_short[number],
            "documents": by_file[0][str(number)],
            "boilerplate": by_file[1][str(number)],
        }
        for number, file in enumerate(test_sets.files)
    ]
    tasks = [(task,) for task, found in enumerate(boilerplate) if found]
    return passes.run(workspace.naming_paths("boilerplate"), _list_boilerplate, tasks)


def _test_sets(workspace: Workspace) -> TestSets:
    assert workspace.test_sets is not None
    return workspace.test_sets


def _count_short_rows(workspace: Workspace) -> list[int]:
    """For each file, how many of its rows have no item that is long enough."""
    test_sets = _test_sets(workspace)
    usable = np.unique(test_sets.places[test_sets.index.is_long_enough], axis=0)
    counts = np.bincount(usable[:, 0], minlength=len(test_sets.files)).tolist()
    return [file.rows - count for file, count in zip(test_sets.files, counts, strict=True)]


def _send_hits(workspace: Workspace, table: Table, block: int, hits: Exchange) -> list[str]:
    index = _test_sets(workspace).index

    def parcels() -> Iterator[Parcel]:
        for indices, texts in workspace.kept_texts(block, table.read(block)):
            documents, phrases, contents = index.find(texts)
            rows = np.empty(len(phrases), _HIT)
            rows["partition"], rows["phrase"] = hits.partition_of(index.keys[phrases]), phrases
            rows["id"], rows["content"] = ids_of(block, indices[documents]), contents
            yield Parcel(rows)

    return hits.send(block, parcels())


def _sift(
    workspace: Workspace, task: int, hits: Exchange, inbox: Inbox, counted: Exchange
) -> list[Any]:
    """Send on the hits that count. Returns their runs, and the boilerplate phrases by file."""
    index = _test_sets(workspace).index
    phrases, contents = np.zeros(0, np.uint32), np.zeros(0, np.uint64)
    totals: Counter[int] = Counter()
    for rows, _ in in_runs(hits.receive(inbox)):
        totals.update(_counted(rows["phrase"]))
        phrases, contents = np.append(phrases, rows["phrase"]), np.append(contents, rows["content"])
        order = np.lexsort((contents, phrases))
        phrases, contents = phrases[order], contents[order]
        is_new = np.append(True, (phrases[1:] != phrases[:-1]) | (contents[1:] != contents[:-1]))
        phrases, contents = phrases[is_new], contents[is_new]
        # One document past the limit settles it, so memory does not grow with the corpus.
        is_needed = np.arange(len(phrases)) - phrases.searchsorted(phrases) <= MOST_DOCUMENTS
        phrases, contents = phrases[is_needed], contents[is_needed]
    found, counts = np.unique(phrases, return_counts=True)
    common = found[(counts > MOST_DOCUMENTS) & ~index.is_whole[found]].astype(np.int64)

    def parcels() -> Iterator[Parcel]:
        for rows, _ in hits.receive(inbox):
            rows = rows[~np.isin(rows["phrase"], common)]
            rows["partition"] = rows["id"] >> ROW_BITS
            yield Parcel(rows)

    listed = np.array([(phrase, totals[phrase]) for phrase in common.tolist()], "<i8")
    workspace.scratch.write(f"boilerplate/{task}", [listed.ravel()])
    return [counted.send(task, parcels()), _by_file(index.files_of(common)[1])]


def _list_boilerplate(workspace: Workspace, task: int) -> str:
    listed = np.frombuffer(workspace.scratch.read(f"boilerplate/{task}"), "<i8").reshape(-1, 2)
    describe, name = _test_sets(workspace).describe, f"boilerplate/{task}.jsonl"
    lines = [json_line(describe(phrase) | {"documents": n}) for phrase, n in listed.tolist()]
    workspace.scratch.write(name, lines)
    return name


def _judge(
    workspace: Workspace, table: Table, block: int, counted: Exchange, inbox: Inbox
) -> tuple[np.ndarray, Any]:
    rows, parcels = table.read(block), list(counted.receive(inbox))
    if not parcels:
        return rows, {}
    index, hits = _test_sets(workspace).index, Parcel.join(parcels).rows
    hits = hits.take(np.argsort(index.rank[hits["phrase"]]))
    documents, phrases = row_of(hits["id"]), hits["phrase"].astype(np.int64)
    removed, best = np.unique(documents, return_index=True)
    rows["verdict"][removed], rows["match"][removed] = Verdict.CONTAMINATED, phrases[best]
    which, files = index.files_of(phrases)
    return rows, _by_file(np.unique(documents[which] << 32 | files) & 0xFFFFFFFF)


def _counted(values: np.ndarray) -> dict[int, int]:
    return dict(
        zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True)
    )


def _by_file(files: np.ndarray) -> dict[str, int]:
    return {str(file): count for file, count in _counted(files).items()}
