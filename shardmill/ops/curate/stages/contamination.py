"""Remove a train document that quotes an item of a test set. matching/leaks.py has the rules.

Each *hit*, which is one quotation in one document, goes to an exchange, where the hits of the same
quotation meet. A quotation that is not certainly a leak, and that many documents have, is
*boilerplate*, and removes nothing. The other hits go back to their documents' blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardmill.console import plural, printable
from shardmill.errors import named
from shardmill.jobs.job import NoDataset
from shardmill.jobs.passes.exchange import FAN_OUT, Exchange, Inbox, RowChunk
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.matching.testsets import FEWEST_WORDS, read_test_sets
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.places import json_line
from shardmill.ops.curate.stages.base import Match, Stage
from shardmill.ops.curate.stages.options import ContaminationOptions
from shardmill.ops.curate.table import Table, block_of, ids_of, row_of
from shardmill.ops.curate.workspace import Workspace
from shardmill.readers import ReadOptions
from shardmill.shards.manifest.manifest import BOILERPLATE, UNITS
from shardmill.storage.folder import shown

_REASON = "contaminated"
_MOST_DOCUMENTS = 10  # an uncertain quotation that more distinct documents have is boilerplate
_BLOCKS_FOR_A_PARTITION = 16

# After the partition come the fields of a `Leak`, in their order.
_HIT = np.dtype(
    [
        ("partition", "<u4"),
        ("id", "<i8"),
        ("quotation", "<i8"),
        ("content", "<u8"),
        ("is_certain", "?"),
    ]
)


class Contamination(Stage):
    """A removed row's `match` is the quotation that its document has."""

    reasons = (_REASON,)
    is_versioned = True
    report_names = (BOILERPLATE,)

    def __init__(self, options: ContaminationOptions, corpus: Corpus) -> None:
        self.is_on = options.decontaminate is not None
        self._short_rows: list[int] = []  # for each file; `check` counts them
        if options.decontaminate is not None:
            reading = ReadOptions.from_options(options)
            self.test_sets = read_test_sets(options.decontaminate, reading, options.tokenizer)
            self.settings = {"decontaminate": self.test_sets.setting}
            self.input_paths = [
                path for file in self.test_sets.files for path in (file.path, *file.shard_paths)
            ]

    def check(self, pipeline: Pipeline) -> None:
        """Refuse a file whose items are all too short to look for."""
        # The task is given twice, so that two workers build their indexes at the same time.
        self._short_rows = pipeline.passes.run("test sets", _count_short_rows, [(), ()])[0]
        for file, count in zip(self.test_sets.files, self._short_rows, strict=True):
            if count == file.rows:
                raise NoDataset(
                    f"no item of {shown(file.path)} has {FEWEST_WORDS} words, and shorter ones "
                    f"would match by chance. Leave it out of {named('decontaminate')}"
                )

    def run(self, pipeline: Pipeline) -> None:
        workspace, passes = pipeline.workspace, pipeline.passes
        partitions = min(len(workspace.blocks) // _BLOCKS_FOR_A_PARTITION, FAN_OUT)
        hits = workspace.exchange("hits", _HIT, partitions)
        leaks = workspace.exchange("leaks", _HIT, len(workspace.blocks))

        tasks: list[tuple] = [(pipeline.table, block, hits) for block in workspace.train_blocks]
        inboxes = hits.deliver(passes, passes.run("quotations", _send_hits, tasks))

        tasks = [(task, hits, inbox, leaks) for task, inbox in enumerate(inboxes)]
        sent, boilerplate = zip(*passes.run("boilerplate", _drop_boilerplate, tasks), strict=True)
        passes.discard(hits.name)

        tasks = [(leaks, inbox) for inbox in leaks.deliver(passes, sent)]
        documents = pipeline.judge("contamination", _judge, tasks)
        passes.discard(leaks.name)

        tasks = [(task,) for task, phrases in enumerate(boilerplate) if phrases]
        name = workspace.name_with_paths("boilerplate")
        pipeline.reports[BOILERPLATE] = passes.run(name, _list_boilerplate, tasks)
        pipeline.counts["test_sets"] = self._counts_by_file(_total(documents), _total(boilerplate))

    def _counts_by_file(self, documents: Counter[str], phrases: Counter[str]) -> list[Any]:
        return [
            {
                "file": file.path,
                "fields": list(file.fields),
                "rows": file.rows,
                "bad_rows": file.bad_rows,
                "too_short": self._short_rows[number],
                "documents": documents[str(number)],
                "boilerplate": phrases[str(number)],
            }
            for number, file in enumerate(self.test_sets.files)
        ]

    def details(self, workspace: Workspace, table: Table, rows: np.ndarray) -> list[dict[str, Any]]:
        return [{"match": self.test_sets.describe(word)} for word in rows["match"].tolist()]

    def match(
        self, workspace: Workspace, table: Table, row: np.void, line: dict[str, Any], text: str
    ) -> Match:
        item = line["match"]
        unit = next(unit for unit in (*UNITS, "document") if unit in item)
        return Match(f"{shown(item['file'])}, {unit} {item[unit]}", item["phrase"])

    def summary_lines(self, counts: dict[str, Any]) -> list[str]:
        lines = []
        for file in counts.get("test_sets", ()):
            about = f"{plural(file['rows'], 'row')}, by {', '.join(file['fields'])}"
            if file["too_short"]:
                about += f"; {file['too_short']:,} too short"
            if file["bad_rows"]:
                about += f"; {plural(file['bad_rows'], 'bad row')} skipped"
            hits = f"hit {plural(file['documents'], 'document')}"
            if file["boilerplate"]:
                hits += f"; {plural(file['boilerplate'], 'boilerplate phrase')} not counted"
            lines.append(printable(f"{shown(file['file'])} ({about}): {hits}"))
        return lines


def _count_short_rows(workspace: Workspace) -> list[int]:
    """Count for each file the rows that are too short to look for."""
    test_sets = workspace.stage(Contamination).test_sets
    usable = np.unique(test_sets.places[test_sets.index.is_long_enough], axis=0)
    counts = np.bincount(usable[:, 0], minlength=len(test_sets.files)).tolist()
    return [file.rows - count for file, count in zip(test_sets.files, counts, strict=True)]


def _send_hits(workspace: Workspace, table: Table, block: int, hits: Exchange) -> list[str]:
    from shardmill.ops.curate.matching.leaks import leaks_in  # here, since it imports numba

    index = workspace.stage(Contamination).test_sets.index

    def chunks() -> Iterator[RowChunk]:
        for indices, texts in workspace.kept_texts(block, table.read(block)):
            distinct_leaks = dict.fromkeys(leaks_in(texts, index))
            sent = np.array([(0, *leak) for leak in distinct_leaks], _HIT)
            sent["partition"] = sent["quotation"] % hits.partitions
            sent["id"] = ids_of(block, indices[sent["id"]])
            yield RowChunk(sent)

    return hits.send(block, chunks())


def _drop_boilerplate(
    workspace: Workspace, task: int, hits: Exchange, inbox: Inbox, leaks: Exchange
) -> list[Any]:
    """Find one partition's boilerplate, and send the other hits to their documents' blocks.

    Return the spill files, and the number of boilerplate phrases from each test file.
    """
    contents = defaultdict[int, set[int]](set)  # by quotation, the distinct documents that have it
    hit_counts = Counter[int]()
    for rows, _ in hits.receive(inbox):
        for quotation, content in rows[~rows["is_certain"]][["quotation", "content"]].tolist():
            hit_counts[quotation] += 1
            # One document over the limit shows that it is boilerplate, so memory stays bounded.
            if len(contents[quotation]) <= _MOST_DOCUMENTS:
                contents[quotation].add(content)
    common = sorted(each for each in contents if len(contents[each]) > _MOST_DOCUMENTS)
    listed = np.array([(quotation, hit_counts[quotation]) for quotation in common], "<i8")
    workspace.scratch.write(f"boilerplate/{task}", [listed.ravel()])
    boilerplate = np.array(common, np.int64)

    def chunks() -> Iterator[RowChunk]:
        for rows, _ in hits.receive(inbox):
            sent = rows[rows["is_certain"] | ~np.isin(rows["quotation"], boilerplate)]
            sent["partition"] = block_of(sent["id"])
            yield RowChunk(sent)

    files = workspace.stage(Contamination).test_sets.index.files_of(boilerplate)
    return [leaks.send(task, chunks()), _count_by_file(files)]


def _list_boilerplate(workspace: Workspace, task: int) -> str:
    """Write one partition's lines of boilerplate.jsonl to a scratch file, and return its name."""
    test_sets, name = workspace.stage(Contamination).test_sets, f"boilerplate/{task}.jsonl"
    listed = np.frombuffer(workspace.scratch.read(f"boilerplate/{task}"), "<i8").reshape(-1, 2)
    lines = [
        json_line(test_sets.describe(quotation) | {"documents": count})
        for quotation, count in listed.tolist()
    ]
    workspace.scratch.write(name, lines)
    return name


def _judge(
    workspace: Workspace, table: Table, block: int, leaks: Exchange, inbox: Inbox
) -> tuple[np.ndarray, dict[str, int]]:
    """Remove a block's documents that have a leak. Also count how many each test file hit."""
    rows, chunks = table.read(block), list(leaks.receive(inbox))
    if not chunks:
        return rows, {}
    hits = RowChunk.join(chunks).rows
    # A document's match is its first certain quotation, or else its first one.
    hits = hits.take(np.lexsort((hits["quotation"], ~hits["is_certain"])))
    documents, quotations = row_of(hits["id"]), hits["quotation"]
    removed, first_hits = np.unique(documents, return_index=True)
    rows["verdict"][removed] = workspace.verdict_of(_REASON)
    rows["match"][removed] = quotations[first_hits]

    files = workspace.stage(Contamination).test_sets.index.files_of(quotations)
    distinct_pairs = np.unique(documents << 32 | files)  # a file hits a document only once
    return rows, _count_by_file(distinct_pairs & 0xFFFFFFFF)


def _count_by_file(files: np.ndarray) -> dict[str, int]:
    """Count the numbers of test files. The keys are strings, as they are in the journal's JSON."""
    return dict(Counter(map(str, files.tolist())))


def _total(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())
