"""Translates between our GPT and the classes of transformers that it can match.

For each class, an `Architecture` converts config.json and the weights in both directions.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardmill.errors import ShardmillError, flag, named
from shardmill.model.config import GPTConfig
from shardmill.model.hf.base import GENERATION_KEYS
from shardmill.model.hf.export_state import EXPORT_KEYS

Weights = dict[str, Tensor]

# transformers' names for each of our activations. An export uses the first.
_ACTIVATIONS = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "relu2": ("relu2",),
    "swiglu": ("silu",),
}
_ROPE_SCALING = (
    "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
)  # fmt: skip
# These keys of any config.json do not affect the logits.
_HARMLESS_KEYS = {
    *GENERATION_KEYS, *EXPORT_KEYS,
    "architectures", "model_type", "_name_or_path", "transformers_version", "dtype", "torch_dtype",
    "initializer_range", "use_cache", "gradient_checkpointing", "task_specific_params",
    "id2label", "label2id", "_num_labels", "transformers.js_config",
}  # fmt: skip


class Architecture:
    """How our GPT corresponds to one class of transformers. A *field* is one of `GPTConfig`."""

    name: ClassVar[str]
    model_type: ClassVar[str]
    prefix: ClassVar[str]  # the start of each weight's name, except the head's
    modules: ClassVar[dict[str, str]]  # the class's name for each of our modules; {} is the layer

    fixed: ClassVar[dict[str, Any]]  # the fields for which the class allows only one value
    extra_parameters: ClassVar[dict[str, Any]] = {}  # fields for parameters that it always has
    activations: ClassVar[tuple[str, ...]]  # those of ours that it has, with its default first

    keys: ClassVar[dict[str, str]]  # the key in config.json for each field
    activation_key: ClassVar[str]
    required: ClassVar[dict[str, Any]]  # the keys for which our GPT supports only one value
    other_keys: ClassVar[set[str]]  # keys that `_read_fields` reads, or that do not affect logits

    def read_config(self, given: dict[str, Any]) -> GPTConfig | None:
        """Translate a config.json. Return None if our GPT cannot match that model.

        An unknown key may affect the logits, so it gives None too.
        """
        known = {*self.keys.values(), self.activation_key, *self.required, *self.other_keys}
        if given.keys() - known - _HARMLESS_KEYS:
            return None
        if any(given.get(key, value) != value for key, value in self.required.items()):
            return None
        try:
            return self._to_gpt_config(given)
        except KeyError as error:
            raise ShardmillError(f"its config.json has no {error}") from None
        except (TypeError, ValueError):
            return None

    def _to_gpt_config(self, given: dict[str, Any]) -> GPTConfig:
        """Translate the known keys, or raise a ValueError. Absent keys get the class's defaults."""
        names = {name: ours for ours in self.activations for name in _ACTIVATIONS[ours]}
        activation = names.get(given.get(self.activation_key, next(iter(names))))
        if activation is None:
            raise ValueError("our GPT has no such activation")
        fields = self._read_fields(given) | self.fixed
        fields["activation"] = activation
        if any(value is None and getattr(GPTConfig, name) for name, value in fields.items()):
            raise ValueError("GPTConfig would replace a null with its own default")
        return GPTConfig(**fields)

    def _read_fields(self, given: dict[str, Any]) -> dict[str, Any]:
        return {field: given[key] for field, key in self.keys.items() if key in given}

    def update_config(self, given: dict[str, Any], config: GPTConfig) -> dict[str, Any]:
        """Return a base's config.json, changed only where `config` differs from it."""
        before = self.write_config(self._to_gpt_config(given))
        now = self.write_config(config)
        changes = {key: value for key, value in now.items() if value != before.get(key)}
        if "rope_theta" in changes:  # a rope_theta inside these keys would override it
            nested = [key for key in ("rope_parameters", "rope_scaling") if given.get(key)]
            changes |= {key: given[key] | {"rope_theta": config.rope_base} for key in nested}
        return given | changes

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        """Return the keys of config.json that describe the model's shape."""
        keys = {key: getattr(config, field) for field, key in self.keys.items()}
        return keys | {self.activation_key: _ACTIVATIONS[config.activation][0]}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        """Return the flags of `shardmill train` that would make `config` fit this class."""
        needed = {name: v for name, v in self.fixed.items() if getattr(config, name) != v}
        if config.activation not in self.activations:
            needed["activation"] = self.activations[0]
        return [_train_flag(name, value) for name, value in needed.items()]

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        """Convert the class's weights to ours, and drop other tensors such as a causal mask."""
        ours = {their: our for our, their in self.modules.items()} | {"lm_head": "head"}
        # A model saved without its head, as GPT-2 was, has no prefix.
        return _renamed({n.removeprefix(self.prefix): w for n, w in theirs.items()}, ours)

    def unknown_weights(self, ours: Weights) -> list[str]:
        """Return the names of weights that an edit to the GPT added, which an export would lose."""
        known = {*self.modules, *Llama.modules, "head"}
        patterns = {f"{module}.{kind}" for module in known for kind in ("weight", "bias")}
        return [name for name in ours if re.sub(r"\.\d+\.", ".{}.", name) not in patterns]

    def export_weights(self, ours: Weights, config: GPTConfig) -> Weights:
        """Convert our weights to the class's."""
        theirs = {our: self.prefix + their for our, their in self.modules.items()}
        return _renamed(ours, theirs | {"head": "lm_head"})


class GPT2(Architecture):
    name, model_type, prefix = "GPT2LMHeadModel", "gpt2", "transformer."
    activations, activation_key = ("gelu", "relu2"), "activation_function"
    fixed: ClassVar = {
        "positions": "learned",
        "norm": "layer",
        "qk_norm": False,
        "embedding_norm": False,
        "softcap": None,
    }
    extra_parameters: ClassVar = {"bias": True, "norm_weights": True}
    keys: ClassVar = {  # where one is absent, the default of `GPTConfig` is GPT-2's own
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
        "embd_pdrop", "attn_pdrop", "resid_pdrop", "reorder_and_upcast_attn",
        "n_ctx", "n_special", "predict_special_tokens", "output_past", "summary_activation",
        "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj",
    }  # fmt: skip
    _FUSED = ("query", "key", "value")  # the class holds these three as one matrix

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        dropouts = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout)
        return super().write_config(config) | dropouts

    def needed_flags(self, config: GPTConfig) -> list[str]:
        flags = super().needed_flags(config)
        if config.num_kv_heads != config.heads:
            flags.append(named("kv_heads", config.heads))
        if config.heads * config.head_dim != config.width:
            flags.append(f"{named('head_size')} of width / heads")
        return flags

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
        """Transpose the matrices of the transformer blocks, which GPT-2 stores as [in, out]."""
        return {n: w.t() if n.startswith("blocks.") else w for n, w in weights.items()}


class _RopeDecoder(Architecture):
    """The parts that the configs of Llama and NanoChat have in common."""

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
    activation_key = "hidden_act"
    other_keys: ClassVar = {"rope_theta", "rope_scaling", "rope_parameters", "attention_dropout"}
    _DEFAULTS: ClassVar = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "final_logit_softcapping": 15.0,
    }

    def _read_fields(self, given: dict[str, Any]) -> dict[str, Any]:
        # transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
        rope = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
        base = rope.pop("rope_theta", given.get("rope_theta", 10_000))
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        expected_keys = {"default": set(), "llama3": set(_ROPE_SCALING)}.get(kind)
        if rope.keys() != expected_keys:
            raise ValueError("our GPT has no such RoPE")
        given = self._DEFAULTS | given
        fields = {field: given[key] for field, key in self.keys.items()}
        scaling = [rope[key] for key in _ROPE_SCALING] if rope else None
        return fields | {"rope_base": base, "rope_scaling": scaling}

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        explicit = replace(
            config,
            kv_heads=config.num_kv_heads,
            head_size=config.head_dim,
            mlp_width=config.mlp_dim,
        )
        keys = super().write_config(explicit)
        # RoPE is written in the older form, which transformers 5 reads too.
        if config.rope_scaling:
            scaling = dict(zip(_ROPE_SCALING, config.rope_scaling, strict=True))
            keys["rope_scaling"] = {"rope_type": "llama3", **scaling}
        return keys | {
            "rope_theta": config.rope_base,
            "attention_bias": config.bias,
            "attention_dropout": config.dropout,
        }


class Llama(_RopeDecoder):
    name, model_type, prefix = "LlamaForCausalLM", "llama", "model."
    activations = ("swiglu",)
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

    def _read_fields(self, given: dict[str, Any]) -> dict[str, Any]:
        bias = bool(given.get("attention_bias"))
        if bias != bool(given.get("mlp_bias")):
            raise ValueError("our GPT has all biases or none")
        return super()._read_fields(given) | {"bias": bias}

    def write_config(self, config: GPTConfig) -> dict[str, Any]:
        return super().write_config(config) | {"mlp_bias": config.bias}

    def needed_flags(self, config: GPTConfig) -> list[str]:
        flags = super().needed_flags(config)
        if config.width % config.heads:
            flags.append(f"{named('heads')} that divide {named('width')}")
        return flags


class NanoChat(_RopeDecoder):
    name, model_type, prefix = "NanoChatForCausalLM", "nanochat", "model."
    activations = ("relu2", "gelu")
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
    keys: ClassVar = _RopeDecoder.keys | {"softcap": "final_logit_softcapping"}

    def import_weights(self, theirs: Weights, config: GPTConfig) -> Weights:
        return self._mirrored(super().import_weights(theirs, config), config)

    def export_weights(self, ours: Weights, config: GPTConfig) -> Weights:
        return super().export_weights(self._mirrored(ours, config), config)

    @staticmethod
    def _mirrored(weights: Weights, config: GPTConfig) -> Weights:
        """Swap the halves of each query and key head, since NanoChat's RoPE turns the other way."""
        half = config.head_dim // 2
        return weights | {
            name: values.unflatten(0, (-1, 2, half)).flip(1).flatten(0, 2)
            for name, values in weights.items()
            # A tensor of the wrong size is left as it is, for `load_state` to report.
            if (".query." in name or ".key." in name) and len(values) % config.head_dim == 0
        }


ARCHITECTURES = {each.model_type: each for each in (GPT2(), Llama(), NanoChat())}


def _train_flag(setting: str, value: Any) -> str:
    """Spell a setting as a flag, also for a Python caller, since it is advice about `train`."""
    if isinstance(value, bool):
        return flag(setting if value else f"no_{setting}")
    return f"{flag(setting)} {value or 0}"  # --softcap 0 stands for None


def _renamed(weights: Weights, modules: dict[str, str]) -> Weights:
    """Rename the module in each weight's name, and drop weights whose module is not listed."""
    renamed = {}
    for name, values in weights.items():
        module, _, kind = name.rpartition(".")
        if pattern := modules.get(re.sub(r"\.\d+\.", ".{}.", module)):
            layer = re.findall(r"\.(\d+)\.", module)
            renamed[f"{pattern.format(*layer)}.{kind}"] = values
    return renamed
