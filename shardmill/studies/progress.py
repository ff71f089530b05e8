"""Shows the progress of runs in other processes, from the ends of their logs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shardmill.console import Progress
from shardmill.training.checkpoint.logs import MetricsLog


class RunProgress:
    def __init__(self) -> None:
        self._tokens: dict[Path, int] = {}  # by each run's folder
        self._progress: Progress | None = None

    @contextmanager
    def showing(self, runs: Mapping[Path, int]) -> Iterator[None]:
        """Show a bar while these runs train. `runs` has each one's tokens, by its folder."""
        self._tokens = {run: MetricsLog(run).last_tokens() for run in runs}
        total, done = sum(runs.values()), sum(self._tokens.values())
        with Progress("study", total, "tokens", done) as self._progress:
            yield
        self._tokens, self._progress = {}, None

    def update(self) -> None:
        if self._progress:
            before = sum(self._tokens.values())
            self._tokens = {run: MetricsLog(run).last_tokens() for run in self._tokens}
            self._progress.advance(max(sum(self._tokens.values()) - before, 0))
