"""Named model shapes. A run replaces the vocabulary size with that of its data."""

from dataclasses import replace

from train.config import GPTConfig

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
