"""The training loop: steps, and between them validation, logging, callbacks and checkpoints."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from shardmill.console import say
from shardmill.storage.lock import LockLost
from shardmill.training.callbacks.logging import RunLogger
from shardmill.training.callbacks.tasks import ScheduledEvals, eagerly
from shardmill.training.callbacks.validation import Validation
from shardmill.training.checkpoint.files import split_state
from shardmill.training.checkpoint.writer import CheckpointWriter
from shardmill.training.config.plan import TrainPlan
from shardmill.training.machine import within_memory
from shardmill.training.optim import cooldown_start
from shardmill.training.trainer import Metrics, Trainer

Callback = Callable[[Trainer, Metrics], object]
# The steps between two, and a function of `must_stop` that gives None if that cut it short.
Measure = tuple[int | None, Callable[[Callable[[], bool]], Metrics | None]]

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def fit(plan: TrainPlan, callbacks: Sequence[Callback]) -> None:
    """Train to the end of the plan, or until asked to stop.

    After a signal it saves, and then ends as that signal would have ended it.
    """
    settings, device = plan.settings, plan.ranks.device
    with within_memory(settings, device, plan.memory), ExitStack() as stack:
        stack.enter_context(device.fast_matmuls())
        logger = RunLogger(plan, stack)
        trainer = Trainer(plan, stack)
        validation = Validation(plan, trainer.objective)
        if trainer.step < settings.steps:
            trainer.warm_up()
        evals = ScheduledEvals(plan, trainer.model)
        measures: list[Measure] = [
            (settings.val_every, validation.measure),
            (settings.eval_every, evals.score_tasks),
            (settings.sample_every, evals.sample),
        ]
        logger.begin(trainer.step, trainer.loader_state())
        # In this order, so that torchrun's SIGTERM after a failure cannot cut a write short.
        signals = stack.enter_context(_deferred_signals())
        writer = stack.enter_context(CheckpointWriter(plan.ranks, logger.check_lock))
        stack.enter_context(plan.shard_check.in_background())
        if _loop(trainer, measures, logger, writer, callbacks, signals):
            logger.finish(trainer.step, trainer.tokens)
            return
        if trainer.is_main:
            where = f"and saved at step {trainer.step:,}" if trainer.step else "before step 1"
            say(f"stopped {where}: run it again to carry on")
        interrupted, terminated = plan.ranks.sum([number in signals for number in _SIGNALS])
        if interrupted:
            raise KeyboardInterrupt
        if terminated:
            raise SystemExit(128 + signal.SIGTERM)


def _loop(
    trainer: Trainer,
    measures: list[Measure],
    logger: RunLogger,
    writer: CheckpointWriter,
    callbacks: Sequence[Callback],
    signals: list[int],
) -> bool:
    """Returns whether it reached the end."""
    settings, ranks, checkpoint = trainer.settings, trainer.ranks, trainer.plan.checkpoint
    saved_at, any_callbacks = time.monotonic(), bool(ranks.sum(len(callbacks)))

    def fault() -> str | None:
        """What only one rank can know: that it has lost the lock, or found a damaged shard."""
        try:
            logger.check_lock()
        except LockLost as error:
            return str(error)
        return trainer.read_fault or trainer.plan.shard_check.fault

    def requests() -> tuple[bool, bool, bool]:
        """To stop, save and fail. Ranks see these at different moments, and act at one step."""
        is_save_due = 0 < 60 * settings.save_minutes <= time.monotonic() - saved_at
        return bool(signals), is_save_due, bool(fault())

    def due() -> list[Measure]:
        step, last = trainer.step, trainer.step == settings.steps
        return [(every, take) for every, take in measures if every and (last or step % every == 0)]

    def evaluate(wanted: list[Measure]) -> Metrics | None:
        scores: Metrics = {}
        for _, take in wanted:
            if (more := take(lambda: bool(ranks.sum(bool(signals))))) is None:
                return None
            trainer.require_finite("validation loss", more.get("val_loss", 0))
            scores |= more
        return scores

    last_at_peak = cooldown_start(settings)
    if checkpoint and checkpoint.state.get("owes_validation"):
        if (scores := evaluate(due() or measures[:1])) is None:
            return False
        logger.amend(trainer.step, scores)
    if settings.init and not checkpoint:  # so that the log shows what fine-tuning changed
        if (scores := evaluate(measures[:1])) is None:
            return False
        logger.log_start(scores)
    while trainer.step < settings.steps:
        started = time.perf_counter()
        metrics, (stopping, is_save_due, has_failed) = trainer.train_step(requests)
        if has_failed:
            ranks.raise_together(fault())
        logger.count_step(trainer.step, time.perf_counter() - started, metrics["loss"])
        writer.check()
        if trainer.step == 1:  # a state that cannot be saved shows now, and not hours later
            split_state(trainer.model, trainer.optimizers)

        step, last = trainer.step, trainer.step == settings.steps
        owes_validation = False
        if wanted := due():
            scores = evaluate(wanted)
            stopping = owes_validation = scores is None
            metrics |= scores or {}
        if wanted or step == 1 or step % settings.log_every == 0:
            for hook in trainer.hooks:
                metrics |= getattr(hook, "logged_metrics", lambda _: {})(trainer)
            logger.log(metrics)
        if any_callbacks:
            _call_back(callbacks, trainer, metrics)
            stopping |= bool(ranks.sum(trainer.is_asked_to_stop)) and not last

        if last:
            trainer.plan.shard_check.finish(must_stop=lambda: bool(signals))
        is_planned = last or stopping or step % settings.save_every == 0 or trainer.needs_checkpoint
        is_planned |= step == last_at_peak
        if is_planned or is_save_due:
            logger.log_settings()
            logger.log_loader_state(step, trainer.loader_state())
            notes = {"by_the_clock": not is_planned, "owes_validation": owes_validation}
            notes |= {"before_cooldown": step == last_at_peak}
            trainer.save(writer, logger.state_dict() | notes, wait=last or stopping)
            saved_at = time.monotonic()
            logger.plot_if_due()
        if stopping:
            return False
    return True


def _call_back(callbacks: Sequence[Callback], trainer: Trainer, metrics: Metrics) -> None:
    """A callback may use the model as it likes, and the next step will not notice."""
    with eagerly(trainer.plan):
        for callback in callbacks:
            callback(trainer, dict(metrics))
    if not trainer.model.training:
        trainer.model.train()
    trainer.model.zero_grad()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM for the end of the step. A second Ctrl-C stops at once."""
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
