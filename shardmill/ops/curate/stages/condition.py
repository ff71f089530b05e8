"""Remove the documents whose columns do not meet `--where`. ops/where.py reads the condition."""

from collections import Counter
from typing import Any

import numpy as np

from shardmill.errors import SettingError, ShardmillError, for_reader
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.stages.options import ConditionOptions
from shardmill.ops.curate.stages.rule import Documents, Removals, Rule
from shardmill.ops.curate.workspace import Block
from shardmill.ops.where import UNKNOWN, Where
from shardmill.shards.shard_set import no_column_message

_NOT_MET, _NO_VALUE = "condition not met", "no value to filter by"
_SHOWN_CHARACTERS = 100  # of a value in removed.jsonl


class Condition(Rule):
    reasons = (_NOT_MET, _NO_VALUE)
    needs_text = False

    def __init__(self, options: ConditionOptions, corpus: Corpus) -> None:
        self.is_on = options.where is not None
        if options.where is not None:
            self._where = Where(options.where)
            self.settings = {"where": options.where}
            self._names = sorted({_column_for(path, corpus) for path in self._where.paths})

    def judge(self, documents: Documents) -> Removals:
        block, tally = documents.block, Counter[str]()
        rows = block.columns(documents.indices, self._names).to_pylist()
        skips = [self._where.rejection(row, tally) for row in rows]
        for number, skip in zip(documents.rows["number"], skips, strict=True):
            if skip and skip.problem:
                place = f"{block.split.reader.shards.path}, document {number}"
                raise ShardmillError(f"{place}: {for_reader(skip.problem)}")
        return {
            _NO_VALUE: [skip is UNKNOWN for skip in skips],
            _NOT_MET: [skip is not None for skip in skips],
        }

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        table = block.workspace.corpus.read_columns(block.split, rows["number"], self._names)
        return [
            {"value": ", ".join(f"{name} = {row[name]!r:.{_SHOWN_CHARACTERS}}" for name in row)}
            for row in table.to_pylist()
        ]


def _column_for(path: tuple[str, ...], corpus: Corpus) -> str:
    """Return the column that holds a field, such as `meta.lang`, or `meta` with `lang` inside."""
    for wanted in (".".join(path), path[0]):
        if name := corpus.column_named(wanted):
            return name
    where = " or ".join(shards.path for shards in corpus.sources)
    message = no_column_message(where, ".".join(path), list(corpus.columns))
    raise SettingError(f"{message}. In a condition, text goes in quotes", "where")
