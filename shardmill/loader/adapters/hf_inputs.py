"""Turn a batch into the arguments of a transformers model, and check that the model uses them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from shardmill.errors import SettingError
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment

_PROBE_LENGTH = 4  # tokens in each of the probe's two documents


def model_inputs(batch: Batch) -> dict[str, Any]:
    return {
        "input_ids": batch.x,
        "shift_labels": batch.y,
        # A model computes no loss without `labels`. Their column 0 is never used as a target. We
        # roll the last target into it, so that a Trainer that counts labels gets the right count.
        "labels": batch.y.roll(1, dims=1),
        # Positions keep documents apart, but only with no attention_mask and no cache.
        "position_ids": batch.position,
        "use_cache": False,
        # Flash attention needs these, because it reads positions only in a batch of one row.
        "cu_seq_lens_q": batch.cu_seqlens,
        "cu_seq_lens_k": batch.cu_seqlens,
        "max_length_q": batch.max_seqlen,
        "max_length_k": batch.max_seqlen,
    }


def check_model(
    model: torch.nn.Module, name: str, device: torch.device, is_mixed_precision: bool
) -> bool:
    """Refuse a model with a wrong loss, and return whether it keeps packed documents apart.

    This runs the model on two short rows, because a model silently drops unknown arguments.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            batch = _probe().to(device)
            one = torch.ones((), device=device)
            output = model(**model_inputs(batch), num_items_in_batch=one, return_dict=True)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    if (logits := output.get("logits")) is None:  # a fused loss returns no logits to check
        return True
    is_half = is_mixed_precision or logits.dtype != torch.float32
    logits = logits.float()
    expected = F.cross_entropy(logits.flatten(0, 1), batch.y.flatten(), reduction="sum")
    # The comparison is loose, because a mixture of experts adds a loss of its own.
    if not output["loss"] > 0.75 * expected and expected.isfinite():
        raise SettingError(
            f"the loss of {name} ignores shift_labels or num_items_in_batch: use a causal language "
            "model that passes its **kwargs on to its loss_function"
        )
    # The rows differ only in their first document, so the second one's logits should agree.
    difference = (logits[0] - logits[1]).abs().mean(1)
    in_first, in_second = difference.view(2, _PROBE_LENGTH).amax(1)
    tolerance = 0.05 if is_half else 0.001
    return not in_second > in_first * tolerance


def _probe() -> Batch:
    """Return two rows that differ only in the first of their two documents.

    Only the last token has a target, which a model that shifts the labels itself would lose.
    """
    x = np.arange(3, 3 + 2 * _PROBE_LENGTH, dtype=np.int64)[None].repeat(2, axis=0)
    x[1, :_PROBE_LENGTH] += 2 * _PROBE_LENGTH
    y = np.full_like(x, IGNORE_INDEX)
    y[:, -1] = 1
    row = [Segment(_PROBE_LENGTH, document, 0) for document in range(2)]
    return Batch(x, y, [0, 0], [0, 1], lambda: [row, row])
