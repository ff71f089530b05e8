"""Keep the documents with the highest values in a column, up to a share of the tokens.

The first pass gives each document a key that sorts the highest value first. One task then finds the
key at which the share is full. Documents that tie there are taken in a fixed random order, so that
a coarse score does not favour the start of a crawl.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.console import printable
from shardmill.errors import SettingError, named
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.cutoff import Keyed, fill, random_keys
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.stages.options import TopOptions
from shardmill.ops.curate.table import KEPT, Table, output_lengths
from shardmill.ops.curate.workspace import Block, Workspace

if TYPE_CHECKING:
    import pyarrow as pa

_BELOW, _NO_VALUE = "not in the top", "with no value to rank by"
_RANK = np.dtype(
    [("index", "<i8"), ("value", "<f8"), ("key", "<u8"), ("tie", "<u8"), ("length", "<i8")]
)
_BELOW_SIGN = np.uint64((1 << 63) - 1)  # all bits but the highest
_RANKS = "ranks"  # their folder of scratch files, which have a piece for each column
_WELL_SHORT = 0.9  # of the share that was asked for. Below this, the summary says why

_Cutoff = list[int]  # the first key that is not kept whole, and the first tie that is not kept


class Top(Stage):
    """With several columns, a document must be in the top of each.

    A removed row's `match` is the number of the column in which it was not.
    """

    reasons = (_BELOW, _NO_VALUE)
    needs_text = False

    def __init__(self, options: TopOptions, corpus: Corpus) -> None:
        given = sorted((options.top or {}).items())
        self.shares = {_column_to_rank(name, corpus): share for name, share in given}
        self.is_on = bool(self.shares)
        self.settings = {"top": [f"{name}:{share}" for name, share in self.shares.items()]}

    def run(self, pipeline: Pipeline) -> None:
        workspace, passes = pipeline.workspace, pipeline.passes
        passes.run(_RANKS, _write_ranks, [(pipeline.table, n) for n in workspace.train_blocks])
        total = pipeline.kept_tokens(workspace.train_blocks)
        budgets = [int(Fraction(str(share)) * total) for share in self.shares.values()]
        cutoffs = passes.run("top cutoffs", _find_cutoff, list(enumerate(budgets)))
        lowest = pipeline.update_table("top", _judge, [cutoffs] * len(workspace.blocks))
        passes.discard(_RANKS)
        pipeline.counts["top"] = [
            {
                "column": name,
                "lowest": min((each[name] for each in lowest if name in each), default=None),
                "share": pipeline.kept_tokens(workspace.train_blocks) / max(total, 1),
            }
            for name in self.shares
        ]

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        names = list(self.shares)
        return [
            {"column": names[column]} | ({"value": value} if np.isfinite(value) else {})
            for column, value in rows[["match", "value"]].tolist()
        ]

    def summary_lines(self, counts: dict[str, Any]) -> list[str]:
        tops = [top for top in counts.get("top", ()) if top["lowest"] is not None]
        if not tops:
            return []
        lowest = " and ".join(f"{top['column']} >= {top['lowest']:.4g}" for top in tops)
        line = f"the top {tops[0]['share']:.1%} of the tokens have {lowest}"
        wanted, *others = self.shares.values()
        if not others and _BELOW in counts["removed"] and tops[0]["share"] < _WELL_SHORT * wanted:
            line += f". The next best document is too long to fit in {100 * wanted:g}%"
        return [printable(line)]


def _column_to_rank(wanted: str, corpus: Corpus) -> str:
    """Return a column's name as the sources have it. Refuse one whose values have no order."""
    import pyarrow as pa

    if not (name := corpus.column_named(wanted)):
        raise SettingError(corpus.lacks_column(wanted), "top")
    kind = corpus.schema.field(name).type
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    if not any(test(kind) for test in is_number):
        raise SettingError(
            f"{named('top')} needs numbers, and the column {name!r} holds {kind}. "
            f"Choose by it with {named('where')}",
            "top",
        )
    scorers = {shards.columns[name].get("scorer", {}).get("digest") for shards in corpus.sources}
    if len(scorers) > 1:
        raise SettingError(
            f"the sources' columns {name!r} come from different scorers, so they cannot be ranked "
            "together. Score them with the same one, or curate them one at a time",
            "top",
        )
    return name


def _write_ranks(workspace: Workspace, table: Table, number: int) -> None:
    block, names = Block(workspace, table, number), list(workspace.stage(Top).shares)
    indices = np.flatnonzero(block.rows["verdict"] == KEPT)
    rows, columns = block.rows[indices], block.columns(indices, names)
    ranks = np.empty((len(names), len(rows)), _RANK)
    ranks["index"], ranks["length"] = indices, output_lengths(rows)
    ranks["tie"] = random_keys("top", 0, block.split.source, rows["number"])
    ranks["value"] = [column.cast("float64", safe=False).to_numpy() for column in columns]
    ranks["key"] = list(map(_keys, columns))
    workspace.scratch.write(f"{_RANKS}/{number}", *([each] for each in ranks))


def _read_ranks(workspace: Workspace, block: int, column: int) -> np.ndarray:
    return np.frombuffer(workspace.scratch.read(f"{_RANKS}/{block}", column), _RANK)


def _keys(column: "pa.ChunkedArray") -> np.ndarray:
    """Return unsigned keys that sort the highest value first."""
    if column.type == "int64":  # a float would round those above 2**53
        return column.fill_null(0).to_numpy().view(np.uint64) ^ _BELOW_SIGN
    values = column.cast("float64", safe=False).to_numpy() + 0.0  # adding turns -0.0 into 0.0
    bits = values.view(np.uint64)
    return np.where(values < 0, bits, bits ^ _BELOW_SIGN)


def _find_cutoff(workspace: Workspace, column: int, budget: int) -> _Cutoff:
    def with_values() -> Iterator[np.ndarray]:
        for block in workspace.train_blocks:
            ranks = _read_ranks(workspace, block, column)
            yield ranks[~np.isnan(ranks["value"])]

    def by_value() -> Keyed:
        return ((ranks["key"], ranks["length"]) for ranks in with_values())

    def ties() -> Keyed:
        tied = (ranks[ranks["key"] == key] for ranks in with_values())
        return ((ranks["tie"], ranks["length"]) for ranks in tied)

    key, room = fill(by_value, budget)
    tie, unused = fill(ties, room)
    if unused == budget:  # the best document alone is larger than the share, and is still kept
        tie += 1
    return [key, tie]


def _judge(block: Block, cutoffs: list[_Cutoff]) -> dict[str, float]:
    """Remove what lies past a cutoff. Return the lowest finite value kept in each column."""
    lowest = {}
    names = block.workspace.stage(Top).shares if block.split.name == "train" else {}
    for column, name in reversed(list(enumerate(names))):  # so that the first column is named
        ranks, (key, tie) = _read_ranks(block.workspace, block.number, column), cutoffs[column]
        keys, values = ranks["key"], ranks["value"]
        is_below = (keys > key) | ((keys == key) & (ranks["tie"] >= tie))
        for reason, chosen in ((_BELOW, is_below), (_NO_VALUE, np.isnan(values))):
            block.remove(ranks["index"][chosen], reason, match=column, value=values[chosen])
        if len(kept := values[~is_below & np.isfinite(values)]):
            lowest[name] = float(kept.min())
    return lowest
