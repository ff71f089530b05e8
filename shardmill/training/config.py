"""Every setting of a run, once. Flags, TOML files and the rules for resuming follow from this."""

import enum
from dataclasses import dataclass, field, fields
from typing import Any, Literal


class OnResume(enum.Enum):
    FIXED = enum.auto()  # it defines the run, so a change is refused
    ADJUSTABLE = enum.auto()  # it shapes the run, but may change on the way
    COSMETIC = enum.auto()  # it changes what is reported and saved, not what is learned
    MACHINE = enum.auto()  # it is chosen afresh at each start


def _setting(group: str, on_resume: OnResume, help: str, **more: Any) -> Any:
    return field(default=None, metadata={"group": group, "rule": on_resume, "help": help, **more})


def _data(help: str, on_resume: OnResume = OnResume.FIXED, **more: Any) -> Any:
    return _setting("data", on_resume, help, **more)


def _model(help: str, **more: Any) -> Any:
    return _setting("model", OnResume.FIXED, help, **more)


def _length(help: str, **more: Any) -> Any:
    return _setting("length", OnResume.ADJUSTABLE, help, **more)


def _learning(help: str, **more: Any) -> Any:
    return _setting("learning", OnResume.FIXED, help, **more)


def _machine(help: str) -> Any:
    return _setting("machine", OnResume.MACHINE, help)


def _output(help: str, **more: Any) -> Any:
    return _setting("output", OnResume.COSMETIC, help, **more)


@dataclass(frozen=True)
class Settings:
    """A setting is None until it is given, or until `plan.make_plan` chooses it.

    Numbers must be above zero, unless `least` says otherwise; `below` is an open upper limit.
    """

    shards: tuple[str, ...] = _data(
        "datasets, shard files or folders of datasets", OnResume.ADJUSTABLE, metavar="DIR[:WEIGHT]"
    )
    text: tuple[str, ...] = _data(
        "text to tokenize while training", OnResume.ADJUSTABLE, metavar="SOURCE[:WEIGHT]"
    )
    # The vocabulary itself is compared by fingerprint, whatever it is called.
    tokenizer: str = _data("for --text (gpt2, or --init's), or bare shards", OnResume.ADJUSTABLE)
    delimiter: str = _data("the token between documents, where the tokenizer has no obvious one")
    shard_dtype: Literal["uint16", "uint32"] = _data("for shards with no header")
    vocab_size: int = _data("rows of the embedding; bare shards then need no tokenizer")
    seq_len: int = _data("tokens in a row")
    packing: Literal["concat", "best-fit"] = _data("how documents fill rows (concat)")
    document_mask: bool = _data("keep attention inside each document")
    val_fraction: float = _data("share to hold out where there is no val split (0.01)", below=1)
    text_field: str = _data("for --text: the column that holds the text")
    template: str = _data("for --text: build each document from columns, as prep does")
    chat: bool = _data("for --text: read conversations, and train on the assistant's turns")
    separator: str = _data("for --text: what parts documents in a text file")
    on_error: Literal["fail", "skip"] = _data("for --text: what a bad row does (fail)")

    model: str = _model("a preset (speedrun; speedrun-tiny on a CPU)", metavar="PRESET")
    init: str = _model("start from a run or a transformers model", metavar="HF_NAME|RUN")
    layers: int = _model("blocks")
    width: int = _model("size of the residual stream")
    heads: int = _model("query heads")
    kv_heads: int = _model("key and value heads: fewer is grouped-query, 1 is multi-query")
    head_size: int = _model("size of each head (width / heads)")
    mlp_width: int = _model("hidden size of the MLP")
    context: int = _model("the longest input (the preset's, or --seq-len if longer)")
    positions: Literal["learned", "rope"] = _model("position encoding")
    rope_base: float = _model("base of RoPE's wavelengths")
    norm: Literal["layer", "rms"] = _model("LayerNorm or RMSNorm")
    norm_weights: bool = _model("give norms parameters")
    activation: Literal["gelu", "swiglu", "relu2"] = _model("the MLP's activation")
    bias: bool = _model("biases in linear layers and LayerNorm")
    qk_norm: bool = _model("normalise queries and keys")
    embedding_norm: bool = _model("normalise the embeddings")
    tied: bool = _model("share the head's weights with the embedding")
    softcap: float = _model("soft limit on the logits; 0 for none", least=0)
    dropout: float = _model("dropout probability", least=0, below=1)
    zero_init: bool = _model("start output projections at zero")

    steps: int = _length("optimizer steps")
    tokens: int = _length("or: tokens to train on, such as 2.5B")
    epochs: float = _length("or: passes over the shards")
    batch_size: int = _length("rows in one optimizer step, over all ranks")

    optimizer: Literal["muon", "adamw", "sophia"] = _learning("muon for speedrun, else adamw")
    lr: float = _learning("peak learning rate")
    betas: tuple[float, ...] = _learning("two decay rates", metavar="BETA", least=0, below=1)
    weight_decay: float = _learning("decoupled decay of matrices (0.1; sophia 0.2)", least=0)
    decay_all: bool = _learning("decay biases and norms too")
    clip: float = _learning("largest gradient norm (1); 0 for no clipping", least=0)
    schedule: Literal["cosine", "linear", "cooldown", "constant"] = _learning(
        "after warm-up (cooldown for muon, else cosine)"
    )
    warmup: int = _learning("steps of linear warm-up", least=0)
    cooldown: float = _learning("share of the run that cooldown spends falling (0.6)", below=1)
    final_lr: float = _learning("last learning rate, as a share of the peak", least=0, below=1)
    sophia_rho: float = _learning("Sophia's rho (0.05)")
    hessian_every: int = _learning("steps between Sophia's Hessian estimates (10)")
    curriculum: Literal["none", "lfr"] = _learning("lfr is Learn-Focus-Review")
    lfr_phases: tuple[str, ...] = _learning(
        "hardest share of blocks, and passes (1:1 0.5:1 1:1 0.3:5)", metavar="SHARE:PASSES"
    )
    seed: int = _learning("for weights, order and dropout (0)", least=0, below=2**63)

    device: Literal["auto", "cpu", "cuda"] = _machine("where to train (auto)")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _machine("of matrix products (auto)")
    compile: bool = _machine("use torch.compile (on with CUDA)")
    parallel: Literal["ddp", "fsdp"] = _machine("under torchrun (ddp, or fsdp if it will not fit)")
    micro_batch_size: int = _machine("rows in one forward pass (as many as fit)")
    activation_checkpointing: bool = _machine("recompute activations, to save memory")
    mmap: bool = _machine("map shards into memory (on); turn it off on a network file system")
    peak_tflops: float = _machine("one device's peak, for MFU (known or measured)")

    log_every: int = _output("steps between lines of metrics.jsonl")
    val_every: int = _output("steps between validations")
    val_tokens: int = _output("tokens to validate on")
    save_every: int = _output("steps between checkpoints (as --val-every)")
    save_minutes: float = _output(
        "also save after this long without one (15); 0 for never", least=0
    )
    keep_checkpoints: int = _output("how many of the newest checkpoints to keep (1)")
    tensorboard: bool = _output("also log to RUN/tensorboard")

    def given(self, *rules: OnResume) -> dict[str, Any]:
        """The settings that have a value; with `rules`, only those under one of them."""
        return {
            setting.name: value
            for setting in fields(self)
            if (value := getattr(self, setting.name)) is not None
            and (not rules or setting.metadata["rule"] in rules)
        }

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(**defaults | self.given())

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Settings":
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})  # type: ignore[arg-type]


LENGTHS = ("steps", "tokens", "epochs")
EXCLUSIVE = (("shards", "text"), ("model", "init"), LENGTHS)

# Settings that would silently do nothing without another one's value.
NEEDS = {
    "sophia_rho": ("optimizer", "sophia"),
    "hessian_every": ("optimizer", "sophia"),
    "cooldown": ("schedule", "cooldown"),
    "lfr_phases": ("curriculum", "lfr"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def override(base: Settings, changes: Settings) -> Settings:
    """`changes` over `base`. Giving --tokens, say, also cancels the base's --steps."""
    kept, given = base.given(), changes.given()
    for names in EXCLUSIVE:
        if given.keys() & names:
            kept = {name: value for name, value in kept.items() if name not in names}
    return Settings(**kept | given)
