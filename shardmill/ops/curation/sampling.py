"""The stage that samples and mixes.

Each train document has a random key, and those below a cutoff are kept. So a sample is uniform,
and with the same seed a smaller one lies within a larger.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash

from shardmill.io.console import say
from shardmill.jobs.job import NoDataset
from shardmill.ops.curation.sources import Source
from shardmill.ops.curation.table import Stages, Table, Verdict, Workspace, sizes_of

_CLOSE_ENOUGH = 0.9  # of a budget, to need no warning
_BIN_SHIFT = 48  # a key's top 16 bits are its bin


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
            say(f"train has {total:,} tokens, which is less than --max-tokens: all are kept")
    else:
        groups = [workspace.train_blocks_of(number) for number in range(len(sources))]
        budgets = _budgets(stages, sources, max_tokens)
    tasks = [(stages.table, own, budget, seed) for own, budget in zip(groups, budgets, strict=True)]
    cutoffs: list[tuple] = [(None, seed)] * len(workspace.blocks)
    for own, cutoff in zip(groups, stages.passes.run("cutoffs", _cutoff, tasks), strict=True):
        cutoffs[own.start : own.stop] = [(cutoff, seed)] * len(own)
    wanted = [min(budget, stages.kept(own)[1]) for own, budget in zip(groups, budgets, strict=True)]
    stages.advance("sample", _judge, cutoffs)
    names = ["the sample"] if sources[0].weight is None else [source.path for source in sources]
    for name, own, tokens in zip(names, groups, wanted, strict=True):
        if (found := stages.kept(own)[1]) < _CLOSE_ENOUGH * tokens:
            say(
                f"warning: {name} has only {found:,} of its {tokens:,} tokens, since the next "
                "document is longer than the rest. Remove such with --max-doc-tokens, or cut them "
                "with `shardmill prep --separator`"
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
            f"with these weights is --max-tokens {int(largest)}"
        )
    return [int(share * (max_tokens or largest)) for share in shares]


def _cutoff(
    workspace: Workspace, table: Table, blocks: range, budget: int, seed: int
) -> int | None:
    """The key of the first document that no longer fits. It reads twice, to keep few in memory."""

    def documents() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in blocks:
            rows = table.read(block)
            rows = rows[rows["verdict"] == Verdict.KEPT]
            yield _keys(workspace, block, rows, seed), sizes_of(rows)

    bins = np.zeros(1 << (64 - _BIN_SHIFT), np.int64)
    for keys, sizes in documents():
        np.add.at(bins, keys >> _BIN_SHIFT, sizes)
    if (last := int(bins.cumsum().searchsorted(budget, "right"))) == len(bins):
        return None
    inside = [
        np.stack([k, s.astype(np.uint64)])[:, k >> _BIN_SHIFT == last] for k, s in documents()
    ]
    keys, sizes = np.concatenate(inside, axis=1)
    order, room = keys.argsort(), budget - int(bins[:last].sum())
    return int(keys[order[sizes[order].cumsum().searchsorted(room, "right")]])


def _judge(
    workspace: Workspace, table: Table, block: int, cutoff: int | None, seed: int
) -> tuple[np.ndarray, Any]:
    rows = table.read(block)
    if cutoff is not None:
        is_out = (_keys(workspace, block, rows, seed) >= cutoff) & (rows["verdict"] == Verdict.KEPT)
        rows["verdict"][is_out] = Verdict.NOT_SAMPLED
    return rows, None


def _keys(workspace: Workspace, block: int, rows: np.ndarray, seed: int) -> np.ndarray:
    return random_keys("sample", seed, workspace.split_of(block).source, rows["number"])
