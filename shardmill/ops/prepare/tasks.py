"""Groups the inputs into tasks of about equal size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardmill.io.read_ahead import ReadAhead
from shardmill.jobs.job import Task
from shardmill.readers import FileRange, InputFile, ReadOptions, plan_pieces

# Opening a file costs about as much as reading this many bytes of it.
_LOCAL_OVERHEAD, _REMOTE_OVERHEAD = 4 << 10, 1 << 20


def plan_tasks(
    files: Sequence[InputFile], options: ReadOptions, piece_bytes: int, files_ahead: int, first: int
) -> Iterator[Task | None]:
    """Lazily, since cutting a large file means looking into it.

    Remote files are cut in the background, `files_ahead` of them before their turn.
    """
    small: list[FileRange] = []
    cost = 0
    cutting: dict[int, ReadAhead[FileRange]] = {}
    for number in range(first, len(files)):
        for ahead, file in enumerate(files[number : number + 1 + files_ahead], number):
            if file.is_remote and file.size > piece_bytes and ahead not in cutting:
                cutting[ahead] = ReadAhead(plan_pieces([file], options, piece_bytes), 1)
        file = files[number]
        own_cost = file.size + (_REMOTE_OVERHEAD if file.is_remote else _LOCAL_OVERHEAD)
        if small and cost + own_cost > piece_bytes:
            yield _task_of(small, 0)
            small, cost = [], 0
        if file.size <= piece_bytes:
            small.append(FileRange(number, file, file.size))
            cost += own_cost
            continue
        while number in cutting and not cutting[number].is_ready:
            yield None
        pieces = cutting.pop(number, None) or plan_pieces([file], options, piece_bytes)
        for index, piece in enumerate(list(pieces)):
            yield _task_of([replace(piece, input=number)], index)
    if small:
        yield _task_of(small, 0)


def _task_of(pieces: list[FileRange], index: int) -> Task:
    prefetch = any(piece.file.is_remote and not piece.splits_row_group for piece in pieces)
    return Task(pieces[0].input, index, sum(piece.size for piece in pieces), pieces, prefetch)
