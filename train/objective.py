"""Tokens in, loss out: the module that DDP and FSDP wrap, since the loss uses the head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError
from shardmill.feed.batch import NO_LOSS
from train.device import document_mask
from train.loss import head_loss, sample_targets, score_chunk
from train.model import GPT

if TYPE_CHECKING:
    from shardmill.feed.batch import Batch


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

    def cut(self, parts: int) -> list["Rows"]:
        """Exactly `parts` micro-batches, since all ranks must make as many passes.

        Where there are too few rows, the last ones hold a row without targets.
        """
        used = min(parts, len(self))
        cuts = [self[n * len(self) // used : (n + 1) * len(self) // used] for n in range(used)]
        x, y, position = (t.new_zeros(1, t.shape[1]) for t in (self.x, self.y, self.position))
        return cuts + [Rows(x, y + NO_LOSS, position)] * (parts - used)


class Objective(nn.Module):
    def __init__(self, model: GPT, mask_documents: bool = False) -> None:
        super().__init__()
        self.model, self.mask_documents = model, mask_documents
        self._score: Callable[..., Tensor] = score_chunk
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
            y = sample_targets(self.model, hidden, draws).where(y != NO_LOSS, NO_LOSS)
        return head_loss(self.model, hidden, y, self._score)

    def compile_parts(self) -> None:
        """Compile block by block: all share one graph, and DDP and FSDP overlap between them."""
        # Training, validation and odd-sized batches each take a graph, and the limit is fatal.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.optimize_ddp = False  # it would cut a block's graph into buckets
        for block in self.model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True)
        self._score = torch.compile(score_chunk, fullgraph=True)
        self._compiled = True
