"""The validation rows of a run that began in format 2 or earlier, which goes on with them.

They are a loader's first rows, as many of each source as its share of the mix calls for.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from shardmill.loader.batch import IGNORE_INDEX, PADDING, Batch
from shardmill.model.objective import ModelBatch
from shardmill.training.data.corpus import Corpus

_SHARE_OF_A_LATECOMER = 0.25  # of --val-tokens, for a source that has no share at first


def val_windows(corpus: Corpus, source: int) -> ModelBatch | None:
    settings, share = corpus.settings, corpus.val_shares[source] or _SHARE_OF_A_LATECOMER
    wanted = math.ceil(share * settings.val_tokens / settings.seq_len)
    names = ("x", "y", "position") if settings.document_mask else ("x", "y")
    with corpus.val_loader(source) as loader:
        rows = list(islice(_without_copies(loader, corpus, source), wanted))
        columns = [[getattr(row, name) for row in rows] for name in names]
    return ModelBatch(*map(torch.cat, columns)) if rows else None


def _without_copies(loader: Any, corpus: Corpus, source: int) -> Iterator[Batch]:
    """A document that has a copy in train loses its targets, and a row with none left goes."""
    if not corpus.has_val_copies(source):
        yield from loader
        return
    for row in loader:
        for number in row.document[row.document != PADDING].unique().tolist():
            if corpus.is_val_copy(source, number):
                row.y[row.document == number] = IGNORE_INDEX
        if (row.y != IGNORE_INDEX).any():
            yield row
