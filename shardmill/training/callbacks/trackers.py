"""Sends the lines of metrics.jsonl to TensorBoard and to Weights & Biases."""

import html
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, missing_extra, named
from shardmill.storage.atomic import write_atomically
from shardmill.training.callbacks.step import Step
from shardmill.training.checkpoint.logs import Entry
from shardmill.training.checkpoint.run_folder import RunFolder
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.config.sections import OutputConfig
from shardmill.training.trainer import Trainer
from shardmill.urls import redact, without_secrets

Send = Callable[[Entry], None]


class Trackers:
    """Only the first rank, which has the `folder`, opens any."""

    def __init__(
        self,
        output: OutputConfig,
        folder: RunFolder | None,
        state: CheckpointState,
        history: list[Entry],
        stack: ExitStack,
    ) -> None:
        """`history` is the run's lines so far. A tracker that is new to the run gets them first."""
        self._trackers: list[Send] = []
        if folder is None:
            return
        folder.check_lock()
        if output.tensorboard:
            board = _tensorboard(folder.path, state.step, history)
            self._trackers.append(stack.enter_context(board))
        if output.wandb:
            self._trackers.append(stack.enter_context(_wandb(folder.path, state, history)))

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if step.log_entry:
            for send in self._trackers:
                send(step.log_entry)


@contextmanager
def _tensorboard(run_folder: Path, step: int, history: list[Entry]) -> Iterator[Send]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise missing_extra(named("tensorboard"), "tensorboard") from None

    def log(entry: Entry) -> None:
        for name, value in _scalars(entry):
            if name != "step":
                board.add_scalar(name, value, entry["step"])
        if "samples" in entry:
            board.add_text("samples", _as_html(entry["samples"]), entry["step"])
        board.flush()  # or its thread would write later, without checking the lock

    folder = run_folder / "tensorboard"
    is_new = not folder.exists()
    with SummaryWriter(folder, purge_step=1 if is_new else step + 1) as board:
        for entry in history if is_new else ():
            log(entry)
        yield log


@contextmanager
def _wandb(folder: Path, state: CheckpointState, history: list[Entry]) -> Iterator[Send]:
    try:
        import wandb
    except ImportError:
        raise missing_extra(named("wandb"), "wandb") from None

    def log(entry: Entry) -> None:
        values = dict(_scalars(entry))
        if "samples" in entry:
            values["samples"] = wandb.Html(_as_html(entry["samples"]), data_is_not_path=True)
        run.log(values)

    id_file = folder / "wandb" / "run-id"
    is_new = not (state.step and id_file.exists())
    run_id = secrets.token_hex(6) if is_new else id_file.read_text().strip()
    arguments = sys.argv
    sys.argv = list(map(_public, arguments))  # W&B uploads them
    try:
        run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=folder,
            project=os.environ.get("WANDB_PROJECT", "shardmill"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            config={name: _public(value) for name, value in state.settings.to_stored().items()},
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        advice = f"To log to disk only, set WANDB_MODE=offline; or give {named('wandb', False)}"
        raise ShardmillError(f"W&B did not start: {error}\n{advice}") from None
    finally:
        sys.argv = arguments
    with _finishing(run):
        # W&B's own step cannot go back, as ours does after a crash.
        run.define_metric("*", step_metric="step")
        for entry in history if is_new else ():
            log(entry)
        id_file.parent.mkdir(exist_ok=True)
        write_atomically(id_file, run_id.encode())
        yield log


@contextmanager
def _finishing(run: Any) -> Iterator[None]:
    """Tell W&B how the run ended. Its own `with` would print a traceback, secrets and all."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    except (KeyboardInterrupt, SystemExit):
        run.mark_preempting()
        raise
    finally:
        run.finish(exit_code)


def _public(value: Any) -> Any:
    """Return a setting or an argument without the secrets of any URL in it."""
    if isinstance(value, tuple):
        return list(map(_public, value))
    return redact(without_secrets(value)) if isinstance(value, str) else value


def _scalars(values: Entry, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


def _as_html(samples: list[dict[str, str]]) -> str:
    """Both trackers render markup, and a model's text must stay text."""
    texts = (map(html.escape, (sample["prompt"], sample["text"])) for sample in samples)
    return "".join(f"<pre><b>{prompt}</b>{text}</pre>" for prompt, text in texts)
