"""The shape of a GPT, and the presets. It does not import torch, so that `--help` is quick."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardmill.checks import as_number
from shardmill.errors import SettingError, named
from shardmill.options import Options, option


def _int_or_float(setting: str, value: Any) -> float:
    """Check a number. An int stays an int, since transformers needs one for a length."""
    number = as_number(setting, value, allow_zero=True)
    return value if isinstance(value, int) else number


@dataclass(frozen=True, kw_only=True)
class GPTConfig(Options):
    """The shape of a `GPT`. The defaults are GPT-2 124M's.

    The arguments are `vocab_size` and the model's flags of `shardmill train`, with underscores.

    >>> config = shardmill.GPTConfig(vocab_size=512, layers=2, width=64, heads=4, positions="rope")
    >>> config.width, config.context
    (64, 1024)
    """

    # Checkpoints store these fields by name. Those with `only="python"` have no flag.
    vocab_size: int = option(50257, "number of rows in the token embedding", only="python")
    layers: int = option(12, "number of transformer blocks")
    width: int = option(768, "size of the embeddings and the residual stream")
    heads: int = option(12, "number of attention (query) heads")
    kv_heads: int | None = option(
        None,
        "number of key and value heads: fewer than --heads is grouped-query attention, "
        "and 1 is multi-query (default: --heads)",
    )
    head_size: int | None = option(None, "size of each attention head (default: width / heads)")
    mlp_width: int | None = option(
        None, "hidden size of the MLP (default: 4 x width, or 8/3 x width with SwiGLU)"
    )
    context: int = option(1024, "the most tokens that the model can read at once")
    positions: Literal["learned", "rope"] = option(
        "learned", "learned position embeddings, or rotary ones (RoPE)"
    )
    rope_base: float = option(10_000.0, "base of RoPE's wavelengths, also called theta")
    rope_scaling: tuple[float, float, float, int] | None = option(
        None,
        "Llama 3.1's RoPE scaling: (factor, low_freq_factor, high_freq_factor, original context)",
        check=_int_or_float,
        only="python",
    )
    norm: Literal["layer", "rms"] = option("layer", "use LayerNorm or RMSNorm")
    norm_eps: float = option(1e-5, "epsilon of the norms", only="python")
    norm_weights: bool = option(True, "give the norms learned weights")
    activation: Literal["gelu", "swiglu", "relu2"] = option("gelu", "the MLP's activation function")
    bias: bool = option(True, "use biases in LayerNorm and in all linear layers but the head")
    qk_norm: bool = option(False, "RMS-normalise queries and keys")
    embedding_norm: bool = option(False, "RMS-normalise the embeddings")
    tied: bool = option(True, "share one matrix between the token embedding and the output head")
    softcap: float | None = option(
        None, "squash the logits to within this limit, with tanh; 0 turns it off", allow_zero=True
    )
    dropout: float = option(0.0, "dropout probability", allow_zero=True, below=1)
    zero_init: bool = option(False, "initialise output projections, and an untied head, to zero")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "softcap", self.softcap or None)

    def check_conflicts(self) -> None:
        if self.rope_scaling and len(self.rope_scaling) != 4:
            raise SettingError(
                f"rope_scaling takes four numbers, not {self.rope_scaling}", "rope_scaling"
            )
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
        if self.activation == "swiglu":  # 8/3 of the width, rounded up to a multiple of 64
            return math.ceil(self.width / 24) * 64
        return 4 * self.width


@dataclass(frozen=True, kw_only=True)
class PlusConfig(GPTConfig):
    """The shape of a `PlusGPT`."""

    bigram_rows: int = option(5, "rows of the bigram table, per vocabulary entry", only="python")


def config_from(saved: dict[str, Any]) -> GPTConfig:
    """Rebuild a config from the fields that a checkpoint stored."""
    return (PlusConfig if "bigram_rows" in saved else GPTConfig)(**saved)


_GPT3 = GPTConfig(context=2048, positions="rope")
# These are the parts of modded-nanogpt's model that transformers' NanoChat class supports.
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
