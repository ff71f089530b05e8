"""Reports on a run: the progress bar, the lines on the terminal, and metrics.jsonl."""

import json
import math
import time
from contextlib import AbstractContextManager
from dataclasses import astuple, replace

import xxhash

from shardmill.console import Progress, plural, printable, report, say, short
from shardmill.evals.tasks import EvalTask, describe_scores
from shardmill.training.callbacks.step import Step
from shardmill.training.checkpoint.logs import Entry
from shardmill.training.checkpoint.run_folder import RunFolder
from shardmill.training.checkpoint.state import CheckpointState, LossWindow
from shardmill.training.config.run_config import RunConfig
from shardmill.training.distributed import Ranks
from shardmill.training.trainer import Trainer


class Logger:
    """Keeps time on every rank. Only the first, which has the `folder`, prints and writes."""

    def __init__(
        self,
        config: RunConfig,
        state: CheckpointState,
        folder: RunFolder | None,
        tasks: dict[str, EvalTask],
        ranks: Ranks,
    ) -> None:
        self._config, self._folder = config, folder
        self._started, self._has_trained = time.monotonic(), False
        self._seconds, self._earlier_wall_seconds = state.seconds, state.wall_seconds
        self._steps_since_log, self._seconds_at_log = 0, state.seconds
        self._unlogged, self._unprinted = state.unlogged, state.unprinted
        peak_tflops = config.machine.peak_tflops or ranks.device.peak_tflops()
        self._peak_flops = ranks.world_size * peak_tflops * 1e12
        self._task_texts = {name: _checksum(task) for name, task in tasks.items()}
        self._progress: Progress | None = None

    def progress_bar(self, step: int) -> AbstractContextManager:
        per_step = self._config.tokens_per_step
        total = self._config.length.steps * per_step
        self._progress = Progress("train", total, "tokens", step * per_step)
        return self._progress

    def after_step(self, trainer: Trainer, step: Step) -> None:
        self._count(step)
        is_due = step.number == 1 or step.number % self._config.output.log_every == 0
        if not is_due and step.scores is None:
            return
        for hook in trainer.hooks:
            if hasattr(hook, "logged_metrics"):
                step.metrics |= hook.logged_metrics(trainer)
        if self._folder:
            self._write(self._folder, step, self._entry(step))

    def log_before_training(self, step: Step, counts_bytes: bool) -> None:
        """Log scores that were taken before this start's first step.

        They go into a new line at step 0, and otherwise into the line that the step has.
        """
        if not self._folder or not step.scores:
            return
        if step.number == 0:
            counted = {"bytes": 0} if counts_bytes else {}
            entry = {"step": 0, "tokens": 0, **counted, **step.scores, "seconds": 0.0}
            self._write(self._folder, step, entry)
            return
        entries = self._folder.metrics.read()
        if entries and entries[-1]["step"] == step.number:
            self._folder.check_lock()
            self._folder.metrics.replace(entries[:-1])
            self._write(self._folder, step, entries[-1] | step.scores)

    def with_progress(self, state: CheckpointState) -> CheckpointState:
        """Return `state` with the logger's own part of it up to date."""
        return replace(
            state,
            seconds=self._seconds,
            wall_seconds=self._wall_seconds(),
            unlogged=self._unlogged,
            unprinted=self._unprinted,
        )

    def print_summary(self, step: int, tokens: int) -> None:
        if not (folder := self._folder):
            return
        seconds = self._wall_seconds()
        last = next((entry for entry in folder.metrics.read() if entry["step"] == step), {})
        report(
            f"{folder.path}: {plural(step, 'step')} and {short(tokens)} tokens in "
            f"{seconds:,.0f} s; {_summary(last | self._speed(tokens / seconds))}"
        )

    def _count(self, step: Step) -> None:
        self._seconds += step.seconds
        self._steps_since_log, self._has_trained = self._steps_since_log + 1, True
        loss = step.metrics["loss"]
        if not math.isnan(loss):  # a step with no target has no loss
            self._unlogged = self._unlogged.plus(step.number, loss)
            self._unprinted = self._unprinted.plus(step.number, loss)
        if self._progress:
            note = "no target" if math.isnan(loss) else f"loss {loss:.4f}"
            self._progress.advance(self._config.tokens_per_step, note)

    def _entry(self, step: Step) -> Entry:
        """Return the step's line, which also sums up the steps since the last line."""
        tokens, window = self._steps_since_log * self._config.tokens_per_step, self._unlogged
        entry = step.metrics | (step.scores or {})
        if not entry["targets"]:  # JSON has no NaN
            entry["loss"] = None
        entry |= {
            "mean_loss": window.mean_loss,
            "max_loss": window.max_loss,
            "max_loss_step": window.max_loss_step,
            "seconds": round(self._seconds, 3),
            **self._speed(tokens / (self._seconds - self._seconds_at_log)),
        }
        self._steps_since_log, self._seconds_at_log, self._unlogged = 0, self._seconds, LossWindow()
        return entry

    def _write(self, folder: RunFolder, step: Step, entry: Entry) -> None:
        if "tasks" in entry:
            entry = entry | {"task_text": self._task_texts}
        folder.check_lock()
        folder.metrics.append(entry)
        step.log_entry = entry

        where = f"step {step.number:,}/{self._config.length.steps:,}"
        if step.number == 1 or entry.keys() & {"val_loss", "source_val_loss", "val_set_bpb"}:
            say(f"{where}: {_summary(entry, self._unprinted)}")
            self._unprinted = LossWindow()
        for name, scores in entry.get("tasks", {}).items():
            say(f"{where}: {name} {describe_scores(scores)}")
        for sample in entry.get("samples", ()):
            say(printable(f"{where}: {sample['prompt']!r} -> {sample['text']!r}"), has_data=True)

    def _wall_seconds(self) -> float:
        """Return the time of all the run's starts. One that takes no step does not count."""
        own = time.monotonic() - self._started if self._has_trained else 0
        return self._earlier_wall_seconds + own

    def _speed(self, tokens_per_second: float) -> dict[str, float]:
        mfu = tokens_per_second * self._config.flops_per_token / self._peak_flops
        return {"tokens_per_second": round(tokens_per_second, 1), "mfu": mfu}


def _checksum(task: EvalTask) -> str:
    """Return a checksum of a task's examples, by which `compare` matches two runs' scores."""
    examples = [astuple(example) for example in task.examples]
    return xxhash.xxh3_64_hexdigest(json.dumps(examples).encode())


def _summary(entry: Entry, window: LossWindow | None = None) -> str:
    formats = {"loss": "loss {:.4f}", "val_loss": "val loss {:.4f}", "val_bpb": "{:.4f} bits/byte"}
    parts = ["no target"] if entry.get("targets") == 0 else []
    parts += [text.format(entry[n]) for n, text in formats.items() if entry.get(n) is not None]
    if window and window.steps > 1:
        worst = f"worst {window.max_loss:.4f} at step {window.max_loss_step:,}"
        parts[0] += f" (mean {window.mean_loss:.4f}, {worst})"
    parts += [f"{name} {loss:.4f}" for name, loss in entry.get("source_val_loss", {}).items()]
    parts += [f"{name} {bpb:.4f} bits/byte" for name, bpb in entry.get("val_set_bpb", {}).items()]
    if "mfu" in entry:
        parts += [f"{short(entry['tokens_per_second'])} tokens/s", f"MFU {entry['mfu']:.0%}"]
    return ", ".join(parts)
