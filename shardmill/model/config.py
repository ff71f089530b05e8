"""The shape of a GPT. Apart from the model so that flags can be read without importing torch."""

from dataclasses import dataclass, replace
from typing import Literal

from shardmill.errors import ShardmillError


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are GPT-2 124M's."""

    vocab_size: int = 50257
    context: int = 1024
    layers: int = 12
    width: int = 768
    heads: int = 12
    kv_heads: int | None = None  # None: one for each head. 1 is multi-query attention
    head_size: int | None = None  # None: width / heads
    mlp_width: int | None = None  # None: 4 x width, or as many parameters for SwiGLU
    positions: Literal["learned", "rope"] = "learned"
    rope_base: float = 10_000.0
    # Llama 3.1's long context: (factor, low_freq_factor, high_freq_factor, original context)
    rope_scaling: tuple[float, float, float, int] | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    norm_weights: bool = True  # False: norms have no parameters
    activation: Literal["gelu", "swiglu", "relu2"] = "gelu"  # GELU is GPT-2's tanh form
    bias: bool = True  # in attention, the MLP and LayerNorm; the head never has one
    qk_norm: bool = False  # RMS norm without parameters, on each head's queries and keys
    embedding_norm: bool = False  # the same on the embeddings
    tied: bool = True  # the head shares the embedding's weights
    softcap: float | None = None  # logits become softcap * tanh(logits / softcap)
    dropout: float = 0.0
    zero_init: bool = False  # every block starts as the identity, and an untied head at zero

    def __post_init__(self) -> None:
        if self.rope_scaling is not None:  # JSON gives a list
            object.__setattr__(self, "rope_scaling", tuple(self.rope_scaling))
        if self.head_size is None and self.width % self.heads:
            raise ShardmillError(
                f"--heads {self.heads} does not divide --width {self.width}: "
                "change one, or give --head-size"
            )
        if self.heads % self.num_kv_heads:
            raise ShardmillError(f"--kv-heads {self.kv_heads} must divide --heads {self.heads}")
        if self.positions == "rope" and self.head_dim % 2:
            raise ShardmillError(f"RoPE needs an even --head-size, not {self.head_dim}")
        if not 0 <= self.dropout < 1:
            raise ShardmillError(f"--dropout must be at least 0 and below 1, not {self.dropout}")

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
    "speedrun-tiny": replace(_SPEEDRUN, context=256, layers=4, width=128, heads=1),
}
