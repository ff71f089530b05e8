"""What a run tells and leaves behind: progress, metrics.jsonl, the plot and TensorBoard."""

import io
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.atomic import atomic_folder, write_atomically
from shardmill.io.console import Progress, plural, report, say, short
from shardmill.io.folder import folder_at
from shardmill.io.lock import LockLost, locked
from shardmill.training.checkpoint import FORMAT_VERSION
from shardmill.training.checksums import write_checksums
from shardmill.training.plan import TrainPlan
from shardmill.training.run_folder import LOADER_STATES, METRICS, StepLog

_SECONDS_BETWEEN_PLOTS = 120


class RunLogger:
    """Keeps time on every rank. Only the first one prints, writes and holds the lock."""

    def __init__(self, plan: TrainPlan, stack: ExitStack) -> None:
        self._plan, self._stack, self._is_main = plan, stack, plan.ranks.is_main
        # It raises once the folder is no longer this run's, and comes before every write.
        self.check_lock: Callable[[], None] = lambda: None
        if self._is_main:
            in_use = f"another process is training in {plan.folder}: wait, or give another --out"
            lock = locked(folder_at(plan.folder), str(plan.folder), name=".lock", in_use=in_use)
            self.check_lock = stack.enter_context(lock)
        self._metrics = StepLog(plan.folder / METRICS)
        self._loader_states = StepLog(plan.folder / LOADER_STATES)
        before = plan.checkpoint.state if plan.checkpoint else {"seconds": 0.0}
        self.seconds: float = before["seconds"]  # in training steps
        self._wall_before = before.get("wall_seconds", self.seconds)
        self._started, self._has_trained = time.monotonic(), False
        self._steps_since_log, self._seconds_at_log = 0, self.seconds
        self._peak_tflops = plan.settings.peak_tflops or plan.ranks.device.peak_tflops()
        self._plotted = time.monotonic()
        self._progress: Progress | None = None
        self._board: Any = None

    def begin(self, step: int, loader_state: Any) -> None:
        """The first write, once everything that could refuse the run has had its say."""
        plan = self._plan
        if not self._is_main:
            return
        self.check_lock()
        if not step and self._metrics.read():
            say(f"{plan.folder} was begun before, but has no checkpoint: starting again")
        self._loader_states.rewind(step - 1)
        if plan.settings.tensorboard:
            self._board = self._stack.enter_context(_open_tensorboard(plan, step))
        folder = plan.folder / "tokenizer"
        if plan.corpus.tokenizer and not (step and folder.exists()):
            with atomic_folder(folder, folder.with_suffix(".partial")) as draft:
                plan.corpus.tokenizer.save(draft)
                write_checksums(draft)
        self.check_lock()
        write_atomically(plan.folder / "settings.toml", plan.settings_toml().encode())
        self._metrics.rewind(step)
        self.log_loader_state(step, loader_state)
        self._stack.callback(self._plot_at_exit)
        total, done = (steps * plan.tokens_per_step for steps in (plan.settings.steps, step))
        self._progress = self._stack.enter_context(Progress("train", total, "tokens", done))

    def count_step(self, seconds: float, loss: float) -> None:
        self.seconds += seconds
        self._steps_since_log, self._has_trained = self._steps_since_log + 1, True
        if self._progress:
            note = "no target" if math.isnan(loss) else f"loss {loss:.4f}"
            self._progress.advance(self._plan.tokens_per_step, note)

    def clocks(self) -> dict[str, float]:
        """The time in steps, and in all, over every start of the run."""
        since = time.monotonic() - self._started if self._has_trained else 0
        return {"seconds": self.seconds, "wall_seconds": self._wall_before + since}

    def log(self, metrics: dict[str, Any]) -> None:
        if self._is_main:
            tokens = self._steps_since_log * self._plan.tokens_per_step
            rates = self._rates(tokens / (self.seconds - self._seconds_at_log))
            self._steps_since_log, self._seconds_at_log = 0, self.seconds
            if not metrics["targets"]:  # JSON has no NaN
                metrics = metrics | {"loss": None}
            self._write(metrics | {"seconds": round(self.seconds, 3)} | rates)

    def amend(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to the line of `step`, which is the last one."""
        for entry in self._metrics.read() if self._is_main else ():
            if entry["step"] == step:
                self.check_lock()
                self._metrics.rewind(step - 1)
                self._write(entry | metrics)

    def _write(self, entry: dict[str, Any]) -> None:
        step = entry["step"]
        self.check_lock()
        self._metrics.append(entry)
        if self._board:
            for name, value in entry.items():
                if isinstance(value, dict):
                    for source, loss in value.items():
                        self._board.add_scalar(f"{name}/{source}", loss, step)
                elif name != "step" and value is not None:
                    self._board.add_scalar(name, value, step)
            self._board.flush()  # or its thread would write later, with no look at the lock
        if step == 1 or entry.keys() & {"val_loss", "source_val_loss"}:
            say(f"step {step:,}/{self._plan.settings.steps:,}: {_summary(entry)}")

    def log_loader_state(self, step: int, loader_state: Any) -> None:
        """Note the state from which `shardmill trace` replays the steps that follow."""
        if not self._is_main:
            return
        entry = {"settings": self._plan.settings.given(), "loader": loader_state}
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
        seconds = self.clocks()["wall_seconds"]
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


def _open_tensorboard(plan: TrainPlan, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ShardmillError("--tensorboard needs `pip install shardmill[tensorboard]`") from None
    return SummaryWriter(plan.folder / "tensorboard", purge_step=step + 1)


def _summary(entry: dict[str, Any]) -> str:
    formats = {"loss": "loss {:.4f}", "val_loss": "val loss {:.4f}", "val_bpb": "{:.4f} bits/byte"}
    parts = [text.format(entry[n]) for n, text in formats.items() if entry.get(n) is not None]
    parts = ["no target", *parts] if entry.get("targets") == 0 else parts
    parts += [f"{name} {loss:.4f}" for name, loss in entry.get("source_val_loss", {}).items()]
    parts += [f"{short(entry['tokens_per_second'])} tokens/s", f"MFU {entry['mfu']:.0%}"]
    return ", ".join(parts)


def plot_losses(entries: list[dict[str, Any]], title: str) -> bytes | None:
    """As a PNG, if there is anything to plot."""
    from matplotlib.figure import Figure

    trained = [entry for entry in entries if entry["targets"]]
    validated = [entry for entry in entries if "val_loss" in entry]
    if not trained:
        return None
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(*_curve(trained, "loss"), color="0.65", linewidth=1, label="train")
    if validated:
        axes.plot(*_curve(validated, "val_loss"), marker="o", markersize=4, label="validation")
        for source in validated[-1].get("source_val_loss", {}):
            points = [entry | entry.get("source_val_loss", {}) for entry in validated]
            label = f"validation, {source}".replace("$", r"\$")
            axes.plot(*_curve(points, source), linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="tokens", ylabel="loss (nats per token)", xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _curve(entries: list[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    points = [entry for entry in entries if name in entry]
    return [entry["tokens"] for entry in points], [entry[name] for entry in points]
