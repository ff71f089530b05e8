"""What a model costs in parameters, arithmetic and memory."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig
from shardmill.model.device import Device, tokens_per_chunk
from shardmill.model.fused_loss import can_fuse
from shardmill.model.objective import evaluating, logits_function
from shardmill.model.transformers_class import layers_of
from shardmill.model.weights import empty_gpt
from shardmill.training.config import Settings


@dataclass(frozen=True)
class Costs:
    vocab_size: int
    width: int
    parameters: int
    hidden_parameters: int  # outside the embeddings and the head
    flops_per_token: int  # forward and backward
    head_bytes: int  # what the fused loss needs, whatever the batch
    # Activations in eager mode, without and with checkpointing. Compiled code keeps less.
    bytes_per_token: tuple[int, int]
    frozen_parameters: int = 0

    def state_bytes(self, optimizer: str) -> int:
        """Weights, gradients and two moments in fp32. Muon keeps only one moment."""
        trained = self.parameters - self.frozen_parameters
        spared = min(self.hidden_parameters, trained) if optimizer == "muon" else 0
        return 4 * (self.parameters + 3 * trained - spared)


def costs_of_config(config: GPTConfig, seq_len: int, device: Device) -> Costs:
    """Worked out without allocating the model. FLOPs are counted as in the PaLM paper."""
    model = empty_gpt(config, "meta")
    vocab_size, width, layers = config.vocab_size, config.width, config.layers
    tables = [module for module in model.blocks.modules() if isinstance(module, nn.Embedding)]
    hidden = _count(model.blocks) - sum(map(_count, tables))
    attention = config.heads * config.head_dim
    inner = 2 * width + 6 * attention + 3 * config.mlp_dim
    layer_bytes = 16 * width + inner * device.dtype.itemsize
    chunk = tokens_per_chunk(device.torch_device, vocab_size, width)
    return Costs(
        vocab_size,
        width,
        parameters=_count(model),
        hidden_parameters=hidden,
        flops_per_token=6 * (hidden + vocab_size * width) + 12 * layers * attention * seq_len,
        head_bytes=12 * vocab_size * (chunk + width),
        bytes_per_token=((layers + 1) * layer_bytes, layers * 4 * width + 2 * layer_bytes),
    )


def costs_of_module(model: nn.Module, settings: Settings, device: Device) -> Costs:
    """Measured on one row, which also shows that the module can be trained as asked."""
    seq_len, kept = settings.seq_len, dict[int, int]()

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        alive.append(tensor.detach())  # or its address could be used again

    alive: list[Tensor] = []
    ids = torch.zeros(1, seq_len, dtype=torch.int64, device=device.torch_device)
    with evaluating(model):
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: ids), device.autocast():
                vocab_size = logits_function(model)(ids).shape[-1]
        except (RuntimeError, IndexError, AssertionError) as error:
            error.add_note(f"shardmill gave the model a row of {seq_len} tokens: seq_len sets that")
            raise
        if settings.document_mask:
            _check_documents_are_apart(model, ids)
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    width = tables[0].embedding_dim if tables else 768
    outer = {p for p in model.parameters() if vocab_size in p.shape} | {t.weight for t in tables}
    hidden = _count(model) - sum(parameter.numel() for parameter in outer)
    inner, logits = sum(kept.values()) // seq_len, 0 if can_fuse(model) else 12 * vocab_size
    layers = max(len(layers_of(model)), 1)
    per_token = inner + logits, min(inner, 4 * width * layers + 2 * inner // layers) + logits
    flops = 6 * (hidden + vocab_size * width)
    frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    return Costs(vocab_size, width, _count(model), hidden, flops, 0, per_token, frozen)


def _check_documents_are_apart(model: nn.Module, ids: Tensor) -> None:
    """Taking position_ids is no promise to mask by them."""
    half = ids.shape[1] // 2
    positions = torch.cat([torch.arange(half), torch.arange(ids.shape[1] - half)])[None].to(ids)
    with torch.no_grad():
        before = logits_function(model)(ids, positions)[:, half:]
        changed = ids.index_fill(1, positions[0, :half], 1)
        after = logits_function(model)(changed, positions)[:, half:]
    if not torch.allclose(before, after, atol=1e-5, rtol=1e-4):
        raise ShardmillError(
            f"this {type(model).__name__} looks into the document before, though position_ids "
            "restart at 0: mask by them in its forward, or drop --document-mask"
        )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
