"""A rule is a stage that judges each train document by itself, from its text or its tokens.

To add one, write a file like lengths.py, with its options and its `judge`, and add a row for it to
`STAGES`. The flag, the keyword, the counts, removed.jsonl and the dry run follow from that.
`curate --help` imports the file, so import anything slow, such as NumPy, inside `judge`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from shardmill.ops.curate.stages.base import Stage

if TYPE_CHECKING:
    import numpy as np

    from shardmill.ops.curate.pipeline import Pipeline
    from shardmill.ops.curate.table import Table
    from shardmill.ops.curate.workspace import Workspace
    from shardmill.tokenizer import TokenBatch

Removals = Mapping[str, "Sequence[bool] | np.ndarray"]  # by reason, a flag for each document


@dataclass(frozen=True)
class Documents:
    """A batch of documents for a rule to judge. Tokens and texts are read only if it uses them."""

    lengths: np.ndarray  # in tokens, with the delimiter
    _workspace: Workspace
    _block: int
    _rows: np.ndarray

    @cached_property
    def tokens(self) -> TokenBatch:
        """The documents' tokens, without delimiters. `tokens[n]` is one document's."""
        return self._workspace.read_tokens(self._block, self._rows)

    @cached_property
    def texts(self) -> list[str]:
        return self._workspace.decode(self.tokens).strings()

    def place(self, index: int) -> str:
        """Say where one of the documents is, for an error message."""
        path = self._workspace.split_of(self._block).reader.shards.path
        return f"{path}, document {self._rows['number'][index]}"


class Rule(Stage):
    """A subclass names its `reasons`, and writes `judge`."""

    @abstractmethod
    def judge(self, documents: Documents) -> Removals:
        """Return for each reason which documents to remove. Where several apply, the first counts.

        It runs in the workers, and must always give the same answer for the same document.
        """

    def run(self, pipeline: Pipeline) -> None:
        tasks = [(type(self),)] * len(pipeline.workspace.blocks)
        pipeline.judge(type(self).__name__.lower(), _judge_block, tasks)


def _judge_block(
    workspace: Workspace, table: Table, block: int, rule_type: type[Rule]
) -> tuple[np.ndarray, None]:
    import numpy as np

    from shardmill.ops.curate.table import kept_batches, output_lengths

    rule, rows = workspace.stage(rule_type), table.read(block)
    if block in workspace.train_blocks:
        for indices in kept_batches(rows):
            batch = rows.take(indices)
            removals = rule.judge(Documents(output_lengths(batch), workspace, block, batch))
            for reason, is_removed in reversed(list(removals.items())):
                removed = indices[np.asarray(is_removed, bool)]
                rows["verdict"][removed] = workspace.verdict_of(reason)
    return rows, None
