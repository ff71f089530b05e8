"""The training loop."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch

from shardmill.errors import ShardmillError
from shardmill.training.checkpoint import Saver
from shardmill.training.defaults import check_memory
from shardmill.training.logging import Report, reporting
from shardmill.training.plan import Plan
from shardmill.training.trainer import Trainer


def train(plan: Plan) -> int:
    """Train to the end of the plan, or until a signal. Returns the exit status."""
    check_memory(plan.settings, plan.costs, plan.ranks)
    with ExitStack() as stack:
        stack.enter_context(plan.ranks.device.fast_products())
        report = stack.enter_context(reporting(plan))
        try:
            trainer = Trainer(plan)
            stack.callback(trainer.loader.close)
            report.begin(trainer.step, trainer.loader_state())
            # In this order, so that torchrun's SIGTERM after a failure cannot cut a write short.
            signals = stack.enter_context(_deferred_signals())
            return _run(trainer, report, stack.enter_context(Saver(plan.ranks)), signals)
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {plan.ranks.device.name} ran out of memory: lower --micro-batch-size from "
                f"{plan.settings.micro_batch_size}, or give --activation-checkpointing"
            ) from None


def _run(trainer: Trainer, report: Report, saver: Saver, signals: list[int]) -> int:
    settings, ranks, checkpoint = trainer.settings, trainer.ranks, trainer.plan.checkpoint
    saved_at = time.monotonic()

    def requests() -> tuple[bool, bool]:
        """To stop, and to save. Ranks see these at different moments, and must act at one step."""
        return bool(signals), 0 < 60 * settings.save_minutes <= time.monotonic() - saved_at

    def must_stop() -> bool:
        return bool(ranks.sum(bool(signals)))

    def stop() -> int:
        report.note(f"stopped and saved at step {trainer.step:,}: the same command carries on")
        return 128 + (signal.SIGINT if ranks.sum(signal.SIGINT in signals) else signal.SIGTERM)

    if checkpoint and checkpoint.state.get("owes_validation"):
        if (scores := trainer.validate(must_stop)) is None:
            return stop()
        report.amend(trainer.step, scores)
    while trainer.step < settings.steps:
        started = time.perf_counter()
        metrics, (stopping, is_save_due) = trainer.train_step(requests)
        report.count_step(time.perf_counter() - started, metrics["loss"])
        saver.check()

        step = trainer.step
        last = step == settings.steps
        validating, scores = last or step % settings.val_every == 0, None
        if validating:
            scores = trainer.validate(must_stop)
            stopping = scores is None
        if validating or step == 1 or step % settings.log_every == 0:
            report.log(step, trainer.tokens, metrics | (scores or {}) | trainer.optimizer_metrics())

        is_planned = last or stopping or step % settings.save_every == 0 or trainer.needs_checkpoint
        if is_planned or is_save_due:
            report.mark(step, trainer.loader_state())
            notes = {"by_the_clock": not is_planned, "owes_validation": validating and stopping}
            trainer.save(saver, report.clocks() | notes, wait=last or stopping)
            saved_at = time.monotonic()
            report.plot_if_due()
        if stopping:
            return stop()
    report.finish()
    return 0


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM for the end of the step. A second Ctrl-C stops at once."""
    received: list[int] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
