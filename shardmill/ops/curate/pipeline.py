"""The driver's side of a curation: it runs the stages in turn, and counts their verdicts.

A stage that compares documents with each other takes three passes. Each block `send`s rows, such as
its documents' hashes, to an exchange in which equal ones meet. `send_back` looks through them, and
sends what it finds to the documents' blocks. There, `judge_found` sets the verdicts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.jobs.passes.exchange import Exchange, Inbox, RowChunk
from shardmill.jobs.passes.runner import Passes
from shardmill.ops.curate.table import KEPT, ROW, Table, block_of, output_lengths
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.ops.from_shards import check_ids

Sender = Callable[[Block, Exchange], Iterator[RowChunk]]
Finder = Callable[[Workspace, Inbox], Iterator[np.ndarray]]


class Pipeline:
    """Holds the latest table and its counts, and what the stages add to the output."""

    def __init__(self, passes: Passes, workspace: Workspace, *, shuffles: bool) -> None:
        self.passes, self.workspace = passes, workspace
        # In a plain merge, the user asked only to put the sources one after another.
        self.is_plain_merge = not shuffles and not any(stage.settings for stage in workspace.stages)
        self.table = Table(workspace.scratch, "tables/none")
        self.counts: dict[str, Any] = {}  # a stage's own counts, for the manifest
        self.reports: dict[str, list[str]] = {}  # a stage's own reports, as lists of scratch files

    def run_stages(self) -> None:
        """Make the first table, in which every document is kept, and run each stage on it."""
        for stage in self.workspace.stages:
            stage.check(self)
        self.judge("index", _list_documents)
        for stage in self.workspace.stages:
            stage.run(self)

    def judge(
        self, name: str, function: Callable[..., Any], *arguments: Sequence[Any]
    ) -> list[Any]:
        """Run a pass that replaces the table with a new one, and return its tasks' results.

        As with `map`, a worker calls `function` with a `Block` and that block's item of each of
        the `arguments`. The function changes the block's rows, and may return a count.
        """
        old, new = self.table, Table(self.workspace.scratch, f"tables/{name}")
        by_block = zip(self.workspace.blocks, *arguments, strict=True)
        tasks = [(function, old, new, *items) for items in by_block]
        counts, results = zip(*self.passes.run(name, _judge, tasks), strict=True)
        self.passes.discard(old.folder)
        self.table = new
        # How many documents, and how many tokens, have each verdict in each block.
        self.documents, self.tokens = np.array(counts).transpose(1, 0, 2)
        return list(results)

    def send(
        self, name: str, function: Sender, dtype: np.dtype, partitions: int, blocks: Iterable[int]
    ) -> list[Inbox]:
        """Run a pass in which `function` yields each block's rows. Return them by partition."""
        exchange = Exchange(self.workspace.scratch, name, dtype, max(partitions, 1))
        tasks = [(function, self.table, block, exchange) for block in blocks]
        return exchange.deliver(self.passes, self.passes.run(name, _send, tasks))

    def send_back(
        self, name: str, function: Finder, dtype: np.dtype, inboxes: list[Inbox]
    ) -> list[Inbox]:
        """Run a pass in which `function` yields rows with a document's `id`. Return them by block.

        It reads the `inboxes`, which are then deleted.
        """
        exchange = Exchange(self.workspace.scratch, name, dtype, len(self.workspace.blocks))
        sent = self.passes.run(name, _send_back, [(function, each, exchange) for each in inboxes])
        self.passes.discard(inboxes[0].exchange.name)
        return exchange.deliver(self.passes, sent)

    def judge_found(
        self, name: str, function: Callable[[Block, Inbox], Any], inboxes: list[Inbox]
    ) -> list[Any]:
        """Judge each block by what `send_back` found for it, and then delete the `inboxes`."""
        results = self.judge(name, function, inboxes)
        self.passes.discard(inboxes[0].exchange.name)
        return results

    def kept_documents(self, blocks: range) -> int:
        return int(self.documents[blocks, KEPT].sum())

    def kept_tokens(self, blocks: range) -> int:
        return int(self.tokens[blocks, KEPT].sum())

    def why_removed(self, blocks: range) -> str:
        """Count these blocks' removed documents by reason, for an error message."""
        counts = zip(self.workspace.reasons, self.documents[blocks].sum(axis=0), strict=True)
        removed = [f"{count:,} {reason}" for reason, count in counts if count and reason != "kept"]
        return ", ".join(removed) or "there was none"


def _judge(
    workspace: Workspace,
    function: Callable[..., Any],
    old: Table,
    new: Table,
    number: int,
    *items: Any,
) -> list[Any]:
    """Write a block's new rows. Return its counts by verdict, and the function's result."""
    block = Block(workspace, old, number)
    result = function(block, *items)
    new.write(number, block.rows)
    verdicts, count = block.rows["verdict"], len(workspace.reasons)
    documents = np.bincount(verdicts, minlength=count)
    tokens = np.bincount(verdicts, output_lengths(block.rows), minlength=count).astype(np.int64)
    return [[documents.tolist(), tokens.tolist()], result]


def _send(
    workspace: Workspace, function: Sender, table: Table, number: int, exchange: Exchange
) -> list[str]:
    return exchange.send(number, function(Block(workspace, table, number), exchange))


def _send_back(
    workspace: Workspace, function: Finder, inbox: Inbox, exchange: Exchange
) -> list[str]:
    def addressed(rows: np.ndarray) -> RowChunk:
        rows["partition"] = block_of(rows["id"])
        return RowChunk(rows)

    return exchange.send(inbox.partition, map(addressed, function(workspace, inbox)))


def _list_documents(block: Block) -> None:
    """Make a row for each document that begins in a block, and check its token ids."""
    reader, positions = block.split.reader, block.workspace.positions_of(block.number)
    found = [np.zeros(0, ROW)]
    for span in reader.spans(positions.start, positions.stop):
        check_ids(reader.shards, span.position, span.tokens, block.workspace.corpus.vocabulary)
        rows = np.zeros(len(span.starts), ROW)
        rows["start"] = span.position + span.starts
        rows["length"] = span.stops - span.starts
        rows["origin"] = reader.shards.origins_at(span.edges)
        rows["origin"]["file"] = block.split.origin_files[rows["origin"]["file"]]
        found.append(rows)
    block.rows = np.concatenate(found)
