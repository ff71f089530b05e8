"""Scores a held-out set in bits per byte.

Each document is read by itself, after the delimiter. So a score does not depend on the documents'
order, or on how the model's training packed its rows.
"""

import math
from collections.abc import Iterable, Iterator

from torch import nn

from shardmill.console import Progress
from shardmill.evals.loss import held_out_loss
from shardmill.evals.rows import Row, group_rows, rows_of_document, stack
from shardmill.evals.val_sets import ValSet
from shardmill.model.device import Device
from shardmill.model.objective import Objective
from shardmill.tokenizer import Tokenizer, load_tokenizer

RowGroup = tuple[list[Row], int]  # the rows of one forward pass, and their padded width


class TokenizedValSet:
    """A set's rows of up to `seq_len` targets, the longest first."""

    def __init__(
        self, val_set: ValSet, tokenizer: Tokenizer, seq_len: int, allow_lossy: bool
    ) -> None:
        self.size, self.checksum = val_set.size, val_set.checksum
        self.description = val_set.describe()
        # A tokenizer that drops text would not be charged for it, so encoding refuses one.
        self._tokenizer = load_tokenizer(tokenizer, allow_lossy=allow_lossy)
        documents = self._tokenizer.encode_documents(val_set.texts)
        rows = (rows_of_document(documents[n], seq_len) for n in range(len(documents)))
        self._rows = sorted((row for own in rows for row in own), key=lambda row: -len(row.x))

    def groups(self, batch_tokens: int) -> list[RowGroup]:
        return list(group_rows(self._rows, batch_tokens))

    def score(self, objective: Objective, groups: Iterable[RowGroup], device: Device) -> float:
        """Return what these groups add to the bits per byte, so that ranks can add theirs up."""
        batches = (stack(rows, width, mask_documents=False) for rows, width in groups)
        tokenizer = self._tokenizer
        score = held_out_loss(objective, batches, device, tokenizer, tokenizer.delimiter)
        return score.text_nats / self.size / math.log(2)

    def score_whole(self, name: str, model: nn.Module, batch_tokens: int, device: Device) -> float:
        """Score the whole set in this process, with a progress bar."""

        def groups() -> Iterator[RowGroup]:
            with Progress(name, len(self._rows), "rows") as progress:
                for rows, width in self.groups(batch_tokens):
                    yield rows, width
                    progress.advance(len(rows))

        return self.score(Objective(model), groups(), device)
