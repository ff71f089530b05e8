"""What removed.jsonl says of an exact or near duplicate: the document it copies."""

from typing import Any

import numpy as np

from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.table import block_of
from shardmill.ops.curate.workspace import Block


class DuplicateStage(Stage):
    """A stage that removes copies. A removed row's `match` is the id of the document it copies."""

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        ids, inverse = np.unique(rows["match"], return_inverse=True)
        places = list(block.workspace.places(block_of(ids), block.table.pick(ids)))
        return [
            {"similarity": round(similarity, 4), "match": places[index]}
            for similarity, index in zip(rows["value"].tolist(), inverse.tolist(), strict=True)
        ]
