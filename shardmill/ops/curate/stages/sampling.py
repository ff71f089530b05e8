"""The stage that samples and mixes.

Each train document has a random key, and those below a cutoff are kept. So a sample is uniform,
and with the same seed a smaller one lies within a larger. If a long document leaves much of the
budget unfilled, the sample goes on past it, with the documents that still fit.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash

from shardmill.console import say
from shardmill.errors import named
from shardmill.jobs.job import NoDataset
from shardmill.ops.curate.inputs import Source
from shardmill.ops.curate.table import Stages, Table, Verdict, Workspace, sizes_of

_CLOSE_ENOUGH = 0.9  # of a budget
_BIN_SHIFT = 48  # a key's top 16 bits are its bin
_LAST_KEY, _ANY_LENGTH = (1 << 64) - 1, 1 << 62


def random_keys(purpose: str, seed: int, source: int, numbers: np.ndarray) -> np.ndarray:
    """For documents of a source, by their numbers. No two documents of a job share one."""
    keys = numbers.astype(np.uint64) + np.uint64(source << 44)
    for round in range(2):
        keys ^= np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode(), round))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's
            keys = (keys ^ (keys >> shift)) * np.uint64(factor)
        keys ^= keys >> 31
    return keys


def sample(stages: Stages, sources: Sequence[Source], max_tokens: int | None, seed: int) -> None:
    workspace = stages.workspace
    if sources[0].weight is None:
        groups, budgets = [workspace.train_blocks], [max_tokens or 0]
        if (total := stages.kept(groups[0])[1]) < budgets[0]:
            say(
                f"train has {total:,} tokens, which is less than {named('max_tokens')}: all are "
                "kept"
            )
    else:
        groups = [workspace.train_blocks_of(number) for number in range(len(sources))]
        budgets = _budgets(stages, sources, max_tokens)
    tasks = [(stages.table, own, budget, seed) for own, budget in zip(groups, budgets, strict=True)]
    chosen: list[tuple] = [(None, seed)] * len(workspace.blocks)
    for own, cutoffs in zip(groups, stages.passes.run("cutoffs", _cutoffs, tasks), strict=True):
        chosen[own.start : own.stop] = [(cutoffs, seed)] * len(own)
    stages.advance("sample", _judge, chosen)
    for source, own, budget in zip(sources, groups, budgets, strict=False):
        if source.weight and (found := stages.kept(own)[1]) < _CLOSE_ENOUGH * budget:
            raise NoDataset(
                f"{source.path} fills only {found:,} of its {budget:,} tokens in the mix, since "
                "its other documents are too long. Make a larger mix, or cut them with "
                "`shardmill prep --separator`"
            )


def _budgets(stages: Stages, sources: Sequence[Source], max_tokens: int | None) -> list[int]:
    """Each source's tokens in the mix."""
    blocks = [stages.workspace.train_blocks_of(number) for number in range(len(sources))]
    sizes = [stages.kept(own)[1] for own in blocks]
    weights = [Fraction(str(source.weight)) for source in sources]
    shares = [weight / sum(weights) for weight in weights]
    largest, scarce = min((sizes[n] / share, n) for n, share in enumerate(shares) if share)
    has = f"{sources[scarce].path} has {sizes[scarce]:,} train tokens"
    if not largest:
        raise NoDataset(f"{has} left for its share of the mix ({stages.reasons(blocks[scarce])})")
    if max_tokens and max_tokens > largest:
        raise NoDataset(
            f"{has}, too few for {float(shares[scarce]):.1%} of {max_tokens:,}. The largest mix "
            f"with these weights is {named('max_tokens')} {int(largest)}"
        )
    return [int(share * (max_tokens or largest)) for share in shares]


def _cutoffs(
    workspace: Workspace, table: Table, blocks: range, budget: int, seed: int
) -> list[tuple[int, int, int]]:
    """Return what to keep: ranges of keys, with both ends, each with its longest document."""

    def documents(first: int, longest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in blocks:
            rows = table.read(block)
            rows = rows[rows["verdict"] == Verdict.KEPT]
            keys, sizes = _keys(workspace, block, rows, seed), sizes_of(rows)
            fits = (keys >= first) & (sizes <= longest)
            yield keys[fits], sizes[fits]

    ranges, first, room, longest = [], 0, budget, _ANY_LENGTH
    while first <= _LAST_KEY and room > (1 - _CLOSE_ENOUGH) * budget:
        stop, room = _fill(functools.partial(documents, first, longest), room)
        ranges.append((first, stop - 1, longest))
        first, longest = stop + 1, room
    return ranges


def _fill(
    documents: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]], room: int
) -> tuple[int, int]:
    """Return the key of the first document that no longer fits, and the room that is left.

    It reads their keys and sizes twice, to keep few in memory.
    """
    bins = np.zeros(1 << (64 - _BIN_SHIFT), np.int64)
    for keys, sizes in documents():
        np.add.at(bins, keys >> _BIN_SHIFT, sizes)
    last = int(bins.cumsum().searchsorted(room, "right"))
    room -= int(bins[:last].sum())
    if last == len(bins):
        return _LAST_KEY + 1, room
    inside = [
        np.stack([k, s.astype(np.uint64)])[:, k >> _BIN_SHIFT == last] for k, s in documents()
    ]
    keys, sizes = np.concatenate(inside, axis=1)
    order = keys.argsort()
    count = sizes[order].cumsum().searchsorted(room, "right")
    return int(keys[order[count]]), room - int(sizes[order[:count]].sum())


def _judge(
    workspace: Workspace, table: Table, block: int, ranges: list[Any] | None, seed: int
) -> tuple[np.ndarray, Any]:
    rows = table.read(block)
    if ranges is not None:
        keys, is_out = _keys(workspace, block, rows, seed), rows["verdict"] == Verdict.KEPT
        for first, last, longest in ranges:
            is_out &= (keys < first) | (keys > last) | (sizes_of(rows) > longest)
        rows["verdict"][is_out] = Verdict.NOT_SAMPLED
    return rows, None


def _keys(workspace: Workspace, block: int, rows: np.ndarray, seed: int) -> np.ndarray:
    return random_keys("sample", seed, workspace.split_of(block).source, rows["number"])
