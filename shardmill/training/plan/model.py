"""Chooses the model's shape and the length of a row, which depend on each other."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.model.any_model import context_of, masks_documents
from shardmill.model.config import PRESETS, GPTConfig
from shardmill.model.device import Device
from shardmill.model.hf.load import has_rows_for
from shardmill.model.weights import is_unmodified_gpt
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import ModelConfig, RowsConfig
from shardmill.training.costs import Costs, costs_of_config, costs_of_module
from shardmill.training.data.corpus import Corpus
from shardmill.training.plan.length import power_of_two_below
from shardmill.training.plan.start import StartingModel

_SIZED_BY_DEPTH = ("speedrun", "speedrun-plus")
_HEAD_SIZE, _WIDTH_PER_LAYER = 128, 64  # with --depth
_TOKENS_FOR_THE_LARGE_PRESET = 50e6

_LONGEST_GPU_ROW, _LONGEST_CPU_ROW = 2048, 256  # by default
_LONGEST_GROWN_CONTEXT = 8192  # to which a preset's context grows, to hold long conversations
_ASSUMED_CONTEXT = 1024  # of a module that states none
_ROW_MULTIPLE = 64


def choose_model(
    known: Settings, start: StartingModel, corpus: Corpus, device: Device
) -> tuple[ModelConfig, GPTConfig | None, RowsConfig, Costs]:
    """The shape is None for a module that is not our GPT.

    A preset's model is not allocated, so even the largest can be planned.
    """
    preset = None
    if start.module is None:
        preset = _choose_preset(known, corpus, device)
        shape, rows, costs = _choose_gpt(known, preset, start, corpus, device)
    else:
        shape, rows, costs = _fit_to_module(known, start, start.module, corpus, device)
    _check_vocabulary_size(known, costs.vocab_size, corpus, can_grow=start.module is None)
    return known.section(ModelConfig, model=preset), shape, rows, costs


def _choose_gpt(
    known: Settings, preset: str | None, start: StartingModel, corpus: Corpus, device: Device
) -> tuple[GPTConfig | None, RowsConfig, Costs]:
    if start.checkpoint:
        shape, rows = _change_trained(known, start.checkpoint.shape, corpus, device)
    elif start.init:
        shape, rows = _change_trained(known, start.init.model.config, corpus, device)
    else:
        assert preset is not None
        shape, rows = _change_preset(known, PRESETS[preset], corpus, device)
    _check_context(rows.seq_len, shape.context, can_grow=shape.positions == "rope")
    return shape, rows, costs_of_config(shape, rows.seq_len, device)


def _choose_preset(known: Settings, corpus: Corpus, device: Device) -> str | None:
    if known.depth and (known.init or known.model not in (None, *_SIZED_BY_DEPTH)):
        raise SettingError(
            f"{named('depth')} sizes {' or '.join(_SIZED_BY_DEPTH)}, and not "
            f"{known.init or known.model}: drop one, or give {named('layers')}",
            "depth",
        )
    if known.init:  # its weights have a shape already
        return None
    if known.model:
        return known.model
    if known.depth or (device.is_cuda and corpus.epoch_tokens >= _TOKENS_FOR_THE_LARGE_PRESET):
        return "speedrun"
    return "speedrun-tiny"


def _change_preset(
    known: Settings, preset: GPTConfig, corpus: Corpus, device: Device
) -> tuple[GPTConfig, RowsConfig]:
    """Apply --depth and the given shape. The vocabulary and the context then follow the data."""
    changes = _shape_by_depth(known) | known.shape
    context = changes.get("context", preset.context)
    rows = _choose_rows(known, context, known.context or _LONGEST_GROWN_CONTEXT, corpus, device)
    changes["context"] = known.context or max(context, rows.seq_len)
    changes["vocab_size"] = known.vocab_size or (corpus.tokenizer or preset).vocab_size
    return replace(preset, **changes), rows


def _shape_by_depth(known: Settings) -> dict[str, Any]:
    """Return the shape that --depth stands for. At 12 it is that of `speedrun`."""
    if not known.depth:
        return {}
    width = known.width or math.ceil(_WIDTH_PER_LAYER * known.depth / _HEAD_SIZE) * _HEAD_SIZE
    return {
        "layers": known.depth,
        "width": width,
        "heads": max(width // _HEAD_SIZE, 1),
        "context": min(power_of_two_below(2 * width), _LONGEST_GPU_ROW),
    }


def _change_trained(
    known: Settings, trained: GPTConfig, corpus: Corpus, device: Device
) -> tuple[GPTConfig, RowsConfig]:
    """Trained weights fix all of the shape but dropout, and RoPE's base and range."""
    context = known.context or trained.context
    rows = _choose_rows(known, context, context, corpus, device)
    free = {"dropout", "rope_base"}
    if trained.positions == "rope":
        free.add("context")
    for name, value in known.shape.items():
        own = getattr(trained, name)
        if name not in free and value != own and (value or own):
            raise ShardmillError(
                f"{named(name)} {value} does not fit the weights of {named('init')}, which have "
                f"{own}: leave it out"
            )
    return replace(trained, **known.shape), rows


def _fit_to_module(
    known: Settings, start: StartingModel, module: nn.Module, corpus: Corpus, device: Device
) -> tuple[GPTConfig | None, RowsConfig, Costs]:
    """Choose rows for a model that exists already, and measure what it costs."""
    try:
        module.to(device.torch_device).float()  # 16 bits would round small updates away
    except torch.OutOfMemoryError:
        raise ShardmillError(
            f"the weights of this {type(module).__name__} do not fit on the {device.name} in fp32: "
            "choose a smaller model"
        ) from None
    longest = context_of(module) or _ASSUMED_CONTEXT
    rows = _choose_rows(
        known, longest, longest, corpus, device, can_mask=lambda: masks_documents(module, device)
    )
    shape: Any = module.config if is_unmodified_gpt(module) else None
    if shape and start.checkpoint and start.checkpoint.state.shape not in (None, shape):
        start.checkpoint.refuse(f"its model had another config, {start.checkpoint.shape}")
    _check_context(rows.seq_len, shape.context if shape else context_of(module), can_grow=False)
    if shape:
        return shape, rows, costs_of_config(shape, rows.seq_len, device)
    return None, rows, costs_of_module(module, rows.seq_len, rows.document_mask, device)


def _choose_rows(
    known: Settings,
    context: int,
    longest: int,
    corpus: Corpus,
    device: Device,
    can_mask: Callable[[], bool] = lambda: True,
) -> RowsConfig:
    """`context` is the model's. Conversations may make a row as long as `longest`."""
    usual = min(context, _LONGEST_GPU_ROW if device.is_cuda or known.depth else _LONGEST_CPU_ROW)
    if not corpus.has_mask:
        return known.section(RowsConfig, seq_len=usual, packing="concat", document_mask=False)

    # Each reply is trained with its own question, and with no other conversation in view.
    mask, packing = known.document_mask, "best-fit"
    if mask is None:
        mask = can_mask()
        packing = "best-fit" if mask else "one-per-row"
    least = _ROW_MULTIPLE if (known.packing or packing) == "one-per-row" else usual
    seq_len = known.seq_len or min(max(least, _row_for_conversations(corpus)), longest)
    return known.section(RowsConfig, seq_len=seq_len, packing=packing, document_mask=mask)


def _row_for_conversations(corpus: Corpus) -> int:
    """Return a row length that holds every conversation.

    Above 4,096 tokens, stop once rows crop at most 1% of the replies: a few very long
    conversations would otherwise slow down every step.
    """

    def crops_too_much(seq_len: int) -> bool:
        cropped = corpus.left_out(seq_len).values()
        return any(each.reply_tokens > each.all_reply_tokens / 100 for each in cropped)

    fitting = math.ceil(corpus.longest_conversation() / _ROW_MULTIPLE) * _ROW_MULTIPLE
    row = 4096
    while row < fitting and crops_too_much(row):
        row *= 2
    return min(fitting, row)


def _check_context(seq_len: int, context: int | None, can_grow: bool) -> None:
    if context and seq_len > context:
        advice = f"lower it, or raise {named('context')}" if can_grow else "lower it"
        raise ShardmillError(
            f"{named('seq_len', seq_len)} is beyond the model's context of {context}: {advice}"
        )


def _check_vocabulary_size(known: Settings, size: int, corpus: Corpus, can_grow: bool) -> None:
    if known.vocab_size not in (None, size):
        raise SettingError(
            f"{named('vocab_size')} is not the model's, which is {size:,}", "vocab_size"
        )
    if not corpus.tokenizer or (known.init and has_rows_for(corpus.tokenizer, size)):
        return
    if size < corpus.tokenizer.vocab_size:
        grow = f"raise {named('vocab_size')}" if can_grow else "give it more"
        raise ShardmillError(
            f"the model's {size:,} tokens are fewer than the data's "
            f"{corpus.tokenizer.vocab_size:,}: {grow}, or use `shardmill retokenize`"
        )
