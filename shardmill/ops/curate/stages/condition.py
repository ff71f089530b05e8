"""Remove the documents whose columns do not meet `--where`. ops/where.py reads the condition."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.console import brief
from shardmill.errors import SettingError, ShardmillError, for_reader, named
from shardmill.jobs.job import NoDataset
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.stages.options import ConditionOptions
from shardmill.ops.curate.workspace import Block
from shardmill.ops.where import ABSENT, UNKNOWN, Where, look_up
from shardmill.readers.fields.conversations import parsed_cell
from shardmill.readers.fields.kept import as_text

if TYPE_CHECKING:
    import pyarrow as pa

_NOT_MET, _NO_VALUE = "not meeting the condition", UNKNOWN.reason


class Condition(Stage):
    reasons = (_NOT_MET, _NO_VALUE)
    needs_text = False

    def __init__(self, options: ConditionOptions, corpus: Corpus) -> None:
        self.is_on = options.where is not None
        if options.where is not None:
            self.where = Where(options.where)
            self.settings = {"where": options.where}
            self.columns = sorted({_column_for(path, corpus) for path in self.where.paths})

    def run(self, pipeline: Pipeline) -> None:
        tally = sum(map(Counter, pipeline.update_table("where", _judge)), Counter[str]())
        if tally["rows"] and (unseen := self.where.unseen_fields(tally)):
            raise NoDataset(
                f"no document has the field {unseen[0]!r}, which {named('where')} names"
            )

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        table = block.workspace.corpus.read_columns(block.split, rows["number"], self.columns)
        fields = list(zip(self.where.names, self.where.paths, strict=True))
        return [
            {"value": ", ".join(f"{name} = {_shown(look_up(row, path))}" for name, path in fields)}
            for row in _records(table)
        ]


def _judge(block: Block) -> dict[str, int]:
    """Judge a block of train. Return how many documents it has, and how many have each field."""
    stage, tally = block.workspace.stage(Condition), Counter[str]()
    for indices in block.kept_batches() if block.split.name == "train" else ():
        records = _records(block.columns(indices, stage.columns))
        skips = [stage.where.rejection(record, tally) for record in records]
        for number, skip in zip(block.rows["number"][indices], skips, strict=True):
            if skip and skip.problem:
                place = f"{block.split.reader.shards.path}, document {number}"
                raise ShardmillError(f"{place}: {for_reader(skip.problem)}")
        block.remove(indices[[skip is not None for skip in skips]], _NOT_MET)
        block.remove(indices[[skip is UNKNOWN for skip in skips]], _NO_VALUE)
        tally["rows"] += len(indices)
    return dict(tally)


def _records(table: "pa.Table") -> list[dict[str, Any]]:
    """Return a table's rows, with the lists and dicts that a column of mixed types holds as JSON.

    Left as text, `"a" in tags` would also find the a in ["ab"].
    """
    records = table.to_pylist()
    for name in (field.name for field in table.schema if field.type == "string"):
        for record in records:
            text = record[name]
            if text and text[0] in "[{" and as_text(parsed := parsed_cell(text)) == text:
                record[name] = parsed
    return records


def _shown(value: Any) -> str:
    if value is None or value is ABSENT:
        return "null"
    return repr(brief(value)) if isinstance(value, str) else brief(as_text(value))


def _column_for(path: tuple[str, ...], corpus: Corpus) -> str:
    """Return the column that holds a field, such as `meta.lang`, or `meta` with `lang` inside."""
    field = ".".join(path)
    if name := corpus.column_named(field) or corpus.column_named(path[0]):
        return name
    raise SettingError(
        f"{corpus.lacks_column(field)}. In a condition, text goes in quotes", "where"
    )
