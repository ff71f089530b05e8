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
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.stages.options import ContaminationOptions
from shardmill.ops.curate.table import row_of, unedited
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.readers import ReadOptions
from shardmill.shards.manifest.manifest import BOILERPLATE_FILE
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
    kernel_file = "runs"
    report_names = (BOILERPLATE_FILE,)

    def __init__(self, options: ContaminationOptions, corpus: Corpus) -> None:
        self.is_on = options.decontaminate is not None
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
        workspace = pipeline.workspace
        partitions = min(len(workspace.blocks) // _BLOCKS_FOR_A_PARTITION, FAN_OUT)
        hits = pipeline.partition_by_key(
            "quotations", _send_hits, _HIT, partitions, workspace.train_blocks
        )
        leaks = pipeline.route_to_blocks("leaks", _drop_boilerplate, _HIT, hits)
        documents = _total(pipeline.apply_matches("contamination", _judge, leaks))

        name, tasks = workspace.name_with_paths("phrases"), [(each.partition,) for each in hits]
        listed = pipeline.passes.run(name, _list_boilerplate, tasks)
        phrases = _total(counts for _, counts in listed)
        pipeline.reports[BOILERPLATE_FILE] = [file for file, counts in listed if counts]
        pipeline.counts["test_sets"] = [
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

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        return [{"match": self.test_sets.describe(word)} for word in rows["match"].tolist()]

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


def _send_hits(block: Block, exchange: Exchange) -> Iterator[RowChunk]:
    from shardmill.ops.curate.matching.leaks import leaks_in  # here, since it imports numba

    index = block.workspace.stage(Contamination).test_sets.index
    for indices in block.kept_batches():
        # An edit may have cut a part of a quotation, such as its answer, so look in the source.
        texts = block.workspace.read_texts(block.split, unedited(block.rows[indices]))
        distinct_leaks = dict.fromkeys(leaks_in(texts, index))
        sent = np.array([(0, *leak) for leak in distinct_leaks], _HIT)
        sent["partition"] = sent["quotation"] % exchange.partitions
        sent["id"] = block.ids(indices[sent["id"]])
        yield RowChunk(sent)


def _drop_boilerplate(workspace: Workspace, hits: Inbox) -> Iterator[np.ndarray]:
    """Write one partition's boilerplate to a scratch file, and yield its other hits."""
    contents = defaultdict[int, set[int]](set)  # by quotation, the distinct documents that have it
    hit_counts = Counter[int]()
    for rows, _ in hits.receive():
        for quotation, content in rows[~rows["is_certain"]][["quotation", "content"]].tolist():
            hit_counts[quotation] += 1
            # One document over the limit shows that it is boilerplate, so memory stays bounded.
            if len(contents[quotation]) <= _MOST_DOCUMENTS:
                contents[quotation].add(content)
    common = sorted(each for each in contents if len(contents[each]) > _MOST_DOCUMENTS)
    listed = np.array([(each, hit_counts[each]) for each in common], "<i8").reshape(-1, 2)
    workspace.scratch.write(f"boilerplate/{hits.partition}", [listed.ravel()])
    for rows, _ in hits.receive():
        yield rows[rows["is_certain"] | ~np.isin(rows["quotation"], listed[:, 0])]


def _list_boilerplate(workspace: Workspace, partition: int) -> list[Any]:
    """Write a part of boilerplate.jsonl. Return its name, and its lines from each test file."""
    test_sets, name = workspace.stage(Contamination).test_sets, f"boilerplate/{partition}"
    listed = np.frombuffer(workspace.scratch.read(name), "<i8").reshape(-1, 2)
    lines = (test_sets.describe(word) | {"documents": count} for word, count in listed.tolist())
    workspace.write_lines(f"{name}.jsonl", lines)
    return [f"{name}.jsonl", _count_by_file(test_sets.index.files_of(listed[:, 0]))]


def _judge(block: Block, leaks: Inbox) -> dict[str, int]:
    """Remove a block's documents that have a leak. Return how many each test file hit."""
    hits = RowChunk.join([RowChunk(np.zeros(0, _HIT)), *leaks.receive()]).rows
    # A document's match is its first certain quotation, or else its first one.
    hits = hits.take(np.lexsort((hits["quotation"], ~hits["is_certain"])))
    documents, quotations = row_of(hits["id"]), hits["quotation"]
    removed, first_hits = np.unique(documents, return_index=True)
    block.remove(removed, _REASON, match=quotations[first_hits])

    files = block.workspace.stage(Contamination).test_sets.index.files_of(quotations)
    distinct_pairs = np.unique(documents << 32 | files)  # a file hits a document only once
    return _count_by_file(distinct_pairs & 0xFFFFFFFF)


def _count_by_file(files: np.ndarray) -> dict[str, int]:
    """Count the numbers of test files. The keys are strings, as they are in the journal's JSON."""
    return dict(Counter(map(str, files.tolist())))


def _total(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())
