"""The shape of a GPT, and the presets. It needs no torch, so that flags are quick to read."""

import math
import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields, replace
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from shardmill.checks import as_choice, as_count, as_number
from shardmill.errors import SettingError, named


def option(default: Any, help: str, **limits: Any) -> Any:
    """A field that is also a flag. A number is above 0, or from 0 with `zero`."""
    return field(default=default, metadata={"help": help, **limits})


def type_of(setting: Field) -> Any:
    """The type of a field, when it is not None."""
    return get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type


def checked(setting: Field, value: Any) -> Any:
    """`value` as the type of its field. Numbers may come as text, as they do from flags."""
    name, kind = setting.name, type_of(setting)
    zero, below = setting.metadata.get("zero", False), setting.metadata.get("below", math.inf)

    def one(kind: type, value: Any) -> Any:
        if kind is float:
            return as_number(name, value, zero=zero, below=below)
        if kind is int:
            as_number(name, count := as_count(name, value, int(not zero)), zero=zero, below=below)
            return count
        if not isinstance(value, str | os.PathLike | int | float):
            raise SettingError(
                f"{named(name)} takes a name or a path, not a {type(value).__name__}"
            )
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)

    if kind is bool or get_origin(kind) is Literal:
        return as_choice(name, value, get_args(kind) or (True, False))
    if get_origin(kind) is tuple:
        items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        return tuple(one(get_args(kind)[0], item) for item in items)
    return one(kind, value)


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """The shape of a `GPT`. The defaults are GPT-2 124M's.

    The arguments are `vocab_size` and the model's flags of `shardmill train`, with underscores.

    >>> config = shardmill.GPTConfig(vocab_size=512, layers=2, width=64, heads=4, positions="rope")
    >>> config.width, config.context
    (64, 1024)
    """

    vocab_size: int = 50257
    layers: int = option(12, "blocks")
    width: int = option(768, "size of the residual stream")
    heads: int = option(12, "query heads")
    kv_heads: int | None = option(
        None, "key and value heads: fewer is grouped-query, 1 is multi-query"
    )
    head_size: int | None = option(None, "size of each head (width / heads)")
    mlp_width: int | None = option(None, "hidden size of the MLP (4 x width; SwiGLU: 8/3)")
    context: int = option(1024, "the longest input (the preset's, or --seq-len if longer)")
    positions: Literal["learned", "rope"] = option("learned", "position encoding")
    rope_base: float = option(10_000.0, "base of RoPE's wavelengths")
    # Llama 3.1's long context: (factor, low_freq_factor, high_freq_factor, original context)
    rope_scaling: tuple[float, float, float, int] | None = None
    norm: Literal["layer", "rms"] = option("layer", "LayerNorm or RMSNorm")
    norm_eps: float = 1e-5
    norm_weights: bool = option(True, "give norms parameters")
    activation: Literal["gelu", "swiglu", "relu2"] = option("gelu", "the MLP's activation")
    bias: bool = option(True, "biases in LayerNorm, and in linear layers other than the head")
    qk_norm: bool = option(False, "RMS-normalise queries and keys")
    embedding_norm: bool = option(False, "RMS-normalise the embeddings")
    tied: bool = option(True, "share the head's weights with the embedding")
    softcap: float | None = option(None, "soft limit on the logits; 0 for none", zero=True)
    dropout: float = option(0.0, "dropout probability", zero=True, below=1)
    zero_init: bool = option(False, "start output projections, and an untied head, at zero")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.name == "rope_scaling":  # JSON gives a list
                if (value := value and tuple(value)) and len(value) != 4:
                    raise SettingError(f"rope_scaling takes four numbers, not {value}")
            elif value is not None or setting.default is not None:
                value = checked(setting, value)
            object.__setattr__(self, setting.name, value)
        object.__setattr__(self, "softcap", self.softcap or None)
        if self.head_size is None and self.width % self.heads:
            raise SettingError(
                f"{named('heads', self.heads)} does not divide {named('width', self.width)}: "
                f"change one, or give {named('head_size')}",
                "heads",
            )
        if self.heads % self.num_kv_heads:
            raise SettingError(
                f"{named('kv_heads', self.kv_heads)} must divide {named('heads', self.heads)}",
                "kv_heads",
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise SettingError(
                f"RoPE needs an even {named('head_size')}, not {self.head_dim}", "head_size"
            )

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def mlp_dim(self) -> int:
        if self.mlp_width:
            return self.mlp_width
        return -(-self.width // 24) * 64 if self.activation == "swiglu" else 4 * self.width


@dataclass(frozen=True, kw_only=True)
class PlusConfig(GPTConfig):
    """The shape of a `PlusGPT`."""

    bigram_rows: int = 5  # for each id of the vocabulary


def config_from(saved: dict[str, Any]) -> GPTConfig:
    """The config of which these are the fields."""
    return (PlusConfig if "bigram_rows" in saved else GPTConfig)(**saved)


_GPT3 = GPTConfig(context=2048, positions="rope")
# The part of the modded-nanogpt recipe that transformers' NanoChat class can hold.
_SPEEDRUN = GPTConfig(
    heads=6,
    positions="rope",
    norm="rms",
    norm_eps=1e-6,
    norm_weights=False,
    activation="relu2",
    bias=False,
    qk_norm=True,
    embedding_norm=True,
    tied=False,
    softcap=15.0,
    zero_init=True,
)
_SPEEDRUN_TINY = replace(_SPEEDRUN, context=256, layers=4, width=128, heads=1)

# A run replaces the vocabulary size with that of its data.
PRESETS = {
    "tiny": GPTConfig(context=256, layers=4, width=128, heads=4),
    "gpt2": GPTConfig(),
    "gpt2-medium": GPTConfig(layers=24, width=1024, heads=16),
    "gpt2-large": GPTConfig(layers=36, width=1280, heads=20),
    "gpt2-xl": GPTConfig(layers=48, width=1600, heads=25),
    "gpt3-125m": _GPT3,
    "gpt3-350m": replace(_GPT3, layers=24, width=1024, heads=16),
    "gpt3-760m": replace(_GPT3, layers=24, width=1536, heads=16),
    "gpt3-1.3b": replace(_GPT3, layers=24, width=2048, heads=16),
    "gpt3-2.7b": replace(_GPT3, layers=32, width=2560, heads=32),
    "gpt3-6.7b": replace(_GPT3, layers=32, width=4096, heads=32),
    "gpt3-13b": replace(_GPT3, layers=40, width=5120, heads=40),
    "gpt3-175b": replace(_GPT3, layers=96, width=12288, heads=96),
    "quokka-230m": replace(_GPT3, layers=24, heads=16, head_size=64, kv_heads=1, tied=False),
    "llama-135m": GPTConfig(
        context=2048,
        layers=30,
        width=576,
        heads=9,
        kv_heads=3,
        positions="rope",
        norm="rms",
        activation="swiglu",
        bias=False,
    ),
    "speedrun": _SPEEDRUN,
    "speedrun-tiny": _SPEEDRUN_TINY,
    "speedrun-plus": PlusConfig(**vars(_SPEEDRUN)),
    "speedrun-plus-tiny": PlusConfig(**vars(_SPEEDRUN_TINY)),
}
