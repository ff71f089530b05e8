"""The stage that removes train documents which leak a test item, by the rules in leaks.py.

Hits go to an exchange by quotation. One that is not certain, and that many documents have, is
boilerplate. The rest go back to their documents' blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.errors import named
from shardmill.jobs.job import NoDataset
from shardmill.jobs.passes.exchange import FAN_OUT, Exchange, Inbox, RowChunk
from shardmill.ops.curate.matching.testsets import FEWEST_WORDS, TestSets
from shardmill.ops.curate.report import json_line
from shardmill.ops.curate.table import ROW_BITS, Stages, Table, Verdict, Workspace, ids_of, row_of
from shardmill.storage.folder import shown

MOST_DOCUMENTS = 10  # a doubtful quotation that is in more distinct documents is boilerplate

_LEAK = [("id", "<i8"), ("quotation", "<i8"), ("content", "<u8"), ("is_certain", "?")]
_HIT = np.dtype([("partition", "<u4"), *_LEAK])


def check_test_sets(stages: Stages) -> list[int]:
    """Before anything that takes long. Returns how many rows of each file are too short."""
    passes, test_sets = stages.passes, _test_sets(stages.workspace)
    # Twice, so that two workers make their index side by side and neither waits.
    too_short = passes.run("test sets", _count_short_rows, [(), ()])[0]
    for file, count in zip(test_sets.files, too_short, strict=True):
        if count == file.rows:
            raise NoDataset(
                f"no item of {shown(file.path)} has {FEWEST_WORDS} words, and shorter ones would "
                f"match by chance. Leave it out of {named('decontaminate')}"
            )
    return too_short


def remove_contaminated(stages: Stages, too_short: list[int]) -> list[str]:
    """Returns the scratch files that list the boilerplate."""
    workspace, passes, test_sets = stages.workspace, stages.passes, _test_sets(stages.workspace)
    hits = workspace.exchange("hits", _HIT, min(len(workspace.blocks) // 16, FAN_OUT))
    counted = workspace.exchange("counted-hits", _HIT, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, hits) for block in workspace.train_blocks]
    inboxes = hits.deliver(passes, passes.run("quotations", _send_hits, tasks))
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
    """Count for each file the rows that are too short to look for."""
    test_sets = _test_sets(workspace)
    usable = np.unique(test_sets.places[test_sets.index.is_sought], axis=0)
    counts = np.bincount(usable[:, 0], minlength=len(test_sets.files)).tolist()
    return [file.rows - count for file, count in zip(test_sets.files, counts, strict=True)]


def _send_hits(workspace: Workspace, table: Table, block: int, hits: Exchange) -> list[str]:
    from shardmill.ops.curate.matching.leaks import leaks_in

    index = _test_sets(workspace).index

    def chunks() -> Iterator[RowChunk]:
        for indices, texts in workspace.kept_texts(block, table.read(block)):
            leaks = dict.fromkeys(leaks_in(texts, index))
            rows = np.array([(0, *leak) for leak in leaks], _HIT)
            rows["partition"] = rows["quotation"] % hits.partitions
            rows["id"] = ids_of(block, indices[rows["id"]])
            yield RowChunk(rows)

    return hits.send(block, chunks())


def _sift(
    workspace: Workspace, task: int, hits: Exchange, inbox: Inbox, counted: Exchange
) -> list[Any]:
    """Send on the hits that count. Return their runs, and the boilerplate phrases by file."""
    contents, totals = defaultdict[int, set[int]](set), Counter[int]()
    for rows, _ in hits.receive(inbox):
        for quotation, content in rows[~rows["is_certain"]][["quotation", "content"]].tolist():
            totals[quotation] += 1
            # One document past the limit settles it, so memory does not grow with the corpus.
            if len(contents[quotation]) <= MOST_DOCUMENTS:
                contents[quotation].add(content)
    common = np.array(sorted(n for n in contents if len(contents[n]) > MOST_DOCUMENTS), np.int64)

    def chunks() -> Iterator[RowChunk]:
        for rows, _ in hits.receive(inbox):
            rows = rows[rows["is_certain"] | ~np.isin(rows["quotation"], common)]
            rows["partition"] = rows["id"] >> ROW_BITS
            yield RowChunk(rows)

    listed = np.array([(phrase, totals[phrase]) for phrase in common.tolist()], "<i8")
    workspace.scratch.write(f"boilerplate/{task}", [listed.ravel()])
    return [counted.send(task, chunks()), _by_file(_test_sets(workspace).index.files_of(common))]


def _list_boilerplate(workspace: Workspace, task: int) -> str:
    listed = np.frombuffer(workspace.scratch.read(f"boilerplate/{task}"), "<i8").reshape(-1, 2)
    describe, name = _test_sets(workspace).describe, f"boilerplate/{task}.jsonl"
    lines = [json_line(describe(phrase) | {"documents": n}) for phrase, n in listed.tolist()]
    workspace.scratch.write(name, lines)
    return name


def _judge(
    workspace: Workspace, table: Table, block: int, counted: Exchange, inbox: Inbox
) -> tuple[np.ndarray, Any]:
    rows, chunks = table.read(block), list(counted.receive(inbox))
    if not chunks:
        return rows, {}
    hits = RowChunk.join(chunks).rows
    hits = hits.take(np.lexsort((hits["quotation"], ~hits["is_certain"])))
    documents, quotations = row_of(hits["id"]), hits["quotation"]
    removed, best = np.unique(documents, return_index=True)
    rows["verdict"][removed], rows["match"][removed] = Verdict.CONTAMINATED, quotations[best]
    files = _test_sets(workspace).index.files_of(quotations)
    return rows, _by_file(np.unique(documents << 32 | files) & 0xFFFFFFFF)


def _by_file(files: np.ndarray) -> dict[str, int]:
    return dict(Counter(map(str, files.tolist())))
