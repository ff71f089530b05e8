"""Turns any model into a loss: tokens go in, and the cross-entropy comes out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.loader.batch import IGNORE_INDEX, Batch
from shardmill.model import fused_loss
from shardmill.model.any_model import forward_function
from shardmill.model.device import Device, without_cudnn_attention
from shardmill.model.document_mask import document_mask
from shardmill.model.gpt import GPT
from shardmill.model.router_loss import RouterLoss
from shardmill.model.sampled_softmax import Candidates, sampled_loss


@dataclass(frozen=True)
class ModelBatch:
    """The tensors of a batch that the model needs. It can be split into micro-batches."""

    x: Tensor  # the inputs, (B, T)
    y: Tensor  # the targets, (B, T)
    # Each token's position in its document, (B, T). If given, attention stays inside documents.
    positions: Tensor | None = None
    # Uniform random numbers, (B, T). If given, the targets are sampled from the model's own
    # predictions, which Sophia needs for its estimate of the Hessian.
    draws: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch, mask_documents: bool) -> "ModelBatch":
        """Take the tensors from a loader's batch."""
        # Read `position` only if it is needed, since computing it can mean scanning the shards.
        return cls(batch.x, batch.y, batch.position if mask_documents else None)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice) -> "ModelBatch":
        return ModelBatch(**self.map(lambda tensor: tensor[rows]))

    def map(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Apply `function` to each tensor, and return the results as an `Objective`'s keywords."""
        return {name: function(each) for name, each in vars(self).items() if each is not None}

    def check_vocabulary(self, size: int) -> None:
        """Refuse an id of `size` or more. On a GPU it would fail with an obscure assertion."""
        largest = int(max(self.x.max(), self.y.max()))
        if largest >= size:
            raise ShardmillError(
                f"the data holds id {largest:,}, beyond the model's vocabulary of {size:,}: give "
                f"the {named('tokenizer')} or {named('vocab_size')} that it was made with, or look "
                "for damage with `shardmill verify`"
            )

    def split(self, parts: int, size: int | None = None) -> list["ModelBatch"]:
        """Split into exactly `parts` micro-batches, since all ranks must make as many passes.

        If there are too few rows, rows without targets are added, so that no part is empty. With
        `size`, every part is filled to that many rows, so a compiled model sees only one shape.
        """
        count = parts * size if size else max(parts, len(self))
        rows, missing = self, count - len(self)
        if missing > 0:
            rows = ModelBatch(**self.map(lambda tensor: F.pad(tensor, (0, 0, 0, missing))))
            rows.y[len(self) :] = IGNORE_INDEX
        return [rows[n * count // parts : (n + 1) * count // parts] for n in range(parts)]


class Objective(nn.Module):
    """A model together with its loss. This is the module that DDP and FSDP wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self._is_fused = fused_loss.can_fuse(model)
        self._score: Callable[..., Tensor] = fused_loss.score_in_place
        self._call = forward_function(model)
        self._flex = False  # whether document masks use FlexAttention
        self._router_loss = RouterLoss.of(model)

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        positions: Tensor | None = None,
        draws: Tensor | None = None,
        candidates: Candidates | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss and each token's loss, (B, T), for a `ModelBatch`'s tensors.

        In training, the sum includes the load-balancing loss of a mixture of experts. With
        `candidates`, our GPT returns what `sampled_loss` does.
        """
        if self._is_fused:
            mask = None if positions is None else document_mask(positions, self._flex)
            hidden = self.model.hidden_states(x, positions, mask)  # (B, T, C)
            if candidates is not None:
                return sampled_loss(self.model, hidden, y, candidates)
            if draws is not None:
                y = fused_loss.sample_targets(self.model, hidden, draws).where(y != IGNORE_INDEX, y)
            return fused_loss.head_loss(self.model, hidden, y, self._score)
        logits, output = self._call(x, positions)  # (B, T, V)
        if draws is not None:
            y = fused_loss.sample(logits, draws).where(y != IGNORE_INDEX, y)
        losses = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none").view(y.shape)
        total = losses.sum()
        if self._router_loss and self.training and draws is None:
            total = total + self._router_loss.total(output, y)
        return total, losses.detach()

    def attention_kernels(self) -> AbstractContextManager:
        """Return a context that turns cuDNN's attention off, unless the model is our GPT.

        Our GPT does that itself when it has a dense mask, and any other model may have one. Wrap
        the backward pass in it too, since activation checkpointing calls the model again there.
        """
        return nullcontext() if isinstance(self.model, GPT) else without_cudnn_attention()

    def compile_parts(self, device: Device, undo: ExitStack) -> None:
        """Compile the model and the loss, until `undo` is closed.

        Our GPT is compiled one transformer block at a time. The blocks then share one graph, and
        DDP and FSDP can overlap their communication with the next block's work.
        """
        for name in ("_call", "_score", "_flex"):
            undo.callback(setattr, self, name, getattr(self, name))
        # Train mode, eval mode and each chunk size of the loss need a graph of their own, and
        # passing the limit on graphs is an error.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.optimize_ddp = False  # or it would split graphs at DDP's buckets
        if not self._is_fused:
            self._call = torch.compile(self._call, dynamic=False)
            return
        for block in self.model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
            undo.callback(delattr, block, "forward")
        score = fused_loss.score_in_one_kernel if device.is_cuda else fused_loss.score_in_place
        self._score = torch.compile(score, fullgraph=True, dynamic=False)
        # FlexAttention supports neither dropout nor heads smaller than 16.
        config = self.model.config
        self._flex = device.has_flex_attention and not config.dropout and config.head_dim >= 16
