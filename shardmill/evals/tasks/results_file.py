"""Writes each example's result as a line of JSON."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardmill.errors import ShardmillError, named
from shardmill.evals.tasks.scores import ExampleResult
from shardmill.storage.atomic import atomic_file

_OPENING = b'{"task":'


@contextmanager
def results_file(path: str | None) -> Iterator[Callable[[str, Sequence[ExampleResult]], None]]:
    """Yield a function that records a task's results. The file appears once all are in it."""
    if path is None:
        yield lambda task, results: None
        return
    import orjson  # here, so that train and evaluate run on a stock GPU image, which lacks it

    if Path(path).exists() and not _holds_results(Path(path)):
        raise ShardmillError(
            f"{named('per_example', path)} exists, and holds no earlier results: name a new file"
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(Path(path)) as file:

        def record(task: str, results: Sequence[ExampleResult]) -> None:
            for result in results:
                fields = {key: value for key, value in vars(result).items() if value is not None}
                file.write(orjson.dumps({"task": task, **fields}) + b"\n")

        yield record


def _holds_results(path: Path) -> bool:
    """Whether the file is empty or of our own writing, and so not, say, the task itself."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline(1000)
    return not line or (line.startswith(_OPENING) and b',"log_probabilities":[' in line)
