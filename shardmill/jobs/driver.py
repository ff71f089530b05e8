"""Keeps the workers busy until every shard is written."""

from collections import Counter, deque
from collections.abc import Callable

from shardmill.errors import ShardmillError
from shardmill.io.console import say_once
from shardmill.jobs.executors.pool import Answered, Gone, Pool, Ready
from shardmill.jobs.journal import Journal
from shardmill.jobs.ledger import Ledger
from shardmill.jobs.orders import Assemble, Discard, Encode, Lost, Order, Segment, Step
from shardmill.jobs.schedule import POLL_SECONDS, Schedule
from shardmill.shards.manifest import ShardEntry

_MOST_TRIES = 4
_SHARDS_BEHIND = 2  # for each worker, before encoding waits for the storage


class Driver:
    def __init__(self, ledger: Ledger, schedule: Schedule, journal: Journal, pool: Pool) -> None:
        self._ledger, self._schedule, self._journal, self._pool = ledger, schedule, journal, pool
        self._workers = 0
        # Both by whether it is for encoding, since a worker can encode and store at once.
        self._idle: dict[bool, deque[int]] = {True: deque(), False: deque()}
        self._orders: dict[tuple[int, bool], Order] = {}
        self._lost: dict[tuple[int, int], Segment] = {}  # by step, until it is encoded again
        self._repairs: deque[Encode] = deque()
        self._tries: Counter[object] = Counter()

    def run(self, watch: Callable[[], None]) -> None:
        """`watch` is called at least once a second, and after every change."""
        while not self._ledger.is_complete or self._ledger.unwritten:
            self._send_encodes()
            watch()
            self._send_storage_orders()
            self._journal.upload_if_due()
            if self._ledger.is_complete and not self._ledger.unwritten:
                break
            is_starved = self._idle[True] and self._schedule.is_planning
            for event in self._pool.events(timeout=POLL_SECONDS if is_starved else 1):
                match event:
                    case Ready(worker):
                        self._workers += 1
                        for idle in self._idle.values():
                            idle.append(worker)
                    case Answered(worker, is_encode, answer):
                        self._idle[is_encode].append(worker)
                        self._hear(worker, self._orders.pop((worker, is_encode)), answer)
                    case Gone(worker):
                        self._forget(worker)

    def _send_encodes(self) -> None:
        is_behind = len(self._ledger.unwritten) > _SHARDS_BEHIND * self._workers
        idle, self._idle[True] = self._idle[True], deque()
        for worker in idle:
            order = None
            if self._repairs:
                self._schedule.release(worker)
                order = self._repairs.popleft()
            elif not is_behind:
                order = self._schedule.next_order(worker, self._workers)
            if order is None:
                self._idle[True].append(worker)
            else:
                self._send(worker, order)

    def _send_storage_orders(self) -> None:
        ledger, idle = self._ledger, self._idle[False]
        if idle and ledger.to_discard and not ledger.is_complete:
            names, ledger.to_discard = ledger.to_discard, []
            self._send(idle.popleft(), Discard(names))
        while idle and ledger.to_assemble and not self._lost:
            self._send(idle.popleft(), ledger.to_assemble.popleft())

    def _send(self, worker: int, order: Order) -> None:
        self._orders[worker, isinstance(order, Encode)] = order
        self._pool.send(worker, order)

    def _hear(self, worker: int, order: Order, answer: object) -> None:
        match answer:
            case Exception() if isinstance(order, Encode) and self._may_be_past_the_end(order):
                self._schedule.step_failed(order.step.task)
            case Exception():
                raise answer
            case Step() if answer.id.key in self._lost:
                self._check_repair(answer)
            case Step():
                if answer.note:
                    say_once(answer.note)
                self._journal.add(answer)
                self._ledger.add_step(answer)
                self._schedule.step_done(worker, answer)
            case ShardEntry():
                self._journal.add(answer)
                self._ledger.add_shard(answer)
            case Lost(segments) if isinstance(order, Assemble):
                self._ledger.to_assemble.appendleft(order)
                self._repair(segments)

    def _may_be_past_the_end(self, order: Encode) -> bool:
        is_repair = order.step.key in self._lost
        return self._ledger.budget is not None and order.step.budget is None and not is_repair

    def _repair(self, segments: list[Segment]) -> None:
        for segment in segments:
            if segment.step.key not in self._lost:
                self._count_try(segment.name, f"the scratch file {segment.name} keeps getting lost")
                self._lost[segment.step.key] = segment
                self._repairs.append(self._schedule.repeat(segment.step))

    def _check_repair(self, step: Step) -> None:
        segment = self._lost.pop(step.id.key)
        if step.parts.get(segment.split) != segment.part:
            raise ShardmillError(
                "an input gives other tokens than it did earlier in this job. "
                "Delete the output folder, and start again"
            )

    def _forget(self, worker: int) -> None:
        self._workers -= 1
        self._schedule.release(worker)
        for is_encode, idle in self._idle.items():
            match self._orders.pop((worker, is_encode), None):
                case None:
                    idle.remove(worker)
                case Encode(step) as order:
                    self._count_try(step.key, f"input {step.input + 1} keeps killing its worker")
                    if step.key in self._lost:
                        self._repairs.append(order)
                    else:
                        self._schedule.step_lost(step.task)
                case Assemble(split, number) as order:
                    self._count_try((split, number), f"a {split} shard keeps killing its worker")
                    self._ledger.to_assemble.appendleft(order)
                case Discard(names):
                    self._ledger.to_discard += names

    def _count_try(self, what: object, fault: str) -> None:
        self._tries[what] += 1
        if self._tries[what] >= _MOST_TRIES:
            raise ShardmillError(f"{fault}. Check memory and storage, then run the same command")
