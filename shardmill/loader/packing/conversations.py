"""How best-fit cuts a conversation that is longer than a row, and how much that leaves out.

A *conversation* here is a document whose first target is masked, because it opens with a prompt.
Its later rows would train a reply without its question. So it gives only its first row, and not
even that if the row holds no target. Any other long document goes on in further rows.
"""

import itertools
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from shardmill.console import plural
from shardmill.errors import SettingError, named
from shardmill.shards import Dataset
from shardmill.storage.threads import map_in_threads

# `count_left_out` samples a large dataset: (runs of consecutive documents, tokens in each run).
_LOCAL_SAMPLE, _REMOTE_SAMPLE = (64, 1 << 20), (16, 1 << 16)
# A run stops at this many times its usual tokens, because one document may be larger than memory.
_LONGEST_RUN = 4
_FRAGMENT_TOKENS_CHECKED = 4096
_GROUPS_BEFORE_REFUSING = 16
_COUNTS = (
    "conversations", "reply_tokens", "tokens", "all_conversations", "all_reply_tokens",
    "kept_targets",
)  # fmt: skip


@dataclass(frozen=True)
class LeftOut:
    """What rows of one length leave out of some conversations, and the totals to compare with."""

    conversations: int = 0  # those that lose at least one reply token
    reply_tokens: int = 0  # left out
    tokens: int = 0  # left out, counting both prompts and replies
    all_conversations: int = 0
    all_reply_tokens: int = 0
    kept_targets: int = 0  # including the targets of plain documents
    longest: int = 0  # a row of this length holds every conversation that was counted
    is_estimate: bool = False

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

    def require_targets(self, name: str, seq_len: int) -> None:
        """Refuse the data called `name` if its rows leave out every target."""
        if self.tokens > 0 and not self.kept_targets:
            raise SettingError(
                f"no reply in {name} begins within a row of {seq_len:,} tokens, so there is "
                f"nothing to predict: raise {named('seq_len')}. The longest conversation seen has "
                f"{self.longest:,} tokens",
                "seq_len",
            )


def first_rows(
    is_target: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    seq_len: int,
    has_start: np.ndarray | bool = True,
) -> tuple[np.ndarray, LeftOut]:
    """Return where each document stops once conversations are cut, and what that leaves out.

    `is_target` says for each input whether its target is trained on. `has_start` is false for a
    conversation that began before the data does, which gives no row at all.
    """
    targets_before = np.zeros(len(is_target) + 1, np.int32)
    np.cumsum(is_target, out=targets_before[1:])
    before_start = targets_before.take(starts, mode="clip")

    def targets_until(ends: np.ndarray) -> np.ndarray:
        """Count each document's targets from its start up to its entry in `ends`."""
        return targets_before.take(np.minimum(ends, stops), mode="clip") - before_start

    lengths, targets = stops - starts, targets_until(stops)
    lacks_start = np.logical_not(has_start)
    opens_with_prompt = targets_until(starts + 1) == 0
    is_conversation = (lengths > 0) & (opens_with_prompt | lacks_start)
    is_cut = is_conversation & ((lengths > seq_len) | lacks_start)
    has_row = (targets_until(starts + seq_len) > 0) & has_start
    kept_stops = np.where(is_cut, np.where(has_row, starts + seq_len, starts), stops)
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
class LeftOutCounter:
    """Adds up what a stream leaves out, group by group, and refuses one that keeps no target."""

    name: str
    seq_len: int
    total: LeftOut = LeftOut()
    groups: int = 0

    def add(self, group: LeftOut) -> None:
        self.total = self.total.plus(group)
        self.groups += 1
        if self.groups >= _GROUPS_BEFORE_REFUSING:  # an endless stream has no end to wait for
            self.require_targets()

    def require_targets(self) -> None:
        self.total.require_targets(self.name, self.seq_len)

    @property
    def is_worth_a_note(self) -> bool:
        """Whether some replies were cut, but not all. To lose all of them is an error instead."""
        return self.total.conversations > 0 and self.total.kept_targets > 0

    def describe(self) -> str:
        return f"{self.name}, so far: {self.total.describe(self.seq_len)}"


def count_left_out(data: Dataset, seq_len: int) -> LeftOut:
    """Count what best-fit leaves out of one epoch, from the index and the mask.

    A large dataset gives an estimate, from evenly spaced runs of its documents.
    """
    documents = len(data) if data.shards.has_mask else 0
    if documents == 0:
        return LeftOut()
    most_runs, run_tokens = _REMOTE_SAMPLE if data.is_remote else _LOCAL_SAMPLE
    run_documents = -(-documents * run_tokens // data.num_tokens)
    num_runs = min(-(-documents // run_documents), most_runs)
    edges = [number * documents // num_runs for number in range(num_runs + 1)]
    runs = [range(start, stop)[:run_documents] for start, stop in itertools.pairwise(edges)]

    count = partial(_count_run, data, seq_len, _LONGEST_RUN * run_tokens)
    results = list(map_in_threads(count, runs) if data.is_remote else map(count, runs))
    total = reduce(LeftOut.plus, (left_out for left_out, _ in results))
    counted = sum(number for _, number in results)
    return total if counted == documents else total.scaled(documents / counted)


def longest_conversation(data: Dataset) -> int:
    """Return the length of the longest conversation, or 0 if there is none. It may be sampled."""
    return count_left_out(data, data.num_tokens).longest


def input_bounds(data: Dataset, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return where the inputs (x) of these documents start and stop, with shape (2, documents).

    A token that has no target after it is not an input.
    """
    if data.delimiter_side == "after":  # in x, such a delimiter opens the next document
        starts = np.maximum(starts - 1, 0)
    if data.delimiter_side in ("after", "none"):
        stops = stops - 1
    elif data.delimiter_side != "before" or not len(data):
        stops = np.minimum(stops, data.num_tokens - 1)
    return np.stack([starts, stops])


def begins_in_a_conversation(data: Dataset) -> bool:
    """Return whether the tokens before the first document are the end of a conversation.

    They may begin inside a reply, so the sign is not a masked first target but any masked target.
    """
    if data.mask is None or len(data) == 0:
        return False
    first_start = int(data.starts.read(0, 1)[0])
    if first_start == 0:
        return False
    checked_from = max(first_start - _FRAGMENT_TOKENS_CHECKED, 0)
    return not data.mask.read(checked_from + 1, first_start + 1).all()


def _count_run(data: Dataset, seq_len: int, most_tokens: int, run: range) -> tuple[LeftOut, int]:
    """Return what a run of documents leaves out, and how many of them were counted.

    Only the first `most_tokens` of the run are read.
    """
    assert data.mask is not None
    edges = data.starts.read(run.start, min(run.stop + 1, len(data)))
    edges = np.append(edges, data.num_tokens)[: len(run) + 1]
    has_fragment = bool(run.start == 0 and edges[0] > 0)  # tokens before the first document
    if has_fragment:
        edges = np.append(0, edges)
    bounds = input_bounds(data, edges[:-1], edges[1:])
    run_start, run_stop = int(bounds[0, 0]), int(bounds[1, -1])
    read_stop = min(run_stop, run_start + most_tokens)
    mask = data.mask.read(run_start + 1, min(read_stop + 1, data.num_tokens))
    if read_stop == data.num_tokens:  # the last document's last target is its own delimiter
        delimiter = int(edges[-2])
        mask = np.append(mask, data.mask.read(delimiter, delimiter + 1))

    starts, stops = bounds[:, bounds[0] <= read_stop] - run_start
    has_start = np.ones(len(starts), bool)
    has_start[0] = not (has_fragment and begins_in_a_conversation(data))
    _, left_out = first_rows(mask != 0, starts, stops, seq_len, has_start)
    counted = max(len(starts) - has_fragment, 1)
    return replace(left_out, is_estimate=read_stop < run_stop), counted
