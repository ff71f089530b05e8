"""Whether a model keeps apart the documents that share a row."""

import inspect

import torch
from torch import nn

from shardmill.model.device import Device
from shardmill.model.gpt import GPT
from shardmill.model.objective import evaluating, logits_function


@torch.no_grad()
def masks_documents(model: nn.Module, device: Device, seq_len: int = 8) -> bool:
    """Try it on a row of two documents, since taking position_ids is no promise to mask by them."""
    if isinstance(model, GPT):
        return True
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    half, ids = seq_len // 2, torch.zeros(1, seq_len, dtype=torch.int64, device=device.torch_device)
    positions = torch.cat([torch.arange(half), torch.arange(seq_len - half)])[None].to(ids)
    with evaluating(model):
        before = logits_function(model)(ids, positions)[:, half:]
        changed = ids.index_fill(1, positions[0, :half], 1)
        after = logits_function(model)(changed, positions)[:, half:]
    return torch.allclose(before, after, atol=1e-5, rtol=1e-4)
