"""Number the documents, and remove the fragments that cannot stay.

A *fragment* is the tail of a document, with which a split may begin. It has no delimiter, so after
any other document it would read as the end of that one. It can stay only at the very start of the
output's split: in the first source's val, or in its train if the sources are merely merged.
"""

import numpy as np

from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.table import Table
from shardmill.ops.curate.workspace import Workspace
from shardmill.options import Options

_REASON = "fragment"


class Fragments(Stage):
    """It is always on, and comes first, since the other stages use the documents' numbers."""

    reasons = (_REASON,)
    needs_text = False

    def __init__(self, options: Options, corpus: Corpus) -> None:
        self.is_on = True

    def run(self, pipeline: Pipeline) -> None:
        workspace, tasks, first_number = pipeline.workspace, [], 0
        for block, row_count in enumerate(pipeline.documents.sum(axis=1).tolist()):
            split = workspace.split_of(block)
            if workspace.positions_of(block).start == 0:
                begins_with_fragment = len(split.reader.starts(0, 1)) == 0
                first_number = -1 if begins_with_fragment else 0
            keeps_fragment = split.source == 0 and (split.name == "val" or pipeline.is_plain_merge)
            tasks.append((first_number, keeps_fragment))
            first_number += row_count
        pipeline.judge("fragments", _number_rows, tasks)


def _number_rows(
    workspace: Workspace, table: Table, block: int, first_number: int, keeps_fragment: bool
) -> tuple[np.ndarray, None]:
    rows = table.read(block)
    rows["number"] = first_number + np.arange(len(rows))
    if not keeps_fragment:
        rows["verdict"][rows["number"] < 0] = workspace.verdict_of(_REASON)
    return rows, None
