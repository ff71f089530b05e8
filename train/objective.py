"""Tokens in, loss out: the module that DDP and FSDP wrap, since the loss uses the head."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from train.device import document_mask
from train.loss import NO_TARGET, head_loss, sample_targets, score_chunk
from train.model import GPT

if TYPE_CHECKING:
    from shardmill.feed import Batch


class Objective(nn.Module):
    def __init__(self, model: GPT, mask_documents: bool = False) -> None:
        super().__init__()
        self.model, self.mask_documents = model, mask_documents
        self._score: Callable[..., Tensor] = score_chunk
        self._compiled = False

    def inputs(self, batch: "Batch") -> tuple[Tensor, ...]:
        """The arguments of `forward` for a batch."""
        if not self.mask_documents:
            return batch.x, batch.y
        # A document that began before its row counts from the start of the row.
        positions = torch.minimum(batch.position, torch.arange(batch.x.shape[1]))
        return batch.x, batch.y, positions.clamp(min=0)

    def forward(
        self, x: Tensor, y: Tensor, positions: Tensor | None = None, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and each token's own.

        With `positions`, each token's place in its document, attention stays inside documents.
        With uniform `draws`, the targets are sampled from the model itself, as Sophia needs.
        """
        mask = None
        if positions is not None:
            flex = self._compiled and x.is_cuda and not self.model.config.dropout
            mask = document_mask(positions, flex)
        hidden = self.model(x, positions, mask)
        if draws is not None:
            y = sample_targets(self.model, hidden, draws).where(y != NO_TARGET, NO_TARGET)
        return head_loss(self.model, hidden, y, self._score)

    def compile_parts(self, backend: str = "inductor") -> None:
        """Compile block by block: all share one graph, and DDP and FSDP overlap between them."""
        for block in self.model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
        self._score = torch.compile(score_chunk, fullgraph=True, backend=backend)
        self._compiled = True
