"""Tokens in, loss out: the module that DDP and FSDP wrap, since the loss uses the head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.errors import ShardmillError
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.device import document_mask
from shardmill.model.fused_loss import (
    head_loss,
    sample_targets,
    score_in_one_kernel,
    score_in_place,
)
from shardmill.model.gpt import GPT

if TYPE_CHECKING:
    from shardmill.loader.batch import Batch


@dataclass(frozen=True)
class Rows:
    """What the model needs of a batch, in a form that can be cut."""

    x: Tensor
    y: Tensor
    position: Tensor

    @classmethod
    def of(cls, batch: "Batch", mask_documents: bool) -> "Rows":
        # Without the mask, leave positions alone: finding them can mean scanning the shards.
        return cls(batch.x, batch.y, batch.position if mask_documents else batch.x[:, :0])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(self.x[rows], self.y[rows], self.position[rows])

    def check_vocabulary(self, size: int) -> None:
        """On a card, an id beyond the embedding would end in an assertion that names nothing."""
        if (largest := int(max(self.x.max(), self.y.max()))) >= size:
            raise ShardmillError(
                f"the data holds token {largest:,}, beyond the model's vocabulary of {size:,}: "
                "give the --tokenizer or --vocab-size that it was made with"
            )

    def cut(self, parts: int, size: int | None = None) -> list["Rows"]:
        """Exactly `parts` micro-batches, since all ranks must make as many passes.

        Rows without targets make up for any that are missing: one to a part, or with `size`, as
        many as give every part that size. A compiled model then never meets a new shape.
        """
        rows = self._padded(parts * size if size else max(parts, len(self)))
        return [rows[n * len(rows) // parts : (n + 1) * len(rows) // parts] for n in range(parts)]

    def _padded(self, count: int) -> "Rows":
        if count == len(self):
            return self
        below = (0, 0, 0, count - len(self))
        return Rows(
            F.pad(self.x, below),
            F.pad(self.y, below, value=IGNORE_INDEX),
            F.pad(self.position, below),
        )


class Objective(nn.Module):
    def __init__(self, model: GPT, mask_documents: bool = False) -> None:
        super().__init__()
        self.model, self.mask_documents = model, mask_documents
        self._score: Callable[..., Tensor] = score_in_place
        self._compiled = False

    def inputs(self, batch: "Batch | Rows") -> tuple[Tensor, ...]:
        """The arguments of `forward` for a batch."""
        return (batch.x, batch.y, batch.position) if self.mask_documents else (batch.x, batch.y)

    def forward(
        self, x: Tensor, y: Tensor, positions: Tensor | None = None, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and each token's own.

        With `positions`, each token's place in its document, attention stays inside documents.
        With uniform `draws`, the targets are sampled from the model itself, as Sophia needs.
        """
        mask = None
        if positions is not None:
            config = self.model.config
            has_kernel = not config.dropout and config.head_dim >= 16  # FlexAttention's limits
            mask = document_mask(positions, flex=self._compiled and x.is_cuda and has_kernel)
        hidden = self.model(x, positions, mask)
        if draws is not None:
            y = sample_targets(self.model, hidden, draws).where(y != IGNORE_INDEX, IGNORE_INDEX)
        return head_loss(self.model, hidden, y, self._score)

    def compile_parts(self, for_cuda: bool) -> None:
        """Compile block by block: all share one graph, and DDP and FSDP overlap between them."""
        # Each mode and each size of the loss's chunks takes a graph, and the limit is fatal.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.optimize_ddp = False  # it would cut a block's graph into buckets
        for block in self.model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
        score = score_in_one_kernel if for_cuda else score_in_place
        self._score = torch.compile(score, fullgraph=True, dynamic=False)
        self._compiled = True
