"""The driver's side of a curation: it runs the stages in turn, and counts their verdicts.

A stage that compares documents with each other takes three passes, as in map-reduce:

1. `partition_by_key`: each block emits records, such as its documents' hashes, and those with equal
   keys meet in one partition.
2. `route_to_blocks`: each partition is searched for matches, which go to their documents' blocks.
3. `apply_matches`: each block sets the verdicts of its documents.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.jobs.passes.exchange import Exchange, Inbox, RowChunk
from shardmill.jobs.passes.runner import Passes
from shardmill.ops.curate.table import KEPT, ROW, Table, block_of, output_lengths, unedited
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.ops.from_shards import check_ids

Sender = Callable[..., Iterator[RowChunk]]  # takes a `Block` and an `Exchange` first
Finder = Callable[[Workspace, Inbox], Iterator[np.ndarray]]


class Pipeline:
    """Holds the latest table and its counts, and what the stages add to the output."""

    # How many documents and tokens have each verdict in each block, indexed [block, verdict].
    document_counts: np.ndarray
    token_counts: np.ndarray
    # How many kept documents each edit changed, and the tokens that it cut, indexed [block, edit].
    edited_counts: np.ndarray
    cut_counts: np.ndarray

    def __init__(self, passes: Passes, workspace: Workspace, *, shuffles: bool) -> None:
        self.passes, self.workspace = passes, workspace
        # In a plain merge, the user asked only to put the sources one after another.
        self.is_plain_merge = not shuffles and not any(
            stage.settings for stage in workspace.active_stages
        )
        self.table = Table(workspace.scratch, "tables/none")
        self.counts: dict[str, Any] = {}  # a stage's own counts, for the manifest
        self.reports: dict[str, list[str]] = {}  # a stage's own reports, as lists of scratch files
        self._names = Counter[str]()  # of the passes so far

    def run_stages(self) -> None:
        """Make the first table, in which every document is kept, and run each stage on it."""
        stages = self.workspace.active_stages
        for stage in stages:
            stage.check(self)
        self.update_table("index", _list_documents)
        for number, stage in enumerate(stages):
            for later in stages[number + 1 :]:
                if stage.edit_reason and later.runs_before_edits:
                    later.run(self)
            stage.run(self)
            for earlier in stages[:number]:
                if stage.edit_reason and earlier.runs_after_edits:
                    earlier.run(self)

    def update_table(
        self, name: str, function: Callable[..., Any], *arguments: Sequence[Any]
    ) -> list[Any]:
        """Run a pass that replaces the table with a new one, and return its tasks' results.

        A worker calls `function` with a `Block`. Each of the `arguments` has an item for each
        block, which it gets too. The function changes the block's rows, and may return a count.
        """
        name = self._new_name(name)
        old, new = self.table, Table(self.workspace.scratch, f"tables/{name}")
        by_block = zip(self.workspace.blocks, *arguments, strict=True)
        tasks = [(function, old, new, *items) for items in by_block]
        counts, results = zip(*self.passes.run(name, _update_block, tasks), strict=True)
        self.passes.discard(old.folder)
        self.table = new
        by_kind = [np.array(each, np.int64) for each in zip(*counts, strict=True)]
        self.document_counts, self.token_counts, self.edited_counts, self.cut_counts = by_kind
        return list(results)

    def partition_by_key(
        self,
        name: str,
        function: Sender,
        dtype: np.dtype,
        partitions: int,
        blocks: Iterable[int],
        *arguments: Sequence[Any],
    ) -> list[Inbox]:
        """Run a pass in which `function` yields a block's records. Return them by partition.

        Each of the `arguments` has an item for each of the `blocks`, which `function` gets too.
        """
        name = self._new_name(name)
        exchange = Exchange(self.workspace.scratch, name, dtype, max(partitions, 1))
        by_block = zip(blocks, *arguments, strict=True)
        tasks = [(function, self.table, exchange, *items) for items in by_block]
        return exchange.deliver(self.passes, self.passes.run(name, _partition, tasks))

    def route_to_blocks(
        self, name: str, function: Finder, dtype: np.dtype, inboxes: list[Inbox]
    ) -> list[Inbox]:
        """Run a pass in which `function` yields records with an `id`. Return them by block.

        It reads the `inboxes`, which are then deleted.
        """
        name = self._new_name(name)
        exchange = Exchange(self.workspace.scratch, name, dtype, len(self.workspace.blocks))
        sent = self.passes.run(
            name, _route_to_blocks, [(function, each, exchange) for each in inboxes]
        )
        self.passes.discard(inboxes[0].exchange.name)
        return exchange.deliver(self.passes, sent)

    def apply_matches(
        self, name: str, function: Callable[..., Any], *inboxes: list[Inbox]
    ) -> list[Any]:
        """Judge each block by the matches that were routed to it, and delete the `inboxes`."""
        results = self.update_table(name, function, *inboxes)
        for by_block in inboxes:
            self.passes.discard(by_block[0].exchange.name)
        return results

    def kept_documents(self, blocks: range) -> int:
        return int(self.document_counts[blocks, KEPT].sum())

    def kept_tokens(self, blocks: range) -> int:
        return int(self.token_counts[blocks, KEPT].sum())

    def source_tokens(self, blocks: range) -> int:
        """Return how many tokens these blocks had before any stage ran."""
        return int(self.token_counts[blocks].sum() + self.cut_counts[blocks].sum())

    def why_removed(self, blocks: range) -> str:
        """Count these blocks' removed documents by reason, for an error message."""
        counts = zip(self.workspace.reasons, self.document_counts[blocks].sum(axis=0), strict=True)
        removed = [f"{count:,} {reason}" for reason, count in counts if count and reason != "kept"]
        return ", ".join(removed) or "there was none"

    def _new_name(self, name: str) -> str:
        """Return a name that no pass has yet, since a stage may run again."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} {self._names[name]}"


def _update_block(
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
    return [_counts(block), result]


def _counts(block: Block) -> list[list[int]]:
    """Count a block's documents and tokens by verdict, and then by edit.

    An edit counts only where it is written, which is in a kept train document.
    """
    workspace, verdicts = block.workspace, block.rows["verdict"]
    is_written = (verdicts == KEPT) & (block.split.name == "train")
    rows = np.where(is_written, block.rows, unedited(block.rows))
    count, edits = len(workspace.reasons), range(len(workspace.edit_reasons))
    return [
        np.bincount(verdicts, minlength=count).tolist(),
        np.bincount(verdicts, output_lengths(rows), minlength=count).astype(np.int64).tolist(),
        [int(np.count_nonzero(rows["edits"] & 1 << edit)) for edit in edits],
        [int(rows["cut"][:, edit].sum()) for edit in edits],
    ]


def _partition(
    workspace: Workspace,
    function: Sender,
    table: Table,
    exchange: Exchange,
    number: int,
    *items: Any,
) -> list[str]:
    return exchange.send(number, function(Block(workspace, table, number), exchange, *items))


def _route_to_blocks(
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
        rows["length"] = rows["source_length"] = span.stops - span.starts
        rows["value"] = np.nan
        rows["origin"] = reader.shards.origins_at(span.edges)
        rows["origin"]["file"] = block.split.origin_files[rows["origin"]["file"]]
        found.append(rows)
    block.rows = np.concatenate(found)
