"""Conversations that are longer than a row, and how much of them best-fit leaves out.

A conversation is a document that opens with a prompt, so the mask hides its first target. A later
row of it would train a reply without its question. It therefore gives only its first row, and no
row if that holds no target. Any other document goes on in further rows.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from shardmill.console import plural
from shardmill.errors import SettingError, named
from shardmill.shards import Dataset
from shardmill.storage.threads import map_in_threads

# How many runs of documents are counted, and the tokens in each. A larger dataset is sampled.
_LOCAL_SAMPLE, _REMOTE_SAMPLE = (64, 1 << 20), (16, 1 << 16)
_LONGEST_RUN = 4  # times the usual one, since a single document may be larger than memory
_FRAGMENT_TOKENS = 4096
_BLOCKS_BEFORE_REFUSING = 16
_COUNTS = (
    "conversations", "reply_tokens", "tokens", "all_conversations", "all_reply_tokens",
    "kept_targets",
)  # fmt: skip


class RowTooShort(SettingError):
    """No target of a source fits in a row."""


@dataclass(frozen=True)
class LeftOut:
    """What rows of one length leave out of some conversations, and out of how much."""

    conversations: int = 0  # that lose some of their reply tokens, or all
    reply_tokens: int = 0
    tokens: int = 0  # with those of the prompts
    all_conversations: int = 0
    all_reply_tokens: int = 0
    kept_targets: int = 0  # with those of plain documents
    longest: int = 0  # a row of this length holds every conversation that was counted
    is_estimate: bool = False

    @property
    def is_everything(self) -> bool:
        return self.tokens > 0 and not self.kept_targets

    def plus(self, other: "LeftOut") -> "LeftOut":
        sums = {name: getattr(self, name) + getattr(other, name) for name in _COUNTS}
        is_estimate = self.is_estimate or other.is_estimate
        return LeftOut(**sums, longest=max(self.longest, other.longest), is_estimate=is_estimate)

    def scaled(self, factor: float) -> "LeftOut":
        """Return the estimate for data that is `factor` times this sample."""
        counts = {name: round(getattr(self, name) * factor) for name in _COUNTS}
        return replace(self, **counts, is_estimate=True)

    def describe(self, seq_len: int) -> str:
        if not self.conversations:
            return f"rows of {seq_len:,} cut a few conversations, too few to show in a sample"
        counts = (
            f"rows of {seq_len:,} cut {self.conversations:,} of "
            f"{plural(self.all_conversations, 'conversation')}, which leaves out "
            f"{self.reply_tokens:,} of {plural(self.all_reply_tokens, 'reply token')}"
        )
        return f"{counts} (estimated from a sample)" if self.is_estimate else counts

    def refusal(self, name: str, seq_len: int) -> RowTooShort:
        return RowTooShort(
            f"no reply in {name} begins within a row of {seq_len:,} tokens, so there is nothing to "
            f"predict: raise seq_len, or train's {named('seq_len')}. The longest conversation "
            f"seen has {self.longest:,} tokens"
        )


def first_rows(
    is_target: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    seq_len: int,
    has_start: np.ndarray | bool = True,
) -> tuple[np.ndarray, LeftOut]:
    """Return where each document stops once conversations are cut, and what that leaves out.

    `is_target` says of each input whether its target is trained on. `has_start` is false for a
    conversation whose start is missing.
    """
    before = np.zeros(len(is_target) + 1, np.int32)
    np.cumsum(is_target, out=before[1:])

    def targets_until(ends: np.ndarray) -> np.ndarray:
        return before.take(np.minimum(ends, stops), mode="clip") - before.take(starts, mode="clip")

    lengths, targets = stops - starts, targets_until(stops)
    is_conversation = (lengths > 0) & ((targets_until(starts + 1) == 0) | np.logical_not(has_start))
    is_cut = is_conversation & ((lengths > seq_len) | np.logical_not(has_start))
    has_row = (targets_until(starts + seq_len) > 0) & has_start
    kept_stops = np.where(is_cut, starts + seq_len * has_row, stops)
    lost = targets - targets_until(kept_stops)
    return kept_stops, LeftOut(
        conversations=int(np.count_nonzero(lost)),
        reply_tokens=int(lost.sum()),
        tokens=int((stops - kept_stops).sum()),
        all_conversations=int(is_conversation.sum()),
        all_reply_tokens=int(targets[is_conversation].sum()),
        kept_targets=int((targets - lost).sum()),
        longest=int(lengths[is_conversation].max(initial=0)),
    )


@dataclass
class Tally:
    """Adds up what the blocks of a stream leave out, and refuses a stream that keeps nothing."""

    name: str
    seq_len: int
    left_out: LeftOut = LeftOut()
    blocks: int = 0

    def add(self, block: LeftOut) -> None:
        self.left_out, self.blocks = self.left_out.plus(block), self.blocks + 1
        if self.blocks >= _BLOCKS_BEFORE_REFUSING:
            self.require_targets()

    def require_targets(self) -> None:
        if self.left_out.is_everything:
            raise self.left_out.refusal(self.name, self.seq_len)

    def describe(self) -> str:
        return f"{self.name}, so far: {self.left_out.describe(self.seq_len)}"


def count_left_out(data: Dataset, seq_len: int) -> LeftOut:
    """Count what best-fit leaves out of one epoch, from the index and the mask.

    A large dataset gives an estimate, from evenly spaced runs of its documents.
    """
    if not data.shards.has_mask or not (documents := len(data)):
        return LeftOut()
    most_runs, run_tokens = _REMOTE_SAMPLE if data.is_remote else _LOCAL_SAMPLE
    size = -(-documents * run_tokens // data.num_tokens)
    runs = min(-(-documents // size), most_runs)
    edges = [number * documents // runs for number in range(runs + 1)]
    spans = [range(edges[n], edges[n + 1])[:size] for n in range(runs)]
    count = partial(_count_run, data, seq_len, _LONGEST_RUN * run_tokens)
    results = list(map_in_threads(count, spans) if data.is_remote else map(count, spans))
    total = reduce(LeftOut.plus, (left_out for left_out, _ in results))
    if (counted := sum(number for _, number in results)) == documents:
        return total
    return total.scaled(documents / counted)


def longest_conversation(data: Dataset) -> int:
    """Return the row length that holds each conversation, or each of a sample. 0 if it has none."""
    return count_left_out(data, data.num_tokens).longest


def input_bounds(data: Dataset, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Turn the bounds of documents into those of their inputs, as (2, documents)."""
    if data.delimiter_side == "after":  # in x such a delimiter opens the next document
        starts = np.maximum(starts - 1, 0)
    if data.delimiter_side in ("after", "none"):
        stops = stops - 1
    elif data.delimiter_side != "before" or not len(data):
        stops = np.minimum(stops, data.num_tokens - 1)
    return np.stack([starts, stops])


def begins_in_a_conversation(data: Dataset) -> bool:
    """Whether the tokens before the first document are the end of a conversation.

    They may begin inside a reply, so any hidden target near their end tells.
    """
    if data.mask is None or not len(data) or not (first := int(data.starts.read(0, 1)[0])):
        return False
    return not data.mask.read(max(first - _FRAGMENT_TOKENS, 0) + 1, first + 1).all()


def _count_run(data: Dataset, seq_len: int, most_tokens: int, run: range) -> tuple[LeftOut, int]:
    """Return what a run of documents leaves out, and how many of them `most_tokens` reached."""
    assert data.mask is not None
    edges = data.starts.read(run.start, min(run.stop + 1, len(data)))
    edges = np.append(edges, data.num_tokens)[: len(run) + 1]
    if has_fragment := bool(run.start == 0 and edges[0] > 0):
        edges = np.append(0, edges)
    bounds = input_bounds(data, edges[:-1], edges[1:])
    first, stop = int(bounds[0, 0]), int(bounds[1, -1])
    end = min(stop, first + most_tokens)
    flags = data.mask.read(first + 1, min(end + 1, data.num_tokens))
    if end == data.num_tokens:  # the last document's own delimiter is its last target
        flags = np.append(flags, data.mask.read(int(edges[-2]), int(edges[-2]) + 1))
    starts, stops = bounds[:, bounds[0] <= end] - first
    has_start = np.ones(len(starts), bool)
    has_start[0] = not (has_fragment and begins_in_a_conversation(data))
    _, left_out = first_rows(flags != 0, starts, stops, seq_len, has_start)
    return replace(left_out, is_estimate=end < stop), max(len(starts) - has_fragment, 1)
