"""Our GPT in the terms of transformers' classes: config.json and weight names, both ways."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig

Weights = dict[str, Tensor]

_ACTIVATIONS = {"gelu": "gelu_new", "relu2": "relu2", "swiglu": "silu"}
_SAME_AS_GELU_NEW = ("gelu_pytorch_tanh", "gelu_fast")
_ROPE_SCALING = (
    "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
)  # fmt: skip


class Architecture(ABC):
    """One of transformers' classes."""

    name: ClassVar[str]
    model_type: ClassVar[str]
    prefix: ClassVar[str]  # of every weight but the head's
    fixed: ClassVar[dict[str, Any]]  # our options that the class gives no choice about
    modules: ClassVar[dict[str, str]]  # our names for modules, and the class's; {} is the layer

    @abstractmethod
    def read_config(self, given: dict[str, Any]) -> GPTConfig:
        """The shape that a config.json describes. A key left out has transformers' default."""

    @abstractmethod
    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        """The keys of config.json that describe the shape."""

    def obstacles(self, config: GPTConfig) -> list[str]:
        """What the class needs and `config` lacks, as flags of the trainer."""
        return [
            _as_flag(option, value)
            for option, value in self.fixed.items()
            if getattr(config, option) != value
        ]

    def widen(self, config: GPTConfig) -> GPTConfig:
        """`config` with the parameters that the class has whether they are wanted or not."""
        return config

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        """Whatever is not a parameter, such as a stored causal mask, is left behind."""
        ours = {their: our for our, their in self.modules.items()} | {"lm_head": "head"}
        # A model saved without its head, as GPT-2 was, has no prefix.
        return _renamed({n.removeprefix(self.prefix): w for n, w in theirs.items()}, ours)

    def without_a_name(self, ours: Weights) -> list[str]:
        """Weights that an edit to the GPT added, and that an export would lose."""
        known = {*self.modules, *Llama.modules, "head"}
        modules = {name: re.sub(r"\.\d+\.", ".{}.", name).rpartition(".") for name in ours}
        return [
            n
            for n, (m, _, kind) in modules.items()
            if m not in known or kind not in ("weight", "bias")
        ]

    def export_weights(self, ours: Weights, config: GPTConfig) -> Weights:
        theirs = {our: self.prefix + their for our, their in self.modules.items()}
        return _renamed(ours, theirs | {"head": "lm_head"})


class GPT2(Architecture):
    name, model_type, prefix = "GPT2LMHeadModel", "gpt2", "transformer."
    fixed: ClassVar = {
        "positions": "learned",
        "norm": "layer",
        "qk_norm": False,
        "embedding_norm": False,
        "softcap": None,
    }
    modules: ClassVar = {
        "embedding": "wte",
        "position_embedding": "wpe",
        "blocks.{}.attention_norm": "h.{}.ln_1",
        "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
        "blocks.{}.attention.out": "h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "h.{}.ln_2",
        "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
        "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    }
    _FUSED = ("query", "key", "value")

    def read_config(self, given: dict[str, Any]) -> GPTConfig:
        _require(given, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        return GPTConfig(
            vocab_size=given.get("vocab_size", 50257),
            context=given.get("n_positions", 1024),
            layers=given.get("n_layer", 12),
            width=given.get("n_embd", 768),
            heads=given.get("n_head", 12),
            mlp_width=given.get("n_inner"),
            norm_eps=given.get("layer_norm_epsilon", 1e-5),
            activation=_activation(given, "activation_function", "gelu", "relu2"),
            tied=given.get("tie_word_embeddings", True),
        )

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return {
            "vocab_size": config.vocab_size,
            "n_positions": config.context,
            "n_layer": config.layers,
            "n_embd": config.width,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "layer_norm_epsilon": config.norm_eps,
            "activation_function": _ACTIVATIONS[config.activation],
            "tie_word_embeddings": config.tied,
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout),
        }

    def obstacles(self, config: GPTConfig) -> list[str]:
        unmet = {
            "--activation gelu": config.activation == "swiglu",
            f"--kv-heads {config.heads}": config.num_kv_heads != config.heads,
            "--head-size of width / heads": config.heads * config.head_dim != config.width,
        }
        return super().obstacles(config) + [need for need, lacking in unmet.items() if lacking]

    def widen(self, config: GPTConfig) -> GPTConfig:
        return replace(config, bias=True, norm_weights=True)

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        weights = self._transposed(super().import_weights(theirs, config))
        for name in [name for name in weights if ".qkv." in name]:
            for part, values in zip(self._FUSED, weights.pop(name).tensor_split(3), strict=True):
                weights[name.replace("qkv", part)] = values.clone()
        return weights

    def export_weights(self, ours: Weights, config: GPTConfig) -> Weights:
        weights = dict(ours)
        for name in [name for name in ours if ".query." in name]:
            parts = [weights.pop(name.replace("query", part)) for part in self._FUSED]
            weights[name.replace("query", "qkv")] = torch.cat(parts)
        return super().export_weights(self._transposed(weights), config)

    @staticmethod
    def _transposed(weights: Weights) -> Weights:
        """GPT-2 keeps the matrices of its blocks as [in, out]."""
        return {n: w.t() if n.startswith("blocks.") else w for n, w in weights.items()}


class Llama(Architecture):
    name, model_type, prefix = "LlamaForCausalLM", "llama", "model."
    fixed: ClassVar = {
        "positions": "rope",
        "norm": "rms",
        "activation": "swiglu",
        "qk_norm": False,
        "embedding_norm": False,
        "softcap": None,
    }
    modules: ClassVar = {
        "embedding": "embed_tokens",
        "blocks.{}.attention_norm": "layers.{}.input_layernorm",
        "blocks.{}.attention.query": "layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.v_proj",
        "blocks.{}.attention.out": "layers.{}.self_attn.o_proj",
        "blocks.{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.gate": "layers.{}.mlp.gate_proj",
        "blocks.{}.mlp.up": "layers.{}.mlp.up_proj",
        "blocks.{}.mlp.down": "layers.{}.mlp.down_proj",
        "norm": "norm",
    }

    def read_config(self, given: dict[str, Any]) -> GPTConfig:
        _activation(given, "hidden_act", "swiglu")
        kind = given["model_type"]
        bias = kind == "qwen2" or bool(given.get("attention_bias") or given.get("mlp_bias"))
        config = GPTConfig(**_read_decoder(given), **self.fixed, bias=bias)
        # Up to the length of a sliding window, attention is the ordinary kind.
        slides = kind == "mistral" or given.get("use_sliding_window")
        if slides and (window := given.get("sliding_window", 4096)):
            return replace(config, context=min(config.context, window))
        return config

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return _write_decoder(config) | {"mlp_bias": config.bias}

    def obstacles(self, config: GPTConfig) -> list[str]:
        uneven = ["--heads that divide --width"] if config.width % config.heads else []
        return super().obstacles(config) + uneven

    def widen(self, config: GPTConfig) -> GPTConfig:
        return replace(config, norm_weights=True)

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        weights = super().import_weights(theirs, config)
        if config.bias:  # ours are all or none, and Qwen2 has only some
            for name, values in list(weights.items()):
                if name.startswith("blocks.") and values.ndim == 2:
                    weights.setdefault(name.replace("weight", "bias"), torch.zeros(len(values)))
        return weights


class NanoChat(Architecture):
    name, model_type, prefix = "NanoChatForCausalLM", "nanochat", "model."
    fixed: ClassVar = {
        "positions": "rope",
        "norm": "rms",
        "norm_weights": False,
        "bias": False,
        "qk_norm": True,
        "embedding_norm": True,
    }
    modules: ClassVar = {
        **{our: their for our, their in Llama.modules.items() if "mlp" not in our},
        "blocks.{}.mlp.up": "layers.{}.mlp.fc1",
        "blocks.{}.mlp.down": "layers.{}.mlp.fc2",
    }

    def read_config(self, given: dict[str, Any]) -> GPTConfig:
        _require(given, attention_bias=False)
        return GPTConfig(
            **_read_decoder(given),
            **self.fixed,
            activation=_activation(given, "hidden_act", "relu2", "gelu"),
            softcap=given.get("final_logit_softcapping", 15.0),
        )

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return _write_decoder(config) | {"final_logit_softcapping": config.softcap}

    def obstacles(self, config: GPTConfig) -> list[str]:
        gated = ["--activation relu2"] if config.activation == "swiglu" else []
        return super().obstacles(config) + gated

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        return self._mirrored(super().import_weights(theirs, config), config)

    def export_weights(self, ours: Weights, config: GPTConfig) -> Weights:
        return super().export_weights(self._mirrored(ours, config), config)

    @staticmethod
    def _mirrored(weights: Weights, config: GPTConfig) -> Weights:
        """NanoChat's RoPE turns the other way. Swapping the halves of each head makes up for it."""
        half = config.head_dim // 2
        return weights | {
            name: values.unflatten(0, (-1, 2, half)).flip(1).flatten(0, 2)
            for name, values in weights.items()
            # One of the wrong size is left for the check of shapes to report.
            if (".query." in name or ".key." in name) and len(values) % config.head_dim == 0
        }


EXPORTED = (GPT2(), Llama(), NanoChat())
IMPORTED = {each.model_type: each for each in EXPORTED} | {"mistral": Llama(), "qwen2": Llama()}


def _read_decoder(given: dict[str, Any]) -> dict[str, Any]:
    """The keys that Llama's config and NanoChat's share."""
    # transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
    rope = given | (given.get("rope_scaling") or given.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ShardmillError(f"its RoPE scaling is {kind!r}, and only 'llama3' is supported")
    _require(rope, partial_rotary_factor=1)
    return {
        "vocab_size": given["vocab_size"],
        "context": given.get("max_position_embeddings", 2048),
        "layers": given["num_hidden_layers"],
        "width": given["hidden_size"],
        "heads": given["num_attention_heads"],
        "kv_heads": given.get("num_key_value_heads"),
        "head_size": given.get("head_dim"),
        "mlp_width": given["intermediate_size"],
        "rope_base": float(rope.get("rope_theta", 10_000)),
        "rope_scaling": [rope[key] for key in _ROPE_SCALING] if kind == "llama3" else None,
        "norm_eps": given.get("rms_norm_eps", 1e-6),
        "tied": given.get("tie_word_embeddings", False),
    }


def _write_decoder(config: GPTConfig) -> dict[str, Any]:
    # RoPE goes in the older form, which transformers 5 reads too.
    rope: dict[str, Any] = {"rope_theta": config.rope_base}
    if config.rope_scaling:
        scaling = dict(zip(_ROPE_SCALING, config.rope_scaling, strict=True))
        rope["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp_dim,
        "hidden_act": _ACTIVATIONS[config.activation],
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.bias,
        "attention_dropout": config.dropout,
        "tie_word_embeddings": config.tied,
        **rope,
    }


def _activation(given: dict[str, Any], key: str, *supported: str) -> Any:
    """Our name for the activation. The first of `supported` is the class's default."""
    known = {_ACTIVATIONS[ours]: ours for ours in supported}
    theirs = given.get(key, _ACTIVATIONS[supported[0]])
    if ours := known.get("gelu_new" if theirs in _SAME_AS_GELU_NEW else theirs):
        return ours
    raise ShardmillError(f"its {key} is {theirs!r}, and only {' or '.join(known)} is supported")


def _require(given: dict[str, Any], **needed: Any) -> None:
    for key, value in needed.items():
        if given.get(key) not in (None, value):
            raise ShardmillError(f"its {key} is {given[key]}, and only {value} is supported")


def _as_flag(option: str, value: Any) -> str:
    word = option.replace("_", "-")
    if isinstance(value, bool):
        return f"--{word}" if value else f"--no-{word}"
    return f"--{word} {value or 0}"


def _renamed(weights: Weights, modules: dict[str, str]) -> Weights:
    renamed = {}
    for name, values in weights.items():
        module, _, kind = name.rpartition(".")
        if pattern := modules.get(re.sub(r"\.\d+\.", ".{}.", module)):
            layer = re.findall(r"\.(\d+)\.", module)
            renamed[f"{pattern.format(*layer)}.{kind}"] = values
    return renamed
