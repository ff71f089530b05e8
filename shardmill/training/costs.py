"""What a model costs in parameters, arithmetic and memory."""

from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.model.any_model import evaluating, forward_function, masks_documents
from shardmill.model.config import GPTConfig
from shardmill.model.device import Device, tokens_per_chunk
from shardmill.model.fused_loss import can_fuse
from shardmill.model.hf.transformers_class import layers_of
from shardmill.model.sampled_softmax import STRIDE
from shardmill.model.weights import empty_gpt

_COMPILED_SHARE = 0.6  # a compiled model keeps about this share of the activations


@dataclass(frozen=True)
class Costs:
    vocab_size: int
    width: int
    parameters: int
    hidden_parameters: int  # outside the embeddings and the head
    flops_per_token: int  # forward and backward
    bytes_per_token: tuple[int, int]  # activations in eager mode, without and with checkpointing
    chunk_tokens: int  # tokens whose logits the fused loss holds at once; 0 if it is not used
    pass_weight_bytes: int  # the copies of weights and gradients that a pass makes
    frozen_parameters: int = 0

    @property
    def gradient_bytes(self) -> int:
        return 4 * (self.parameters - self.frozen_parameters)

    @property
    def sampled_flops_per_token(self) -> int:
        """With a sampled softmax. This leaves out the ids of the targets, whose number varies."""
        head = self.vocab_size * self.width  # 6 FLOPs a weight to train, and 2 to report the loss
        return self.flops_per_token - 6 * head + (6 + 2) * head // STRIDE

    def state_bytes(self, optimizer: str | None) -> int:
        """Count the weights, the gradients and the optimizer's two moments. Muon has only one."""
        moments = 2 * self.gradient_bytes if optimizer else 0
        if optimizer == "muon":
            moments -= min(4 * self.hidden_parameters, self.gradient_bytes)
        return 4 * self.parameters + self.gradient_bytes + moments

    def pass_bytes(self, tokens: int, checkpointing: bool, compiled: bool) -> int:
        """Estimate what a pass over `tokens` adds to the state."""
        activations = tokens * self.bytes_per_token[checkpointing]
        logits = min(tokens, self.chunk_tokens) * self.vocab_size
        if compiled:  # the loss then works in place, in 16 bits
            return self.pass_weight_bytes + int(_COMPILED_SHARE * activations) + 2 * logits
        return self.pass_weight_bytes + activations + 18 * logits


def costs_of_config(config: GPTConfig, seq_len: int, device: Device) -> Costs:
    """Work out a GPT's costs without allocating it. FLOPs are counted as in the PaLM paper."""
    model = empty_gpt(config, "meta")
    vocab_size, width, layers = config.vocab_size, config.width, config.layers
    tables = [module for module in model.blocks.modules() if isinstance(module, nn.Embedding)]
    hidden = _count(model.blocks) - sum(map(_count, tables))
    attention = config.heads * config.head_dim
    inner = 2 * width + 6 * attention + 3 * config.mlp_dim
    layer_bytes = 16 * width + inner * device.dtype.itemsize
    return Costs(
        vocab_size,
        width,
        parameters=_count(model),
        hidden_parameters=hidden,
        flops_per_token=6 * (hidden + vocab_size * width) + 12 * layers * attention * seq_len,
        bytes_per_token=((layers + 1) * layer_bytes, layers * 4 * width + 2 * layer_bytes),
        chunk_tokens=tokens_per_chunk(device.torch_device, vocab_size, width),
        pass_weight_bytes=_cast_bytes(hidden, device) + 6 * vocab_size * width,
    )


def costs_of_module(model: nn.Module, seq_len: int, document_mask: bool, device: Device) -> Costs:
    """Measure any module's costs on one row, which also shows that it can be trained as asked."""
    sizes: list[int] = []  # of the tensors that the pass saves for the backward
    # Nothing is kept alive, so this row takes less memory than training will.
    seen = WeakSet(parameter.untyped_storage() for parameter in model.parameters())

    def keep(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    ids = torch.zeros(1, seq_len, dtype=torch.int64, device=device.torch_device)
    with evaluating(model):
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: ids), device.autocast():
                positions = torch.arange(seq_len)[None].to(ids) if document_mask else None
                vocab_size = forward_function(model)(ids, positions)[0].shape[-1]
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {device.name} has no memory for one row of {seq_len:,} tokens: lower "
                f"{named('seq_len')}, or choose a smaller model"
            ) from None
        except (RuntimeError, IndexError, AssertionError) as error:
            error.add_note(f"shardmill gave the model a row of {seq_len} tokens: seq_len sets that")
            raise
    if document_mask and not masks_documents(model, device, seq_len):
        raise ShardmillError(
            f"this {type(model).__name__} attends to the previous document, though position_ids "
            f"restart at 0: mask by them in its forward, or drop {named('document_mask')}"
        )
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    width = tables[0].embedding_dim if tables else 768
    outer = {p for p in model.parameters() if vocab_size in p.shape} | {t.weight for t in tables}
    hidden = _count(model) - sum(parameter.numel() for parameter in outer)
    casts = min(_cast_bytes(hidden + vocab_size * width, device), sum(sizes))
    inner = (sum(sizes) - casts) // seq_len
    logits = 0 if can_fuse(model) else 12 * vocab_size
    layers = max(len(layers_of(model)), 1)
    checkpointed = min(inner, 4 * width * layers + 2 * inner // layers)
    return Costs(
        vocab_size,
        width,
        parameters=_count(model),
        hidden_parameters=hidden,
        flops_per_token=6 * (hidden + vocab_size * width),
        bytes_per_token=(inner + logits, checkpointed + logits),
        chunk_tokens=0 if logits else tokens_per_chunk(device.torch_device, vocab_size, width),
        pass_weight_bytes=casts,
        frozen_parameters=sum(p.numel() for p in model.parameters() if not p.requires_grad),
    )


def _cast_bytes(parameters: int, device: Device) -> int:
    """Under autocast, a pass keeps its matrices in 16 bits for the backward."""
    return 0 if device.precision == "fp32" else 2 * parameters


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
