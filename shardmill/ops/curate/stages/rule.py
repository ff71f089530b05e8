"""A rule is a stage that judges each train document by itself, from its text or its tokens.

To add one, write a file like lengths.py, with its options and its `judge`, and add a row for it to
`STAGES`. The flag, the keyword, the counts, removed.jsonl and the dry run follow from that.
`curate --help` imports the file, so import anything slow, such as NumPy, inside `judge`.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from shardmill.ops.curate.stages.base import Stage

if TYPE_CHECKING:
    import numpy as np

    from shardmill.ops.curate.corpus import Corpus
    from shardmill.ops.curate.pipeline import Pipeline
    from shardmill.ops.curate.workspace import Block, Texts
    from shardmill.tokenizer import TokenBatch


class Measured(NamedTuple):
    """Which documents to remove, and the value by which each was judged, for removed.jsonl."""

    is_removed: Sequence[bool] | np.ndarray
    values: Sequence[float] | np.ndarray


Removals = Mapping[str, "Sequence[bool] | np.ndarray | Measured"]  # by reason


@dataclass(frozen=True)
class Documents:
    """A batch of documents for a rule to judge. Tokens and texts are read only if it uses them."""

    block: Block
    indices: np.ndarray  # of their rows in the block

    @cached_property
    def rows(self) -> np.ndarray:
        return self.block.rows.take(self.indices)

    @property
    def lengths(self) -> np.ndarray:
        """The documents' lengths in tokens, with the delimiter."""
        return self.rows["length"] + 1

    @cached_property
    def tokens(self) -> TokenBatch:
        """The documents' tokens, without delimiters. `tokens[n]` is one document's."""
        return self.block.workspace.read_tokens(self.block.split, self.rows)

    @cached_property
    def utf8(self) -> Texts:
        return self.block.workspace.decode(self.tokens)

    @cached_property
    def texts(self) -> list[str]:
        return self.utf8.strings()

    @cached_property
    def can_edit(self) -> np.ndarray:
        return self.block.can_edit(self.indices, self.tokens, self.utf8)

    def edit(self, reason: str, texts: Mapping[int, str]) -> None:
        """Give documents new texts, by their numbers in the batch, where `can_edit` allows."""
        numbers = [number for number in texts if self.can_edit[number]]
        self.block.edit(self.indices[numbers], reason, [texts[number] for number in numbers])


class Rule(Stage):
    """A subclass names its `reasons`, and writes `judge`."""

    def __init__(self, options: Any, corpus: Corpus) -> None:
        """Turn the rule on if any of its options is given. The manifest stores those."""
        self.options = options
        given = {}
        for field in fields(options):
            value = getattr(options, field.name)
            if value != field.default:
                given[field.name] = list(value) if isinstance(value, tuple) else value
        self.settings, self.is_on = given, bool(given)

    @abstractmethod
    def judge(self, documents: Documents) -> Removals:
        """Return for each reason which documents to remove. Where several apply, the first counts.

        It runs in the workers, and must always give the same answer for the same document.
        """

    def run(self, pipeline: Pipeline) -> None:
        name = " ".join(re.findall("[A-Z][^A-Z]*", type(self).__name__)).lower()  # as "web rules"
        pipeline.update_table(name, partial(_judge, type(self)))


def _judge(rule_type: type[Rule], block: Block) -> None:
    import numpy as np

    rule = block.workspace.stage(rule_type)
    is_train = block.split.name == "train"
    if not (is_train or rule.edit_reason):  # `Block.edit` says why val is edited
        return
    for indices in block.kept_batches():
        removals = rule.judge(Documents(block, indices))
        for reason, found in reversed(list(removals.items()) if is_train else []):
            flags, values = found if isinstance(found, Measured) else (found, np.nan)
            chosen = np.flatnonzero(flags)
            if len(chosen):
                values = np.broadcast_to(values, len(flags))
                block.remove(indices[chosen], reason, value=values[chosen])
