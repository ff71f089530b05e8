"""The validation rows of an older run, which has `Legacy.validates_on_loader_rows`.

They are a loader's first rows, as many of each source as its share of the mix calls for. Other
runs validate on `val_text.py`'s text.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from shardmill.loader.batch import IGNORE_INDEX, PADDING, Batch
from shardmill.model.objective import ModelBatch
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.val_copies import CopySearch

_SHARE_OF_A_LATE_SOURCE = 0.25  # of --val-tokens, for a source that has no share at first


def val_windows(
    corpus: Corpus, source: int, share: float, val_tokens: int, copies: CopySearch | None
) -> ModelBatch | None:
    assert corpus.rows is not None
    wanted = math.ceil((share or _SHARE_OF_A_LATE_SOURCE) * val_tokens / corpus.rows.seq_len)
    names = ("x", "y", "position") if corpus.rows.document_mask else ("x", "y")
    with corpus.val_loader(source) as loader:
        rows = list(islice(_without_copies(loader, source, copies), wanted))
        columns = [[getattr(row, name) for row in rows] for name in names]
    return ModelBatch(*map(torch.cat, columns)) if rows else None


def _without_copies(loader: Any, source: int, copies: CopySearch | None) -> Iterator[Batch]:
    """Mask the targets of each document that is in train too, and drop rows with none left."""
    if copies is None or not copies.has_copies(source):
        yield from loader
        return
    for row in loader:
        for number in row.document[row.document != PADDING].unique().tolist():
            if copies.is_copy(source, number):
                row.y[row.document == number] = IGNORE_INDEX
        if (row.y != IGNORE_INDEX).any():
            yield row
