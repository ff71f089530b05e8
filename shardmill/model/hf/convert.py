"""Turns a model into the config.json and the tensors that transformers expects."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.model.any_model import is_transformers
from shardmill.model.gpt import GPT
from shardmill.model.hf.architectures import ARCHITECTURES, Weights
from shardmill.model.hf.base import Base
from shardmill.model.hf.transformers_class import as_stored
from shardmill.model.plus import PlusGPT
from shardmill.model.weights import empty_gpt, is_unmodified_gpt


def to_transformers(model: Any, base: Base | None) -> tuple[dict[str, Any], Weights]:
    """Return the contents of config.json and the weights. Keys and names follow the base's."""
    base_shapes = base.shapes if base else {}
    if is_transformers(model):
        config, weights = as_stored(model, base_shapes)
        if base and base.config:
            updated = _update_base_config(base.config, model)
            config = updated | {"architectures": config["architectures"]}
        head = model.get_output_embeddings().weight
        prefix = f"{model.base_model_prefix}."
    else:
        config, weights = _convert_gpt(model, base)
        head = model.head_weight
        prefix = ARCHITECTURES[config["model_type"]].prefix
    return config, _use_base_names(weights, base_shapes, prefix, head)


def _convert_gpt(model: Any, base: Base | None) -> tuple[dict[str, Any], Weights]:
    """Convert our GPT for the class of transformers that fits it, or say why none does."""
    if type(model) is not GPT or not is_unmodified_gpt(model):
        name = f"this {type(model).__name__}"
        if type(model) is PlusGPT:
            name = "speedrun-plus, as it has for speedrun"
        raise ShardmillError(
            f"transformers has no class for {name}. Its state_dict is in the run's newest "
            "checkpoint, as model.safetensors"
        )
    nearest = min(ARCHITECTURES.values(), key=lambda each: len(each.needed_flags(model.config)))
    if flags := nearest.needed_flags(model.config):
        raise ShardmillError(
            "this model fits none of the classes that can be exported. "
            f"The nearest, {nearest.name}, needs a model trained with {' '.join(flags)}"
        )
    shape = replace(model.config, **nearest.extra_parameters)
    # A bias or a norm's weight that only the class has keeps its initial value, and does nothing.
    weights = empty_gpt(shape).state_dict() | model.state_dict()
    if unknown := nearest.unknown_weights(weights):
        raise ShardmillError(f"{nearest.name} has no place for this model's {unknown[0]}")
    if base:
        config = nearest.update_config(base.config, shape)
    else:  # NanoChat's default pad id of 1 would freeze that token's embedding
        config = nearest.write_config(shape) | {"pad_token_id": None}
    config |= {"architectures": [nearest.name], "model_type": nearest.model_type}
    return config, nearest.export_weights(weights, shape)


def _update_base_config(config: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return the base's config.json, with the values that loading or training may have changed."""
    changes = {"vocab_size": model.config.get_text_config().vocab_size}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    # transformers 5 leaves a head untied if it differs from the embedding. 4.57 obeys the config.
    if not is_tied and getattr(model.config, "tie_word_embeddings", False):
        changes["tie_word_embeddings"] = False
        config = config | {"tie_word_embeddings": False}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


def _use_base_names(
    weights: Weights, base_shapes: dict[str, Any], prefix: str, head: Tensor
) -> Weights:
    """Name the weights as the base's files do.

    Those may leave out the prefix, as GPT-2's do, or hold a copy of a tied head, as Qwen3's do.
    """
    renamed = {}
    for name, values in weights.items():
        short_name = name.removeprefix(prefix)
        renamed[short_name if short_name in base_shapes else name] = values
    if "lm_head.weight" in base_shapes and "lm_head.weight" not in renamed:
        renamed["lm_head.weight"] = head.clone()
    return renamed
