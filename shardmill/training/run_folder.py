"""A run's folder: its default name, its lock, what may change in it, and its logs."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.atomic import write_atomically
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint import Checkpoint
from shardmill.training.config import OnResume, Settings, flag
from shardmill.training.data import Corpus


def default_folder(given: Settings, corpus: Corpus) -> Path:
    """The same for the same data and settings, wherever the data lies and whatever the machine."""
    identity = given.given(OnResume.FIXED, OnResume.ADJUSTABLE) | {
        "shards": corpus.identities,
        "text": corpus.shares,
        "tokenizer": corpus.vocabulary,
    }
    digest = xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())[:8]
    words = [*corpus.names[:2], Path(given.init or given.model or "").name]
    name = re.sub(r"[^\w.]+", "-", "-".join(words))[:80].strip("-.")
    return Path("runs", f"{name}-{digest}")


def saved_settings(checkpoint: Checkpoint) -> Settings:
    """A resumed run keeps every setting that is not given again, but for the machine's."""
    saved = Settings.from_json(checkpoint.state["settings"])
    return Settings(**saved.given(OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC))


def refuse_changes(checkpoint: Checkpoint, settings: Settings, also: Sequence[str] = ()) -> None:
    saved = saved_settings(checkpoint)
    fixed = settings.given(OnResume.FIXED) | {name: getattr(settings, name) for name in also}
    changes = [
        f"{flag(name)} was {_shown(before)} and is now {_shown(value)}"
        for name, value in fixed.items()
        if (before := getattr(saved, name)) != value and (before or value)
    ]
    if bool(settings.shards and saved.text) or bool(settings.text and saved.shards):
        changes.append("--shards and --text were swapped")
    if changes:
        raise ShardmillError(
            f"{checkpoint.run} has other settings: {'; '.join(changes)}.\n"
            "Change them back, or give another --out (with --init RUN to keep the weights)"
        )


def refuse_foreign_files(folder: Path) -> None:
    """A run replaces these, so they must be its own. Its first write is places.jsonl."""
    if (folder / "places.jsonl").exists():
        return
    for name in ("tokenizer", "settings.toml", "metrics.jsonl", "loss.png", "checkpoints"):
        if (folder / name).exists():
            raise ShardmillError(
                f"{folder} is not a run, and training would overwrite its {name}: "
                "give another --out"
            )


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "not set" if value is None else str(value)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep a second trainer out. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShardmillError(
                f"another process is training in {folder}: wait for it, or give another --out"
            ) from None
        yield


def store_tokenizer(folder: Path, tokenizer: Tokenizer, afresh: bool) -> None:
    final, scratch = folder / "tokenizer", folder / "tokenizer.partial"
    if afresh or not final.exists():
        shutil.rmtree(scratch, ignore_errors=True)
        tokenizer.save(scratch)
        shutil.rmtree(final, ignore_errors=True)
        scratch.rename(final)


class StepLog:
    """A file of JSON lines, each with a `step`, in ascending order."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        # What follows the last newline is empty, or a line that a crash cut short.
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, since it is about to be done again."""
        kept = [json.dumps(entry) + "\n" for entry in self.read() if entry["step"] <= step]
        write_atomically(self.path, "".join(kept).encode())

    def append(self, entry: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def flush(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())
