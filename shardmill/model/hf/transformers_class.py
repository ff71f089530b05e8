"""Loads and saves a pretrained model that our GPT cannot match, in its own class of transformers.

This is the only module here that imports transformers, and it does so on first use.
"""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from shardmill.errors import ShardmillError
from shardmill.model.any_model import is_transformers

# With these keys, a config.json can name code on the Hub, which transformers would fetch and run.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map")


def read_config(description: dict[str, Any]) -> Any:
    """Return transformers' config object for the contents of a causal LM's config.json."""
    config = read_any_config(description)
    with using_transformers() as transformers:
        classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or type(config) not in classes:
            raise ShardmillError(f"a {description.get('model_type')} model is not a causal LM")
    return config


def read_any_config(description: dict[str, Any]) -> Any:
    """Return the config object of any class of transformers, without the code that it names."""
    kind = str(description.get("model_type"))
    with using_transformers() as transformers, tempfile.TemporaryDirectory() as folder:
        if kind not in transformers.CONFIG_MAPPING:
            raise ShardmillError(
                f"transformers {transformers.__version__} has no class for its model_type, "
                f"{kind}, and a model's own code is never run"
            )
        Path(folder, "config.json").write_text(json.dumps(without_code(description)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = ""
        return config


def load_class(config: Any, weights: dict[str, Tensor]) -> nn.Module:
    """Build the model with these weights: on the CPU, in fp32 and in eval mode."""
    with using_transformers() as transformers:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()  # the class is a multimodal model's text part
        model = with_weights(model_class, config, weights)
        if _looks_ahead(model):
            raise ShardmillError(
                f"a {config.model_type} model looks ahead, so it is not a causal LM"
            )
    return model


def with_weights(model_class: Any, config: Any, weights: dict[str, Tensor]) -> Any:
    """Build a model in fp32, and refuse weights that leave any part of it untrained."""
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are reported below
    )
    # transformers gives random values to weights that are missing or of the wrong shape.
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ShardmillError(f"{name} should be {list(wanted)}, and is {list(found)}")
    if report["missing_keys"]:
        raise ShardmillError(f"{min(report['missing_keys'])} is missing from its weights")
    return model


def describe_class(model: Any) -> dict[str, Any]:
    """Return the model's config as a dict, from which `read_config` can rebuild it."""
    return json.loads(model.config.to_json_string(use_diff=False))


def generation_settings(model: Any) -> dict[str, Any]:
    """Return the generation config of a pretrained model that the user loaded, or else {}."""
    if not is_transformers(model) or model.name_or_path in ("", "None"):
        return {}
    return json.loads(model.generation_config.to_json_string())


def layers_of(model: Any) -> list[nn.Module]:
    """Return the model's transformer blocks, which FSDP gathers one at a time."""
    kinds = getattr(model, "_no_split_modules", None) or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]


def without_code(value: Any) -> Any:
    """Return a config without the keys that name code to fetch."""
    if not isinstance(value, dict):
        return value
    kept = [key for key in value if not any(word in key for word in _CODE_KEYS)]
    return {key: without_code(value[key]) for key in kept}


@torch.no_grad()
def _looks_ahead(model: nn.Module) -> bool:
    """Whether a later token changes earlier logits. transformers lists even BERT as a causal LM."""
    first, second = model(torch.tensor([[5, 6, 7], [5, 6, 8]])).logits[:, :2]
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())


def as_stored(model: Any, shapes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the model's config.json and weights, with the tensors named as in its base's files.

    `shapes` gives the names and shapes in those files. transformers renames and fuses tensors when
    it loads a model, and undoes that only when the same object is saved. So a second model first
    loads blank tensors of those shapes, and then saves our weights. With no `shapes`, the weights
    get the usual names of the class.
    """
    with tempfile.TemporaryDirectory() as folder:
        with using_transformers(), torch.random.fork_rng(devices=[]):
            model_class, config = type(model), copy.deepcopy(model.config)
            if shapes:
                zero = torch.zeros((), dtype=torch.bfloat16)
                blank = {name: zero.expand(shape) for name, shape in shapes.items()}
                saver = model_class.from_pretrained(
                    None,
                    config=config,
                    state_dict=blank,
                    dtype=zero.dtype,
                    ignore_mismatched_sizes=True,  # --new-vocabulary changes the embedding's size
                )
            else:
                with torch.device("meta"):
                    saver = model_class(config)
            # Saving validates the generation config, which is not needed here, so reset it.
            saver.generation_config = type(saver.generation_config)()
            saver.save_pretrained(folder, state_dict=model.state_dict(), max_shard_size=2**62)
        description = json.loads(Path(folder, "config.json").read_bytes())
        return description, load_file(Path(folder, "model.safetensors"))


def try_auto_tokenizer(folder: Path, texts: list[str]) -> tuple[list[list[int]], dict[str, Any]]:
    """Return the ids that `AutoTokenizer` gives for `texts`, and its special tokens and padding.

    Both are empty if it fails to load, as when its class needs a file other than tokenizer.json.
    """
    with suppress(ShardmillError), using_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        ids = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return ids, {**tokenizer.special_tokens_map, "padding_side": tokenizer.padding_side}
    return [], {}


@contextmanager
def using_transformers() -> Iterator[Any]:
    """Import and yield transformers. Silence its logging, and turn its errors into one line."""
    import transformers

    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (ShardmillError, MemoryError):
        raise
    except Exception as error:  # each class raises errors of its own for a bad config
        cause = " ".join(str(error).split())
        raise ShardmillError(f"transformers gives {type(error).__name__}: {cause}") from None
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
