"""Our GPT in the terms of transformers' classes: config.json and weight names, both ways."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardmill.errors import named
from shardmill.model.config import GPTConfig
from shardmill.model.hf.base import GENERATION_KEYS
from shardmill.model.hf.export_state import EXPORT_KEYS

Weights = dict[str, Tensor]

_ACTIVATIONS = {"gelu": "gelu_new", "relu2": "relu2", "swiglu": "silu"}
_SAME_AS_GELU_NEW = ("gelu_pytorch_tanh", "gelu_fast")
_ROPE_SCALING = (
    "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
)  # fmt: skip
# These keys of any config.json leave the logits alone.
_INERT = {
    *GENERATION_KEYS, *EXPORT_KEYS,
    "architectures", "model_type", "_name_or_path", "transformers_version", "dtype", "torch_dtype",
    "initializer_range", "use_cache", "gradient_checkpointing", "task_specific_params",
    "id2label", "label2id", "_num_labels", "transformers.js_config",
}  # fmt: skip


class Architecture:
    """One of transformers' classes."""

    name: ClassVar[str]
    model_type: ClassVar[str]
    prefix: ClassVar[str]  # of every weight but the head's
    fixed: ClassVar[dict[str, Any]]  # our options that the class gives no choice about
    extra_parameters: ClassVar[dict[str, Any]] = {}  # parameters that it has, wanted or not
    keys: ClassVar[dict[str, str]]  # our options, and their keys in config.json
    modules: ClassVar[dict[str, str]]  # our names for modules, and the class's; {} is the layer
    required: ClassVar[dict[str, Any]]  # keys of config.json that may only have these values
    other_keys: ClassVar[set[str]]  # the rest that `_shape` reads, or that leave the logits alone

    def read_config(self, given: dict[str, Any]) -> GPTConfig | None:
        """Return the shape that a config.json describes, or None if our GPT cannot hold it.

        A key that is not known here may change the logits, so it gives None too.
        """
        if given.keys() - {*_INERT, *self.keys.values(), *self.required, *self.other_keys}:
            return None
        if any(given.get(key, value) != value for key, value in self.required.items()):
            return None
        try:
            return self._shape(given)
        except (TypeError, ValueError, ZeroDivisionError):
            return None

    def _shape(self, given: dict[str, Any]) -> GPTConfig:
        """Read the known keys, or raise a ValueError. A key left out has transformers' default."""
        raise NotImplementedError

    def update_config(self, given: dict[str, Any], config: GPTConfig) -> dict[str, Any]:
        """Return a base's config.json, in which only what differs in `config` is changed."""
        before, now = self.write_config(self._shape(given)), self.write_config(config)
        changes = {key: value for key, value in now.items() if value != before.get(key)}
        if "rope_theta" in changes:  # these would outrank it
            nested = [key for key in ("rope_parameters", "rope_scaling") if given.get(key)]
            changes |= {key: given[key] | {"rope_theta": config.rope_base} for key in nested}
        return given | changes

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        """The keys of config.json that describe the shape."""
        return {key: getattr(config, option) for option, key in self.keys.items()}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        """What the class needs and `config` lacks, as flags of the trainer."""
        fixed = self.fixed.items()
        return [_as_flag(name, value) for name, value in fixed if getattr(config, name) != value]

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        """Whatever is not a parameter, such as a stored causal mask, is left behind."""
        ours = {their: our for our, their in self.modules.items()} | {"lm_head": "head"}
        # A model saved without its head, as GPT-2 was, has no prefix.
        return _renamed({n.removeprefix(self.prefix): w for n, w in theirs.items()}, ours)

    def unknown_weights(self, ours: Weights) -> list[str]:
        """Weights that an edit to the GPT added, and that an export would lose."""
        known = {*self.modules, *Llama.modules, "head"}
        patterns = {f"{module}.{kind}" for module in known for kind in ("weight", "bias")}
        return [name for name in ours if re.sub(r"\.\d+\.", ".{}.", name) not in patterns]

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
    extra_parameters: ClassVar = {"bias": True, "norm_weights": True}
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "context": "n_positions",
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "tied": "tie_word_embeddings",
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
    required: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    other_keys: ClassVar = {
        "activation_function", "embd_pdrop", "attn_pdrop", "resid_pdrop", "reorder_and_upcast_attn",
        "n_ctx", "n_special", "predict_special_tokens", "output_past", "summary_activation",
        "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj",
    }  # fmt: skip
    _FUSED = ("query", "key", "value")

    def _shape(self, given: dict[str, Any]) -> GPTConfig:
        # GPTConfig's defaults are GPT-2's.
        options = {option: given[key] for option, key in self.keys.items() if key in given}
        activation = _activation(given, "activation_function", "gelu", "relu2")
        return GPTConfig(**options, activation=activation)

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        more = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout)
        activation = _ACTIVATIONS[config.activation]
        return super().write_config(config) | more | {"activation_function": activation}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        unmet = {
            f"{named('activation')} gelu": config.activation == "swiglu",
            named("kv_heads", config.heads): config.num_kv_heads != config.heads,
            f"{named('head_size')} of width / heads": config.heads * config.head_dim
            != config.width,
        }
        return super().needed_flags(config) + [need for need, lacking in unmet.items() if lacking]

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


class _RopeDecoder(Architecture):
    """What Llama's config and NanoChat's share."""

    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "context": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "mlp_width": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "tied": "tie_word_embeddings",
    }
    other_keys: ClassVar = {
        "rope_theta", "rope_scaling", "rope_parameters", "hidden_act", "attention_dropout",
    }  # fmt: skip
    _DEFAULTS: ClassVar = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }

    def _config(self, given: dict[str, Any], **more: Any) -> GPTConfig:
        # transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
        rope = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
        base = rope.pop("rope_theta", given.get("rope_theta", 10_000))
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        if {"default": set(), "llama3": set(_ROPE_SCALING)}.get(kind) != rope.keys():
            raise ValueError("our GPT has no such RoPE")
        given = self._DEFAULTS | given
        options = {option: given[key] for option, key in self.keys.items()}
        options["rope_base"] = base
        options["rope_scaling"] = [rope[key] for key in _ROPE_SCALING] if rope else None
        return GPTConfig(**options | self.fixed | more)

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        sizes: dict[str, Any] = {"kv_heads": config.num_kv_heads, "head_size": config.head_dim}
        keys = super().write_config(replace(config, **sizes, mlp_width=config.mlp_dim))
        # RoPE goes in the older form, which transformers 5 reads too.
        if config.rope_scaling:
            scaling = dict(zip(_ROPE_SCALING, config.rope_scaling, strict=True))
            keys["rope_scaling"] = {"rope_type": "llama3", **scaling}
        return keys | {
            "rope_theta": config.rope_base,
            "hidden_act": _ACTIVATIONS[config.activation],
            "attention_bias": config.bias,
            "attention_dropout": config.dropout,
        }


class Llama(_RopeDecoder):
    name, model_type, prefix = "LlamaForCausalLM", "llama", "model."
    fixed: ClassVar = {
        "positions": "rope",
        "norm": "rms",
        "activation": "swiglu",
        "qk_norm": False,
        "embedding_norm": False,
        "softcap": None,
    }
    extra_parameters: ClassVar = {"norm_weights": True}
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
    required: ClassVar = {"rope_interleaved": False, "partial_rotary_factor": 1}
    other_keys: ClassVar = {
        *_RopeDecoder.other_keys, "attention_bias", "mlp_bias", "pretraining_tp", "is_llama_config",
    }  # fmt: skip

    def _shape(self, given: dict[str, Any]) -> GPTConfig:
        _activation(given, "hidden_act", "swiglu")
        if (bias := bool(given.get("attention_bias"))) != bool(given.get("mlp_bias")):
            raise ValueError("our GPT has all biases or none")
        return self._config(given, bias=bias)

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return super().write_config(config) | {"mlp_bias": config.bias}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        uneven = (
            [f"{named('heads')} that divide {named('width')}"]
            if config.width % config.heads
            else []
        )
        return super().needed_flags(config) + uneven


class NanoChat(_RopeDecoder):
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
    required: ClassVar = {"attention_bias": False}
    other_keys: ClassVar = {*_RopeDecoder.other_keys, "final_logit_softcapping"}

    def _shape(self, given: dict[str, Any]) -> GPTConfig:
        activation = _activation(given, "hidden_act", "relu2", "gelu")
        softcap = given.get("final_logit_softcapping", 15.0)
        return self._config(given, activation=activation, softcap=softcap)

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return super().write_config(config) | {"final_logit_softcapping": config.softcap}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        gated = [f"{named('activation')} relu2"] if config.activation == "swiglu" else []
        return super().needed_flags(config) + gated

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


ARCHITECTURES = {each.model_type: each for each in (GPT2(), Llama(), NanoChat())}


def _activation(given: dict[str, Any], key: str, *supported: str) -> Any:
    """Our name for the activation. The first of `supported` is the class's default."""
    known = {_ACTIVATIONS[ours]: ours for ours in supported}
    theirs = given.get(key, _ACTIVATIONS[supported[0]])
    if ours := known.get("gelu_new" if theirs in _SAME_AS_GELU_NEW else theirs):
        return ours
    raise ValueError(f"our GPT has no {theirs}")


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
