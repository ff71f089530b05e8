"""Adds keys to an export's config files, so that transformers 4.57 reads them as 5 does."""

from typing import Any

from shardmill.model.hf.base import PLAIN_TOKENIZER, bos_template

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_GEMMA3 = {"sliding_rope_theta": "rope_local_base_freq"}
# For each model_type, the keys that 4.57 knows by another name. Without that name, it would
# silently use a default.
_OLDER_NAMES = {
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _GEMMA3,
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "modernbert-decoder": {
        "rope_theta": "global_rope_theta",
        "sliding_rope_theta": "local_rope_theta",
    },
    "qwen3_moe": {"num_local_experts": "num_experts"},
}


def config_for_both(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json that has each setting under the keys of both versions."""
    config = dict(config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config_for_both(config["text_config"])
    rope, sliding = _older_rope(config)
    config |= rope
    values = config | sliding
    for name, older in _OLDER_NAMES.get(config.get("model_type", ""), {}).items():
        if name in values and (rope or older not in config):
            config[older] = values[name]
    return config


def _older_rope(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Translate `rope_parameters` into the top-level keys that 4.57 reads.

    The second dict holds the RoPE base of sliding-window layers, whose key depends on the class.
    """
    if not (given := config.get("rope_parameters")):
        return {}, {}
    sliding_theta = (given.get("sliding_attention") or {}).get("rope_theta")
    scaling = dict(config.get("rope_scaling") or given.get("full_attention") or given)
    if any(isinstance(value, dict) for value in scaling.values()):  # no class of 4.57 has this form
        return {}, {}
    # transformers 5 prefers the top-level value, so give 4.57 that one too.
    if config.get(_ORIGINAL_CONTEXT) and _ORIGINAL_CONTEXT in scaling:
        scaling[_ORIGINAL_CONTEXT] = config[_ORIGINAL_CONTEXT]
    shared = ("rope_theta", "partial_rotary_factor")
    keys = {name: scaling.pop(name) for name in shared if name in scaling}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if config.get("model_type") == "phi3" and kind == "longrope":  # Phi-3 refuses any other key
        scaling = {"type": kind} | {key: scaling[key] for key in ("short_factor", "long_factor")}
    keys["rope_scaling"] = None if kind == "default" else scaling
    return keys, {"sliding_rope_theta": sliding_theta} if sliding_theta else {}


def tokenizer_config_for_both(config: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    """Return a tokenizer_config.json that suits both versions. `spec` is its tokenizer.json."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = PLAIN_TOKENIZER
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if by_role := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = by_role
    # By default 4.57 adds token_type_ids, which `generate` refuses.
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    # 4.57 overwrites these parts of tokenizer.json with its class's defaults.
    if (spec.get("pre_tokenizer") or {}).get("add_prefix_space"):
        config.setdefault("add_prefix_space", True)
    if template := bos_template(spec.get("post_processor")):
        config.setdefault("add_bos_token", "SpecialToken" in template["single"][0])
        config.setdefault("add_eos_token", "SpecialToken" in template["single"][-1])
    return config
