"""Groups the inputs into tasks of about equal size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardmill.jobs.job import Task
from shardmill.text import InputFile, Piece, ReadOptions, plan_pieces

# Opening a file costs about as much as reading this many bytes of it.
_LOCAL_OVERHEAD, _REMOTE_OVERHEAD = 4 << 10, 1 << 20


def plan_tasks(
    files: Sequence[InputFile], options: ReadOptions, piece_bytes: int, first: int
) -> Iterator[Task]:
    """Lazily, since cutting a large file means looking into it, perhaps across a network."""
    small: list[Piece] = []
    cost = 0
    for number in range(first, len(files)):
        file = files[number]
        own_cost = file.size + (_REMOTE_OVERHEAD if file.is_remote else _LOCAL_OVERHEAD)
        if small and cost + own_cost > piece_bytes:
            yield _task_of(small)
            small, cost = [], 0
        if file.size <= piece_bytes:
            small.append(Piece(number, file, file.size))
            cost += own_cost
            continue
        for index, piece in enumerate(plan_pieces([file], options, piece_bytes)):
            yield Task(number, index, piece.size, [replace(piece, input=number)])
    if small:
        yield _task_of(small)


def _task_of(files: list[Piece]) -> Task:
    return Task(files[0].input, 0, sum(piece.size for piece in files), files)
