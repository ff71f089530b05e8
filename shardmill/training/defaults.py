"""What the trainer chooses where the user did not. Each step fills in a few more settings."""

import math

from shardmill.errors import SettingError
from shardmill.model.device import Device
from shardmill.training.config import OPTIMIZERS, Settings
from shardmill.training.costs import Costs
from shardmill.training.curriculum import DEFAULT_PHASES
from shardmill.training.data import Corpus
from shardmill.training.distributed import Ranks
from shardmill.training.recipe import follow_recipe

_CPU_FLOPS = 8e12  # a minute or two on two cores
_TOKENS_PER_PARAMETER = 20  # outside the embedding tables and the head
_MOST_EPOCHS = 4  # beyond this, repeated data teaches little


def choose_batch(settings: Settings, context: int, ranks: Ranks, corpus: Corpus) -> None:
    on_cpu, data_tokens = not ranks.device.is_cuda, corpus.epoch_tokens
    # A reply that is cut off from its question teaches the model to answer nothing.
    if corpus.is_chat and corpus.can_keep_documents_whole and settings.curriculum != "lfr":
        settings.set_defaults(packing="best-fit")
    settings.set_defaults(
        seq_len=min(context, 256 if on_cpu else 2048),
        packing="concat",
        document_mask=False,
        curriculum="none",
        seed=0,
    )
    # A GPU takes up to half a million tokens a step, and fewer if that leaves few steps.
    tokens = 2048 if on_cpu else min(max(2**14, (settings.tokens or data_tokens) / 4000), 2**19)
    rows = 2 ** int(math.log2(max(tokens / settings.seq_len, 1)))
    if settings.curriculum == "lfr":
        settings.set_defaults(lfr_phases=DEFAULT_PHASES)
    settings.set_defaults(batch_size=max(rows, ranks.world_size))
    if settings.batch_size < ranks.world_size:
        raise SettingError(f"--batch-size counts all ranks' rows: give {ranks.world_size} or more")


def choose_steps(settings: Settings, costs: Costs, device: Device, data_tokens: float) -> int:
    if device.is_cuda:
        tokens = float(_TOKENS_PER_PARAMETER * costs.hidden_parameters)
    else:
        tokens = _CPU_FLOPS / costs.flops_per_token
    tokens = min(tokens, (1 if settings.init else _MOST_EPOCHS) * data_tokens)
    return max(10, int(tokens / (settings.batch_size * settings.seq_len)))


def choose_learning(settings: Settings, width: int, is_pretrained: bool) -> None:
    is_speedrun = (settings.model or "").startswith("speedrun")
    settings.set_defaults(optimizer="muon" if is_speedrun else "adamw")
    if is_speedrun and settings.optimizer == "muon":
        follow_recipe(settings, width)
    if usual := OPTIMIZERS.get(settings.optimizer):
        settings.set_defaults(
            lr=1e-4 if is_pretrained else float(f"{usual.lr(width):.2g}"),
            betas=usual.betas,
            weight_decay=usual.weight_decay,
            decay_all=False,
            schedule=usual.schedule,
        )
    settings.default_to_one_rate()
    settings.set_defaults(clip=1.0, schedule="cosine", warmup=min(settings.steps // 10, 2000))
    if settings.schedule == "cooldown":
        settings.set_defaults(cooldown=0.6)
    settings.set_defaults(final_lr=0.1 if settings.schedule == "cosine" else 0.0)


def choose_output(settings: Settings) -> None:
    tokens = settings.steps * settings.batch_size * settings.seq_len
    settings.set_defaults(
        log_every=10 if settings.steps >= 100 else 1,
        val_every=min(max(10, settings.steps // 50 * 10), 250),
        # Held-out text is found by reading a hundred times as much.
        val_tokens=min(max(8192, tokens // 100), 2**18 if settings.text else 2**22),
        save_minutes=15,
        keep_checkpoints=1,
        tensorboard=False,
    )
    settings.set_defaults(save_every=settings.val_every)
    if settings.shards:
        settings.set_defaults(keep_val_copies=False)
    if settings.has_tasks:
        settings.set_defaults(eval_every=4 * settings.val_every)
    if settings.sample_prompt:
        settings.set_defaults(sample_every=settings.val_every)
