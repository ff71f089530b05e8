"""What removed.jsonl and a dry run say of an exact or near duplicate: the document it copies."""

from typing import Any

import numpy as np

from shardmill.ops.curate.stages.base import Match, Stage
from shardmill.ops.curate.table import block_of
from shardmill.ops.curate.workspace import Block, place_name


class DuplicateStage(Stage):
    """A stage that removes copies. A removed row's `match` is the id of the document it copies."""

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        ids, inverse = np.unique(rows["match"], return_inverse=True)
        places = list(block.workspace.places(block_of(ids), block.table.pick(ids)))
        return [
            {"similarity": round(similarity, 4), "match": places[index]}
            for similarity, index in zip(rows["value"].tolist(), inverse.tolist(), strict=True)
        ]

    def match(self, block: Block, row: np.ndarray, line: dict[str, Any], text: str) -> Match:
        split = block.workspace.split_of(block_of(row["match"].item()))
        (original,) = block.workspace.read_texts(split, block.table.pick(row["match"])).strings()
        return Match(place_name(line["match"]), original)
