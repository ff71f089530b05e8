"""Chooses how often a run logs, validates, saves, scores its tasks and writes samples."""

import math

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.evals.tasks import EvalTask, read_tasks
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import EvalsConfig, OutputConfig


def choose_output(known: Settings, steps: int, tokens_per_step: int, sources: int) -> OutputConfig:
    val_every = known.val_every or min(max(10, steps // 50 * 10), 250)
    # Validate on 1% of the run. Text gets less, as finding its held-out part means reading it all.
    most = 2**18 if known.text else 2**22
    val_tokens = min(max(8192, steps * tokens_per_step // 100), most)
    return known.section(
        OutputConfig,
        log_every=10 if steps >= 100 else 1,
        val_every=val_every,
        # Up to four sources each get as much as one alone would, so that such runs compare.
        val_tokens=math.ceil(val_tokens / math.ceil(sources / 4)),
        keep_val_copies=False if known.shards else None,
        save_every=val_every,
    )


def choose_evals(known: Settings, val_every: int, has_tokenizer: bool) -> EvalsConfig:
    has_tasks = bool(known.lambada or known.hellaswag or known.task)
    for name in ("eval_every", "eval_limit"):
        if getattr(known, name) and not has_tasks:
            raise SettingError(
                f"{named(name)} needs {named('lambada')}, {named('hellaswag')} or {named('task')}",
                name,
            )
    evals = known.section(
        EvalsConfig,
        eval_every=4 * val_every if has_tasks else None,
        sample_every=val_every if known.sample_prompt else None,
    )
    if (evals.eval_every or evals.sample_every) and not has_tokenizer:
        raise SettingError(
            f"tasks and samples are text, so they need {named('tokenizer')}", "tokenizer"
        )
    return evals


def open_tasks(evals: EvalsConfig) -> dict[str, EvalTask]:
    """Read the tasks now, so that a mistake in a file shows before training."""
    if not evals.eval_every:
        return {}
    try:
        return read_tasks(vars(evals), evals.task, evals.eval_limit)
    except FileNotFoundError as error:
        raise ShardmillError(
            f"there is no {error.filename}: give the task's path, or {named('eval_every', 0)}"
        ) from None
