"""Any model as a loss: tokens in, cross-entropy out. This is the module that DDP and FSDP wrap."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.loader.batch import IGNORE_INDEX, Batch
from shardmill.model import fused_loss
from shardmill.model.device import Device, document_mask, without_cudnn_attention
from shardmill.model.gpt import GPT
from shardmill.model.hf.router_loss import RouterLoss


@dataclass(frozen=True)
class ModelBatch:
    """What the model needs of a batch, in a form that can be split."""

    x: Tensor  # (B, T)
    y: Tensor  # (B, T)
    # (B, T), each token's position in its document. They keep attention inside documents.
    positions: Tensor | None = None
    # (B, T), uniform. With them, the targets are sampled from the model itself, as Sophia needs.
    draws: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch, mask_documents: bool) -> "ModelBatch":
        # Without the mask, leave positions alone: finding them can mean scanning the shards.
        return cls(batch.x, batch.y, batch.position if mask_documents else None)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice) -> "ModelBatch":
        return ModelBatch(**self.map(lambda tensor: tensor[rows]))

    def map(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """`function` of each tensor, under the name by which an `Objective` takes it."""
        return {name: function(each) for name, each in vars(self).items() if each is not None}

    def check_vocabulary(self, size: int) -> None:
        """On a GPU, an id beyond the embedding would end in an assertion that names nothing."""
        if (largest := int(max(self.x.max(), self.y.max()))) >= size:
            raise ShardmillError(
                f"the data holds id {largest:,}, beyond the model's vocabulary of {size:,}: give "
                f"the {named('tokenizer')} or {named('vocab_size')} that it was made with, or look "
                "for damage with `shardmill verify`"
            )

    def split(self, parts: int, size: int | None = None) -> list["ModelBatch"]:
        """Exactly `parts` micro-batches, since all ranks must make as many passes.

        Rows without targets make up for any that are missing: one to a part, or with `size`, as
        many as give every part that size. A compiled model then never meets a new shape.
        """
        count, rows = parts * size if size else max(parts, len(self)), self
        if count > len(self):
            rows = ModelBatch(
                **self.map(lambda tensor: F.pad(tensor, (0, 0, 0, count - len(self))))
            )
            rows.y[len(self) :] = IGNORE_INDEX
        return [rows[n * count // parts : (n + 1) * count // parts] for n in range(parts)]


class Objective(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self._is_fused = fused_loss.can_fuse(model)
        self._score: Callable[..., Tensor] = fused_loss.score_in_place
        self._call, self._flex = _model_function(model), False
        self._router_loss = RouterLoss.of(model)

    def forward(
        self, x: Tensor, y: Tensor, positions: Tensor | None = None, draws: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and each token's own, (B, T), for the tensors of a `ModelBatch`.

        In training, the sum also holds a mixture of experts' balancing loss.
        """
        if self._is_fused:
            mask = None if positions is None else document_mask(positions, self._flex)
            hidden = self.model.hidden_states(x, positions, mask)  # (B, T, C)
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
        """Hold this over a pass and its backward, in which checkpointing calls the model again.

        Our GPT knows when it has a dense mask, and any other model may have one.
        """
        return nullcontext() if isinstance(self.model, GPT) else without_cudnn_attention()

    def compile_parts(self, device: Device, undo: ExitStack) -> None:
        """A GPT goes block by block: all share one graph, and DDP and FSDP overlap between them."""
        for name in ("_call", "_score", "_flex"):
            undo.callback(setattr, self, name, getattr(self, name))
        # Each mode and each size of the loss's chunks takes a graph, and the limit is fatal.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.optimize_ddp = False  # it would cut a graph anew for DDP's buckets
        if not self._is_fused:
            self._call = torch.compile(self._call, dynamic=False)
            return
        for block in self.model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
            undo.callback(delattr, block, "forward")
        score = fused_loss.score_in_one_kernel if device.is_cuda else fused_loss.score_in_place
        self._score = torch.compile(score, fullgraph=True, dynamic=False)
        config = self.model.config  # FlexAttention has no dropout, and no smaller heads
        self._flex = device.has_flex_attention and not config.dropout and config.head_dim >= 16


def logits_function(model: nn.Module) -> Callable[..., Tensor]:
    """A function from ids, and maybe their positions, to `model`'s logits in fp32, (B, T, V)."""
    call = _model_function(model)
    return lambda ids, positions=None: call(ids, positions)[0]


def _model_function(model: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    """As `logits_function`, but the logits come with all that `model` returned."""
    name, arguments = type(model).__name__, inspect.signature(model.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in arguments else {}

    def call(ids: Tensor, positions: Tensor | None) -> tuple[Tensor, Any]:
        if positions is not None and "position_ids" not in arguments:
            raise ShardmillError(
                f"{named('document_mask')} needs {name}.forward to take position_ids"
            )
        output = model(ids, **fixed, **{} if positions is None else {"position_ids": positions})
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ShardmillError(
                f"{name}.forward must return logits of shape [{len(ids)}, {ids.shape[1]}, "
                f"vocab_size], or something with .logits. It returned {found}"
            )
        return logits.float(), output

    return call


@torch.no_grad()
def logits_at(model: nn.Module, texts: list[list[int]], counts: list[int]) -> Iterator[Tensor]:
    """For each text, the logits after its last `count` tokens, (count, V)."""
    width, device = max(1, *map(len, texts)), next(model.parameters()).device
    # Padding on the right needs no mask, since no token looks ahead.
    ids = torch.tensor([text + [0] * (width - len(text)) for text in texts], device=device)
    with without_cudnn_attention():
        rows = (
            model.hidden_states(ids) if fused_loss.can_fuse(model) else logits_function(model)(ids)
        )
    for text, count, row in zip(texts, counts, rows, strict=True):
        last = row[len(text) - count : len(text)]
        yield model.logits(last) if fused_loss.can_fuse(model) else last


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, which leaves no trace: a resumed run must not depend on what was evaluated."""
    modes = {module: module.training for module in model.modules()}
    with keeping_state(model):
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


@contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """Undo what passes do to the buffers and the extra state that a checkpoint would hold."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in model.modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in buffers:
            buffer.data = values
            setattr(module, name, buffer)
        for module, state in extras:
            module.set_extra_state(state)


def context_of(model: nn.Module | None) -> int | None:
    """The longest input that a model says it can read."""
    if isinstance(model, GPT):
        return model.config.context
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", None) or config
    return max(getattr(config, "max_position_embeddings", None) or 0, 0) or None
