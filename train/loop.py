"""The training loop."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch

from shardmill.errors import ShardmillError
from train.defaults import check_memory
from train.plan import Plan
from train.report import Report, reporting
from train.trainer import Trainer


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
            return _run(trainer, report, stack.enter_context(_deferred_signals()))
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {plan.ranks.device.name} ran out of memory: lower --micro-batch-size from "
                f"{plan.settings.micro_batch_size}, or give --activation-checkpointing"
            ) from None


def _run(trainer: Trainer, report: Report, signals: list[int]) -> int:
    settings, ranks = trainer.settings, trainer.ranks
    while trainer.step < settings.steps:
        started = time.perf_counter()
        metrics = trainer.train_step()
        ranks.device.synchronize()
        report.count_step(time.perf_counter() - started, metrics["loss"])

        step = trainer.step
        last = step == settings.steps
        if last or step % settings.val_every == 0:
            metrics |= trainer.validate()
        if last or step == 1 or step % settings.log_every == 0 or "val_loss" in metrics:
            report.log(step, trainer.tokens, metrics | trainer.optimizer_metrics())

        # Ranks get a signal at different moments, and must all stop at the same step.
        received = ranks.sum([signal.SIGINT in signals, signal.SIGTERM in signals])
        stopping = bool(received.any()) and not last
        if last or stopping or step % settings.save_every == 0 or trainer.needs_checkpoint:
            report.mark(step, trainer.loader_state())
            trainer.save(report.seconds)
        if stopping:
            report.note(f"stopped and saved at step {step:,}: the same command carries on")
            return 128 + (signal.SIGINT if received[0] else signal.SIGTERM)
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
