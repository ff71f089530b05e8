"""Leave out the train documents for which a sample or a mix has no room.

Each document has a random key, and documents are taken in the order of their keys until the budget
of tokens is full. So a sample is uniform, and with the same seed a smaller one lies within a
larger. If a long document leaves much of the budget unfilled, the sample skips it, and goes on with
the documents that still fit.
"""

from fractions import Fraction
from functools import partial

import numpy as np

from shardmill.console import say
from shardmill.errors import named
from shardmill.jobs.job import NoDataset
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.cutoff import LAST_KEY, Keyed, fill, random_keys
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.stages.options import SampleOptions
from shardmill.ops.curate.table import KEPT, Table, output_lengths
from shardmill.ops.curate.workspace import Block, Workspace

_REASON = "not sampled"
_FULL_ENOUGH = 0.9  # of a budget
_ANY_LENGTH = 1 << 62

# The first key and the last key of a range, and the length of the longest document kept in it.
_KeyRange = tuple[int, int, int]


class Sample(Stage):
    """Sources with weights each get a budget of their own. Sources without share one."""

    reasons = (_REASON,)
    needs_text = False
    is_listed = False  # it may leave out nearly every document

    def __init__(self, options: SampleOptions, corpus: Corpus) -> None:
        self._max_tokens, self._seed = options.max_tokens, options.seed
        self.is_on = bool(options.max_tokens or corpus.weights)
        self.settings = {"weights": corpus.weights or None, "max_tokens": options.max_tokens}

    def run(self, pipeline: Pipeline) -> None:
        corpus, train = pipeline.workspace.corpus, pipeline.workspace.train_blocks
        if self._max_tokens and not corpus.weights:
            if (total := pipeline.kept_tokens(train)) < self._max_tokens:
                limit = named("max_tokens")
                say(f"train has {total:,} tokens, which is less than {limit}: all are kept")
            self._sample(pipeline, [train], [self._max_tokens])
            return
        groups = [pipeline.workspace.train_blocks_of(n) for n in range(len(corpus.sources))]
        budgets = self._budgets(pipeline, groups)
        self._sample(pipeline, groups, budgets)
        for shards, blocks, budget in zip(corpus.sources, groups, budgets, strict=True):
            if (filled := pipeline.kept_tokens(blocks)) < _FULL_ENOUGH * budget:
                raise NoDataset(
                    f"{shards.path} fills only {filled:,} of its {budget:,} tokens in the mix, "
                    "since its other documents are too long. Make a larger mix, or cut them with "
                    "`shardmill prep --separator`"
                )

    def _budgets(self, pipeline: Pipeline, groups: list[range]) -> list[int]:
        """Return how many tokens each source gives to the mix, given each source's blocks."""
        corpus = pipeline.workspace.corpus
        sizes = [pipeline.kept_tokens(blocks) for blocks in groups]
        weights = [Fraction(str(weight)) for weight in corpus.weights]
        shares = [weight / sum(weights) for weight in weights]
        # The source that runs out first sets the size of the largest possible mix.
        largest, scarce = min((sizes[n] / share, n) for n, share in enumerate(shares) if share)
        has = f"{corpus.sources[scarce].path} has {sizes[scarce]:,} train tokens"
        if not largest:
            why = pipeline.why_removed(groups[scarce])
            raise NoDataset(f"{has} left for its share of the mix ({why})")
        if self._max_tokens and self._max_tokens > largest:
            raise NoDataset(
                f"{has}, too few for {float(shares[scarce]):.1%} of {self._max_tokens:,}. "
                f"The largest mix with these weights is {named('max_tokens', int(largest))}"
            )
        return [int(share * (self._max_tokens or largest)) for share in shares]

    def _sample(self, pipeline: Pipeline, groups: list[range], budgets: list[int]) -> None:
        """Cut each group of blocks down to its budget of tokens."""
        tasks = [
            (pipeline.table, blocks, budget, self._seed)
            for blocks, budget in zip(groups, budgets, strict=True)
        ]
        kept_ranges = pipeline.passes.run("cutoffs", _ranges_to_keep, tasks)
        by_block: list[list[_KeyRange]] = [[] for _ in pipeline.workspace.blocks]
        for blocks, ranges in zip(groups, kept_ranges, strict=True):
            by_block[blocks.start : blocks.stop] = [ranges] * len(blocks)
        pipeline.update_table("sample", partial(_judge, self._seed), by_block)


def _kept(block: Block, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices, the keys and the lengths of a block's documents that are still kept."""
    indices = np.flatnonzero(block.rows["verdict"] == KEPT)
    keys = random_keys("sample", seed, block.split.source, block.rows["number"][indices])
    return indices, keys, output_lengths(block.rows)[indices]


def _ranges_to_keep(
    workspace: Workspace, table: Table, blocks: range, budget: int, seed: int
) -> list[_KeyRange]:
    """Return the ranges of keys whose documents fill the budget. One range is usually enough."""

    def documents(first: int, longest: int) -> Keyed:
        for block in blocks:
            _, keys, lengths = _kept(Block(workspace, table, block), seed)
            fits = (keys >= first) & (lengths <= longest)
            yield keys[fits], lengths[fits]

    ranges, first, room, longest = [], 0, budget, _ANY_LENGTH
    while first <= LAST_KEY and room > (1 - _FULL_ENOUGH) * budget:
        stop, room = fill(partial(documents, first, longest), room)
        ranges.append((first, stop - 1, longest))
        first, longest = stop + 1, room
    return ranges


def _judge(seed: int, block: Block, ranges: list[_KeyRange]) -> None:
    if block.split.name == "train":
        indices, keys, lengths = _kept(block, seed)
        is_left_out = np.ones(len(indices), bool)
        for first, last, longest in ranges:
            is_left_out &= (keys < first) | (keys > last) | (lengths > longest)
        block.remove(indices[is_left_out], _REASON)
