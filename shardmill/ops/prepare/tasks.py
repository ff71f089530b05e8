"""How prep cuts its files into tasks."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from shardmill.jobs.job import Inputs, Plan
from shardmill.jobs.tasks import Task, task_bytes_for
from shardmill.ops.prepare.python_source import CHUNK_BYTES
from shardmill.prefetch import Prefetcher
from shardmill.readers import FileRange, InputFile, ReadOptions, plan_ranges
from shardmill.storage.stores import hub

_FILES_AHEAD = 2
_BYTES_PER_TOKEN = 4  # a guess that only sets the size of tasks
# Opening a file costs about as much as reading this many bytes of it.
_LOCAL_OVERHEAD, _REMOTE_OVERHEAD = 4 << 10, 1 << 20


def task_bytes_of(files: list[InputFile], max_tokens: int | None) -> int:
    wanted = max_tokens and max_tokens * _BYTES_PER_TOKEN
    if not files:
        return min(task_bytes_for(wanted), CHUNK_BYTES) if wanted else CHUNK_BYTES
    size = sum(file.size for file in files)
    return task_bytes_for(min(size, wanted or size))


def file_inputs(files: list[InputFile]) -> Inputs:
    return Inputs(
        [asdict(file) for file in files],
        hashed={number for number, file in enumerate(files) if not file.is_remote},
        update_recorded=functools.partial(hub.update_inputs, files),
        worker_env=hub.client_env(files),
    )


def file_plan(
    files: list[InputFile], options: ReadOptions, task_bytes: int, max_tokens: int | None
) -> Plan:
    files_ahead = 0 if max_tokens else _FILES_AHEAD  # the job may never reach them
    return Plan(functools.partial(plan_tasks, files, options, task_bytes, files_ahead))


def plan_tasks(
    files: Sequence[InputFile], options: ReadOptions, task_bytes: int, files_ahead: int, first: int
) -> Iterator[Task | None]:
    """Group the files into tasks of about equal size, lazily: cutting one means looking into it.

    Remote files are cut in the background, `files_ahead` of them before their turn.
    """
    small: list[FileRange] = []
    cost = 0
    cutting: dict[int, Prefetcher[FileRange]] = {}
    for number in range(first, len(files)):
        for ahead, file in enumerate(files[number : number + 1 + files_ahead], number):
            if file.is_remote and file.size > task_bytes and ahead not in cutting:
                cutting[ahead] = Prefetcher(plan_ranges([file], options, task_bytes), 1, join=False)
        file = files[number]
        own_cost = file.size + (_REMOTE_OVERHEAD if file.is_remote else _LOCAL_OVERHEAD)
        if small and cost + own_cost > task_bytes:
            yield _task_of(small, 0)
            small, cost = [], 0
        if file.size <= task_bytes:
            small.append(FileRange(number, file, file.size))
            cost += own_cost
            continue
        while number in cutting and not cutting[number].is_ready:
            yield None
        parts = cutting.pop(number, None) or plan_ranges([file], options, task_bytes)
        for index, part in enumerate(list(parts)):
            yield _task_of([replace(part, input=number)], index)
    if small:
        yield _task_of(small, 0)


def _task_of(parts: list[FileRange], index: int) -> Task:
    prefetch = any(part.file.is_remote and not part.splits_row_group for part in parts)
    size = sum(part.size for part in parts)
    return Task(parts[0].input, index, size, parts, prefetch, parts[0].reach)
