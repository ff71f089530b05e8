"""What a run tells and leaves behind: progress, metrics.jsonl, the plot and TensorBoard."""

import io
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.atomic import atomic_folder, write_atomically
from shardmill.io.console import Progress, plural, report, say, short
from shardmill.io.folder import folder_at
from shardmill.io.lock import locked
from shardmill.training.checkpoint import FORMAT_VERSION
from shardmill.training.plan import TrainPlan
from shardmill.training.run_folder import LOADER_STATES, METRICS, StepLog

_SECONDS_BETWEEN_PLOTS = 120


class RunLogger:
    """Keeps time on every rank. Only the first one prints, writes and holds the lock."""

    def __init__(self, plan: TrainPlan, stack: ExitStack) -> None:
        self._plan, self._stack, self._is_main = plan, stack, plan.ranks.is_main
        self._check_lock: Callable[[], None] = lambda: None
        if self._is_main:
            in_use = f"another process is training in {plan.folder}: wait, or give another --out"
            lock = locked(folder_at(plan.folder), str(plan.folder), name=".lock", in_use=in_use)
            self._check_lock = stack.enter_context(lock)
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
        self._loader_states.rewind(step - 1)
        if plan.settings.tensorboard:
            self._board = self._stack.enter_context(_open_tensorboard(plan, step))
        folder = plan.folder / "tokenizer"
        if plan.corpus.tokenizer and not (step and folder.exists()):
            with atomic_folder(folder, folder.with_suffix(".partial")) as draft:
                plan.corpus.tokenizer.save(draft)
        write_atomically(plan.folder / "settings.toml", plan.settings.to_toml().encode())
        self._metrics.rewind(step)
        self.log_loader_state(step, loader_state)
        self._stack.callback(self._plot)
        total, done = (steps * plan.tokens_per_step for steps in (plan.settings.steps, step))
        self._progress = self._stack.enter_context(Progress("train", total, "tokens", done))

    def count_step(self, seconds: float, loss: float) -> None:
        self._check_lock()
        self.seconds += seconds
        self._steps_since_log, self._has_trained = self._steps_since_log + 1, True
        if self._progress:
            self._progress.advance(self._plan.tokens_per_step, f"loss {loss:.4f}")

    def clocks(self) -> dict[str, float]:
        """The time in steps, and in all, over every start of the run."""
        since = time.monotonic() - self._started if self._has_trained else 0
        return {"seconds": self.seconds, "wall_seconds": self._wall_before + since}

    def log(self, metrics: dict[str, Any]) -> None:
        if self._is_main:
            tokens = self._steps_since_log * self._plan.tokens_per_step
            rates = self._rates(tokens / (self.seconds - self._seconds_at_log))
            self._steps_since_log, self._seconds_at_log = 0, self.seconds
            self._write(metrics | {"seconds": round(self.seconds, 3)} | rates)

    def amend(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to the last line, which is that of `step`."""
        for entry in self._metrics.read()[-1:] if self._is_main else ():
            self._metrics.rewind(step - 1)
            self._write(entry | metrics)

    def _write(self, entry: dict[str, Any]) -> None:
        step = entry["step"]
        self._metrics.append(entry)
        for name, value in entry.items() if self._board else ():
            if isinstance(value, dict):
                for source, loss in value.items():
                    self._board.add_scalar(f"{name}/{source}", loss, step)
            elif name != "step":
                self._board.add_scalar(name, value, step)
        if step == 1 or "val_loss" in entry:
            say(f"step {step:,}/{self._plan.settings.steps:,}: {_summary(entry)}")

    def log_loader_state(self, step: int, loader_state: Any) -> None:
        """Note the state from which `shardmill trace` replays the steps that follow."""
        if not self._is_main:
            return
        entry = {"settings": self._plan.settings.given(), "loader": loader_state}
        self._loader_states.append({"step": step, "version": FORMAT_VERSION, **entry})
        self._loader_states.flush()
        self._metrics.flush()

    def plot_if_due(self) -> None:
        if self._is_main and time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self._plot()

    def finish(self) -> None:
        if not self._is_main or not (entries := self._metrics.read()):
            return
        if (plot := self._plan.folder / "loss.png").exists():
            say(f"the losses are plotted in {plot}")
        seconds = self.clocks()["wall_seconds"]
        last: dict[str, Any] = entries[-1] | self._rates(entries[-1]["tokens"] / seconds)
        report(
            f"{self._plan.folder}: {plural(last['step'], 'step')} and "
            f"{short(last['tokens'])} tokens in {seconds:,.0f} s; {_summary(last)}"
        )

    def _rates(self, tokens_per_second: float) -> dict[str, float]:
        plan = self._plan
        flops = tokens_per_second * plan.costs.flops_per_token
        mfu = flops / (plan.ranks.world_size * self._peak_tflops * 1e12)
        return {"tokens_per_second": round(tokens_per_second, 1), "mfu": mfu}

    def _plot(self) -> None:
        self._plotted = time.monotonic()
        try:
            plot_losses(self._metrics.read(), self._plan.folder / "loss.png")
        except ImportError:
            say("no loss plot: matplotlib is not installed")
            self._plotted = float("inf")


def _open_tensorboard(plan: TrainPlan, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ShardmillError("--tensorboard needs `pip install shardmill[tensorboard]`") from None
    return SummaryWriter(plan.folder / "tensorboard", purge_step=step + 1)


def _summary(entry: dict[str, Any]) -> str:
    formats = {"loss": "loss {:.4f}", "val_loss": "val loss {:.4f}", "val_bpb": "{:.4f} bits/byte"}
    parts = [text.format(entry[name]) for name, text in formats.items() if name in entry]
    parts += [f"{name} {loss:.4f}" for name, loss in entry.get("source_val_loss", {}).items()]
    parts += [f"{short(entry['tokens_per_second'])} tokens/s", f"MFU {entry['mfu']:.0%}"]
    return ", ".join(parts)


def plot_losses(entries: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    trained = [entry for entry in entries if entry["targets"]]
    validated = [entry for entry in entries if "val_loss" in entry]
    if not trained:
        return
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
    axes.set_title(path.resolve().parent.name, parse_math=False)
    axes.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(path, image.getvalue())


def _curve(entries: list[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    points = [entry for entry in entries if name in entry]
    return [entry["tokens"] for entry in points], [entry[name] for entry in points]
