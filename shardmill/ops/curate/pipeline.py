"""The driver's side of a curation: it runs the stages in turn, and counts their verdicts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmill.jobs.passes.runner import Passes
from shardmill.ops.curate.table import KEPT, ROW, Table, output_lengths
from shardmill.ops.curate.workspace import Workspace
from shardmill.ops.from_shards import check_ids

Judge = Callable[..., tuple[np.ndarray, Any]]


class Pipeline:
    """Holds the latest table and its counts, and what the stages add to the output."""

    def __init__(self, passes: Passes, workspace: Workspace, *, shuffles: bool) -> None:
        self.passes, self.workspace = passes, workspace
        # In a plain merge, the user asked only to put the sources one after another.
        self.is_plain_merge = not shuffles and not any(stage.settings for stage in workspace.stages)
        self.table = Table(workspace.scratch, "none")
        # How many documents, and how many tokens, have each verdict in each block.
        self.documents = np.zeros((len(workspace.blocks), len(workspace.reasons)), np.int64)
        self.tokens = np.zeros_like(self.documents)
        self.counts: dict[str, Any] = {}  # a stage's own counts, for the manifest
        self.reports: dict[str, list[str]] = {}  # a stage's own reports, as lists of scratch files

    def run_stages(self) -> None:
        """Make the first table, in which every document is kept, and run each stage on it."""
        for stage in self.workspace.stages:
            stage.check(self)
        self.judge("index", _list_documents, [()] * len(self.workspace.blocks))
        for stage in self.workspace.stages:
            stage.run(self)

    def judge(self, name: str, function: Judge, tasks: Sequence[tuple]) -> list[Any]:
        """Run a pass that replaces the table with a new one. `tasks` has a tuple for each block.

        A worker calls `function(workspace, table, block, *task)`, which returns the block's new
        rows and one more result, such as a count. This method returns those results.
        """
        old, new = self.table, Table(self.workspace.scratch, name)
        calls = [(function, old, new, block, task) for block, task in enumerate(tasks)]
        counts, results = zip(*self.passes.run(name, _judge_block, calls), strict=True)
        self.passes.discard(old.folder)
        self.table = new
        self.documents, self.tokens = np.array(counts).transpose(1, 0, 2)
        return list(results)

    def kept_documents(self, blocks: range) -> int:
        return int(self.documents[blocks.start : blocks.stop, KEPT].sum())

    def kept_tokens(self, blocks: range) -> int:
        return int(self.tokens[blocks.start : blocks.stop, KEPT].sum())

    def why_removed(self, blocks: range) -> str:
        """Count these blocks' removed documents by reason, for an error message."""
        counts = self.documents[blocks.start : blocks.stop].sum(axis=0).tolist()
        removed = [
            f"{counts[verdict]:,} {reason}"
            for verdict, reason in enumerate(self.workspace.reasons)
            if verdict != KEPT and counts[verdict]
        ]
        return ", ".join(removed) or "there was none"


def _judge_block(
    workspace: Workspace, function: Judge, old: Table, new: Table, block: int, task: tuple
) -> list[Any]:
    """Write a block's new rows. Return its counts by verdict, and the function's other result."""
    rows, result = function(workspace, old, block, *task)
    new.write(block, rows)
    verdicts, count = rows["verdict"], len(workspace.reasons)
    documents = np.bincount(verdicts, minlength=count)
    tokens = np.bincount(verdicts, output_lengths(rows), minlength=count).astype(np.int64)
    return [[documents.tolist(), tokens.tolist()], result]


def _list_documents(workspace: Workspace, _: Table, block: int) -> tuple[np.ndarray, None]:
    """Make a row for each document that begins in a block, and check its token ids."""
    split, positions = workspace.split_of(block), workspace.positions_of(block)
    shards, found = split.reader.shards, [np.zeros(0, ROW)]
    for span in split.reader.spans(positions.start, positions.stop):
        check_ids(shards, span.position, span.tokens, workspace.vocabulary)
        origins = shards.origins_at(span.edges)
        origins["file"] = split.origin_files[origins["file"]]
        rows = np.zeros(len(span.starts), ROW)
        rows["start"] = span.position + span.starts
        rows["length"] = span.stops - span.starts
        rows["origin"] = origins
        found.append(rows)
    return np.concatenate(found), None
