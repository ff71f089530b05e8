"""Decides where shards begin and end, from the counts of parts alone."""

from collections.abc import Iterator

from shardmill.jobs.orders import Assemble, Segment


class Cutter:
    """Takes the segments of one split in order, and gives each shard as soon as it is full."""

    def __init__(self, split: str, shard_size: int | None, keeps_parts_whole: bool) -> None:
        self._split, self._shard_size, self._is_exact = split, shard_size, not keeps_parts_whole
        self._number = self._first_token = 0
        self._held: list[Segment] = []
        self.tokens = 0

    def add(self, segment: Segment) -> Iterator[Assemble]:
        while segment.start < segment.stop:
            stop = segment.stop
            if self._shard_size and self._is_exact:
                room = self._first_token + self._shard_size - self.tokens
                stop = min(stop, segment.start + room)
            self._held.append(segment._replace(stop=stop))
            self.tokens += stop - segment.start
            segment = segment._replace(start=stop)
            if self._shard_size and self.tokens - self._first_token >= self._shard_size:
                yield from self.close()

    def close(self) -> Iterator[Assemble]:
        if self._held:
            shard = Assemble(self._split, self._number, self._first_token, self._held)
            self._number, self._first_token, self._held = self._number + 1, self.tokens, []
            yield shard
