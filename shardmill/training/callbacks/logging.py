"""What a run tells and leaves behind: progress, metrics.jsonl, the plot and the trackers."""

import json
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, astuple, dataclass
from typing import Any

import xxhash

from shardmill.console import Progress, plural, printable, report, say, short
from shardmill.errors import named
from shardmill.evals.tasks import EvalTask, describe_scores
from shardmill.storage.atomic import atomic_folder, write_atomically
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import LockLost, locked
from shardmill.training.callbacks.plots import plot_losses
from shardmill.training.callbacks.trackers import Tracker, open_trackers
from shardmill.training.checkpoint.checksums import write_checksums
from shardmill.training.checkpoint.files import FORMAT_VERSION
from shardmill.training.checkpoint.run_folder import LOADER_STATES, METRICS, StepLog, check_no_links
from shardmill.training.config.plan import TrainPlan

_SECONDS_BETWEEN_PLOTS = 120


@dataclass
class LossWindow:
    """The losses of the steps since a line was last written. Steps with no target have none."""

    steps: int = 0
    total: float = 0.0
    max_loss: float | None = None
    max_loss_step: int | None = None

    def add(self, step: int, loss: float) -> None:
        if not math.isnan(loss):
            self.steps, self.total = self.steps + 1, self.total + loss
            if self.max_loss is None or loss > self.max_loss:
                self.max_loss, self.max_loss_step = loss, step

    def metrics(self) -> dict[str, Any]:
        mean = self.total / self.steps if self.steps else None
        return {"mean_loss": mean, "max_loss": self.max_loss, "max_loss_step": self.max_loss_step}


class RunLogger:
    """Keeps time on every rank. Only the first one prints, writes and holds the lock."""

    def __init__(self, plan: TrainPlan, stack: ExitStack) -> None:
        self._plan, self._stack, self._is_main = plan, stack, plan.ranks.is_main
        check_no_links(plan.folder)
        # It raises once the folder is no longer this run's, and comes before every write.
        self.check_lock: Callable[[], None] = lambda: None
        if self._is_main:
            in_use = (
                f"another process is training in {plan.folder}: wait, or give another "
                f"{named('out')}"
            )
            lock = locked(folder_at(plan.folder), str(plan.folder), name=".lock", in_use=in_use)
            self.check_lock = stack.enter_context(lock)
        self._metrics = StepLog(plan.folder / METRICS)
        self._loader_states = StepLog(plan.folder / LOADER_STATES)
        before: dict[str, Any] = plan.checkpoint.state if plan.checkpoint else {"seconds": 0.0}
        self.seconds: float = before["seconds"]  # in training steps
        self._wall_before = before.get("wall_seconds", self.seconds)
        self._started, self._has_trained = time.monotonic(), False
        self._steps_since_log, self._seconds_at_log = 0, self.seconds
        self._unlogged = LossWindow(**before.get("window", {}))
        self._unprinted = LossWindow(**before.get("unprinted", {}))
        self._peak_tflops = plan.settings.peak_tflops or plan.ranks.device.peak_tflops()
        self._plotted = time.monotonic()
        self._settings_toml = ""  # as it was last written
        self._progress: Progress | None = None
        self._trackers: list[Tracker] = []
        self._task_texts = {name: _checksum(task) for name, task in plan.tasks.items()}

    def begin(self, step: int, loader_state: Any) -> None:
        """The first write, once everything that could refuse the run has had its say."""
        plan = self._plan
        if not self._is_main:
            return
        self.check_lock()
        if not step and any(entry["step"] for entry in self._metrics.read()):
            say(f"{plan.folder} was begun before, but has no checkpoint: starting again")
        history = StepLog(plan.earlier_run / METRICS).read(until=step) if step else []
        self._loader_states.replace(StepLog(plan.earlier_run / LOADER_STATES).read(until=step - 1))
        self._trackers = open_trackers(plan, history, self._stack)
        folder = plan.folder / "tokenizer"
        if plan.corpus.tokenizer and not (step and folder.exists()):
            with atomic_folder(folder, folder.with_suffix(".partial")) as draft:
                plan.corpus.tokenizer.save(draft)
                write_checksums(draft)
        self.log_settings()
        self._metrics.replace(history)
        self.log_loader_state(step, loader_state)
        self._stack.callback(self._plot_at_exit)
        total, done = (steps * plan.tokens_per_step for steps in (plan.settings.steps, step))
        self._progress = self._stack.enter_context(Progress("train", total, "tokens", done))

    def count_step(self, step: int, seconds: float, loss: float) -> None:
        self._unlogged.add(step, loss)
        self._unprinted.add(step, loss)
        self.seconds += seconds
        self._steps_since_log, self._has_trained = self._steps_since_log + 1, True
        if self._progress:
            note = "no target" if math.isnan(loss) else f"loss {loss:.4f}"
            self._progress.advance(self._plan.tokens_per_step, note)

    def state_dict(self) -> dict[str, Any]:
        """The time in steps, and in all, over every start of the run; and the unlogged losses."""
        since = time.monotonic() - self._started if self._has_trained else 0
        clocks = {"seconds": self.seconds, "wall_seconds": self._wall_before + since}
        return clocks | {"window": asdict(self._unlogged), "unprinted": asdict(self._unprinted)}

    def log(self, metrics: dict[str, Any]) -> None:
        if self._is_main:
            tokens = self._steps_since_log * self._plan.tokens_per_step
            rates = self._rates(tokens / (self.seconds - self._seconds_at_log))
            self._steps_since_log, self._seconds_at_log = 0, self.seconds
            if not metrics["targets"]:  # JSON has no NaN
                metrics = metrics | {"loss": None}
            losses, self._unlogged = self._unlogged.metrics(), LossWindow()
            self._write(metrics | losses | {"seconds": round(self.seconds, 3)} | rates)

    def log_start(self, scores: dict[str, Any]) -> None:
        """Log the validation of the weights that the run begins with."""
        if self._is_main and scores:
            counted = {"bytes": 0} if self._plan.corpus.tokenizer else {}
            self._write({"step": 0, "tokens": 0, **counted, **scores, "seconds": 0.0})

    def amend(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to the line of `step`, which is the last one."""
        for entry in self._metrics.read() if self._is_main else ():
            if entry["step"] == step:
                self.check_lock()
                self._metrics.replace(self._metrics.read(until=step - 1))
                self._write(entry | metrics)

    def _write(self, entry: dict[str, Any]) -> None:
        step = entry["step"]
        self.check_lock()
        if "tasks" in entry:
            entry = entry | {"task_text": self._task_texts}
        self._metrics.append(entry)
        for tracker in self._trackers:
            tracker(entry)
        where = f"step {step:,}/{self._plan.settings.steps:,}"
        if step == 1 or entry.keys() & {"val_loss", "source_val_loss"}:
            say(f"{where}: {_summary(entry, self._unprinted)}")
            self._unprinted = LossWindow()
        for name, scores in entry.get("tasks", {}).items():
            say(f"{where}: {name} {describe_scores(scores)}")
        for sample in entry.get("samples", ()):
            say(printable(f"{where}: {sample['prompt']!r} -> {sample['text']!r}"), has_data=True)

    def log_settings(self) -> None:
        """Write settings.toml, and again if a step that ran out of memory has changed them."""
        if self._is_main and (text := self._plan.settings_toml()) != self._settings_toml:
            self.check_lock()
            write_atomically(self._plan.folder / "settings.toml", text.encode())
            self._settings_toml = text

    def log_loader_state(self, step: int, loader_state: Any) -> None:
        """Note the state from which `shardmill trace` replays the steps that follow."""
        if not self._is_main:
            return
        entry = {"settings": self._plan.settings.given(), "loader": loader_state}
        entry |= {"first_version": self._plan.first_version, "record": self._plan.record}
        entry |= self._plan.mix_history()
        self.check_lock()
        self._loader_states.append({"step": step, "version": FORMAT_VERSION, **entry})
        self._loader_states.flush()
        self._metrics.flush()

    def plot_if_due(self) -> None:
        if self._is_main and time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def finish(self, step: int, tokens: int) -> None:
        if not self._is_main:
            return
        if (plot := self._plan.folder / "loss.png").exists():
            say(f"the losses are plotted in {plot}")
        seconds = self.state_dict()["wall_seconds"]
        last = next((entry for entry in self._metrics.read() if entry["step"] == step), {})
        report(
            f"{self._plan.folder}: {plural(step, 'step')} and {short(tokens)} tokens in "
            f"{seconds:,.0f} s; {_summary(last | self._rates(tokens / seconds))}"
        )

    def _rates(self, tokens_per_second: float) -> dict[str, float]:
        plan = self._plan
        flops = tokens_per_second * plan.costs.flops_per_token
        mfu = flops / (plan.ranks.world_size * self._peak_tflops * 1e12)
        return {"tokens_per_second": round(tokens_per_second, 1), "mfu": mfu}

    def _plot(self) -> None:
        self._plotted = time.monotonic()
        try:
            image = plot_losses(self._metrics.read(), self._plan.folder.resolve().name)
        except ImportError:
            say("no loss plot: matplotlib is not installed")
            self._plotted = float("inf")
            return
        if image:
            self.check_lock()
            write_atomically(self._plan.folder / "loss.png", image)

    def _plot_at_exit(self) -> None:
        with suppress(LockLost):  # that error is already on its way out
            self.check_lock()
            self._plot()


def _checksum(task: EvalTask) -> str:
    examples = [astuple(example) for example in task.examples]
    return xxhash.xxh3_64_hexdigest(json.dumps(examples).encode())


def _summary(entry: dict[str, Any], window: LossWindow | None = None) -> str:
    formats = {"loss": "loss {:.4f}", "val_loss": "val loss {:.4f}", "val_bpb": "{:.4f} bits/byte"}
    parts = [text.format(entry[n]) for n, text in formats.items() if entry.get(n) is not None]
    parts = ["no target", *parts] if entry.get("targets") == 0 else parts
    if window and window.steps > 1:
        words = " (mean {mean_loss:.4f}, worst {max_loss:.4f} at step {max_loss_step:,})"
        parts[0] += words.format(**window.metrics())
    parts += [f"{name} {loss:.4f}" for name, loss in entry.get("source_val_loss", {}).items()]
    if "mfu" in entry:
        parts += [f"{short(entry['tokens_per_second'])} tokens/s", f"MFU {entry['mfu']:.0%}"]
    return ", ".join(parts)
