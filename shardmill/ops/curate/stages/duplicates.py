"""What removed.jsonl says of an exact or near duplicate: the document it copies."""

from typing import Any

import numpy as np

from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.table import block_of
from shardmill.ops.curate.workspace import Block


class DuplicateStage(Stage):
    """A stage that removes copies. A removed row's `match` is the id of the document it copies."""

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        pairs = zip(rows["value"].tolist(), match_places(block, rows), strict=True)
        return [{"similarity": round(value, 4), "match": place} for value, place in pairs]


def match_places(block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
    """Return the place of the document that is each row's `match`."""
    ids, inverse = np.unique(rows["match"], return_inverse=True)
    places = list(block.workspace.places(block_of(ids), block.table.pick(ids)))
    return [places[index] for index in inverse.tolist()]
