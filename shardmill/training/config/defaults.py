"""What the trainer chooses where the user did not. Each step fills in a few more settings."""

import bisect
import math
from collections.abc import Callable
from typing import Any

from shardmill.console import short
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import parse_schedule
from shardmill.model.device import Device
from shardmill.training.config.options import OPTIMIZERS, Settings
from shardmill.training.config.recipe import follow_recipe
from shardmill.training.costs import Costs
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import DEFAULT_PHASES

_SIZED_BY_DEPTH = ("speedrun", "speedrun-plus")
_HEAD_SIZE, _WIDTH_PER_LAYER, _LONGEST_ROW = 128, 64, 2048
_ROW_MULTIPLE = 64
_CPU_FLOPS = 8e12  # a minute or two on two cores
# Tokens for each parameter outside the embedding tables and the head.
_TOKENS_PER_PARAMETER = 20
_TOKENS_PER_PARAMETER_BY_DEPTH = 8.5  # which gives nanochat's 5.8B tokens at depth 24
_MOST_EPOCHS = 4  # beyond this, repeated data teaches little
_FEWEST_STEPS = 10
# nanochat's rule for the batch: 512K tokens in a run of 1.32B, and a power of the run's length.
_KNOWN_BATCH, _KNOWN_RUN, _BATCH_EXPONENT = 2**19, 1.32e9, 0.383
_STEPS_OF_A_SHORT_RUN = 250
_CPU_BATCH, _GPU_BATCHES = 2048, (2**14, 2**19)  # in tokens


def choose_model(settings: Settings, device: Device, corpus: Corpus) -> None:
    """Choose a preset, unless there is one or --init."""
    if settings.depth and (settings.init or settings.model not in (None, *_SIZED_BY_DEPTH)):
        raise SettingError(
            f"{named('depth')} sizes {' or '.join(_SIZED_BY_DEPTH)}, and not "
            f"{settings.init or settings.model}: drop one, or give {named('layers')}",
            "depth",
        )
    if not settings.model and not settings.init:
        is_large = settings.depth or (device.is_cuda and corpus.epoch_tokens >= 50e6)
        settings.set_defaults(model="speedrun" if is_large else "speedrun-tiny")


def shape_by_depth(settings: Settings) -> dict[str, Any]:
    """Return the shape that --depth stands for. At 12 it is that of `speedrun`."""
    if not settings.depth:
        return {}
    heads = math.ceil(_WIDTH_PER_LAYER * settings.depth / _HEAD_SIZE)
    width = settings.shape.get("width", heads * _HEAD_SIZE)
    return {
        "layers": settings.depth,
        "width": width,
        "heads": max(width // _HEAD_SIZE, 1),
        "context": min(_power_of_two_below(2 * width), _LONGEST_ROW),
    }


def choose_rows(
    settings: Settings,
    context: int,
    longest: int,
    device: Device,
    corpus: Corpus,
    can_mask: Callable[[], bool] = lambda: True,
) -> None:
    """Choose the row's length, its packing and the document mask.

    `context` is the model's, and conversations may make the row as long as `longest`.
    """
    usual = min(context, _LONGEST_ROW if device.is_cuda or settings.depth else 256)
    if corpus.has_mask:
        # Each reply is trained with its own question, and with no other conversation in view.
        if settings.document_mask is None:
            settings.document_mask = can_mask()
            settings.set_defaults(packing="best-fit" if settings.document_mask else "one-per-row")
        settings.set_defaults(packing="best-fit")
        if not settings.seq_len:
            least = _ROW_MULTIPLE if settings.packing == "one-per-row" else usual
            settings.seq_len = min(max(least, _row_for_conversations(corpus)), longest)
    settings.set_defaults(
        seq_len=usual, packing="concat", document_mask=False, curriculum="none", seed=0
    )
    if settings.curriculum == "lfr":
        settings.set_defaults(lfr_phases=DEFAULT_PHASES)


def _row_for_conversations(corpus: Corpus) -> int:
    """Return a row that holds them all. A few very long ones do not set it, as all would pay."""
    fitting, row = math.ceil(corpus.longest_conversation() / _ROW_MULTIPLE) * _ROW_MULTIPLE, 4096
    while row < fitting and any(
        each.reply_tokens > each.all_reply_tokens / 100 for each in corpus.left_out(row).values()
    ):
        row *= 2
    return min(fitting, row)


def choose_batch(settings: Settings, costs: Costs, ranks: Ranks, corpus: Corpus) -> None:
    """Choose the rows of a step by the run's length, so that any number of ranks gets the same."""
    if not settings.batch_size:
        run_tokens = _tokens_asked_for(settings, costs, ranks.device, corpus)
        tokens = _batch_tokens(run_tokens, settings, ranks.device)
        if not settings.has_length:
            tokens = min(tokens, run_tokens / _FEWEST_STEPS)
        rows = _power_of_two_below(tokens / settings.seq_len)
        settings.set_defaults(batch_size=max(rows, ranks.world_size))
    if settings.batch_size < ranks.world_size:
        raise SettingError(
            f"{named('batch_size')} counts all ranks' rows: give {ranks.world_size} or more",
            "batch_size",
        )


def choose_steps(
    settings: Settings, costs: Costs, device: Device, corpus: Corpus
) -> tuple[int, str]:
    """Return the default length, and the reason for it."""
    per_step = settings.batch_size * settings.seq_len
    wanted = max(int(_tokens_for_model(settings, costs, device)), _FEWEST_STEPS * per_step)
    tokens = _tokens_for_data(settings, corpus, wanted)
    reason = "the default for this model"
    if tokens < wanted:
        reason = f"all that the data allows of the default {short(wanted)}"
    return max(tokens // per_step, 1), reason


def _tokens_asked_for(settings: Settings, costs: Costs, device: Device, corpus: Corpus) -> float:
    """Return the run's length. Where that depends on the batch, return the default one."""
    if settings.tokens or settings.epochs:
        return settings.tokens or settings.epochs * corpus.epoch_tokens
    tokens = _tokens_for_model(settings, costs, device)
    if settings.depth and settings.steps:
        return tokens
    if not settings.depth and not device.is_cuda:
        tokens = max(tokens, _FEWEST_STEPS * _CPU_BATCH)
    return _tokens_for_data(settings, corpus, int(tokens))


def _tokens_for_model(settings: Settings, costs: Costs, device: Device) -> float:
    if settings.depth:
        return _TOKENS_PER_PARAMETER_BY_DEPTH * costs.hidden_parameters
    if device.is_cuda:
        return _TOKENS_PER_PARAMETER * costs.hidden_parameters
    return _CPU_FLOPS / costs.flops_per_token


def _tokens_for_data(settings: Settings, corpus: Corpus, wanted: int) -> int:
    """Return the longest run, up to `wanted` tokens, that repeats no source too often."""

    def repeats_too_often(tokens: int) -> bool:
        drawn = parse_schedule(corpus.weights, settings.mix_entries, tokens).tokens_until(tokens)
        return any(own > _MOST_EPOCHS * size for own, size in zip(drawn, corpus.sizes, strict=True))

    if settings.init:
        wanted = min(wanted, corpus.epoch_tokens)
    return bisect.bisect(range(1, wanted + 1), False, key=repeats_too_often)


def _batch_tokens(run_tokens: float, settings: Settings, device: Device) -> float:
    if not device.is_cuda and not settings.depth:
        return _CPU_BATCH
    best = _KNOWN_BATCH * (max(run_tokens, 1) / _KNOWN_RUN) ** _BATCH_EXPONENT
    tokens = min(2 ** round(math.log2(best)), run_tokens / _STEPS_OF_A_SHORT_RUN)
    least, most = (_CPU_BATCH, math.inf) if settings.depth else _GPU_BATCHES
    return min(max(tokens, least), most)


def _power_of_two_below(number: float) -> int:
    return 2 ** int(math.log2(max(number, 1)))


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


def choose_output(settings: Settings, sources: int) -> None:
    tokens = settings.steps * settings.batch_size * settings.seq_len
    # Held-out text is found by reading a hundred times as much.
    val_tokens = min(max(8192, tokens // 100), 2**18 if settings.text else 2**22)
    settings.set_defaults(
        log_every=10 if settings.steps >= 100 else 1,
        val_every=min(max(10, settings.steps // 50 * 10), 250),
        # Up to four sources get as much each as one alone, so that such runs compare.
        val_tokens=math.ceil(val_tokens / math.ceil(sources / 4)),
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
