"""Number the documents, and remove the fragments that cannot stay.

A *fragment* is the tail of a document, with which a split may begin. It has no delimiter, so after
any other document it would read as the end of that one. It can stay only at the very start of the
output's split: in the first source's val, or in its train if the sources are merely merged.
"""

from functools import partial

import numpy as np

from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.workspace import Block
from shardmill.options import Options


class Fragments(Stage):
    """It is always on, and comes first, since the other stages use the documents' numbers."""

    reasons = ("fragment",)
    needs_text = False

    def __init__(self, options: Options, corpus: Corpus) -> None:
        self.is_on = True

    def run(self, pipeline: Pipeline) -> None:
        first_numbers, number = [], 0
        for block, row_count in enumerate(pipeline.document_counts.sum(axis=1).tolist()):
            if pipeline.workspace.positions_of(block).start == 0:
                begins_whole = len(pipeline.workspace.split_of(block).reader.starts(0, 1)) > 0
                number = 0 if begins_whole else -1
            first_numbers.append(number)
            number += row_count
        pipeline.update_table(
            "fragments", partial(_number_rows, pipeline.is_plain_merge), first_numbers
        )


def _number_rows(is_plain_merge: bool, block: Block, first_number: int) -> None:
    block.rows["number"] = first_number + np.arange(len(block.rows))
    keeps_fragment = block.split.source == 0 and (block.split.name == "val" or is_plain_merge)
    if not keeps_fragment:
        block.remove(block.rows["number"] < 0, "fragment")
