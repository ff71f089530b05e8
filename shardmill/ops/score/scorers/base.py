"""What every scorer has."""

from abc import ABC, abstractmethod

import pyarrow as pa

from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError
from shardmill.ops.curate.workspace import Texts


class BatchFailed(ShardmillError):
    """A scorer failed on these texts. Its caller adds the column and the documents' numbers."""


class Scorer(ABC):
    """The driver makes a scorer, and each worker gets a copy. So it loads its model on first use.

    A text's value must not depend on the other texts in its batch, since batches differ between
    vocabularies.
    """

    name: str  # what the manifest and the summary call it
    digest: str  # changes if its values may
    meaning: str | None = None  # says what a value is, where the name does not
    task_tokens = 1 << 20  # the most that one task scores, which should take seconds

    @abstractmethod
    def score(self, texts: Texts) -> pa.Array:
        """Return a value for each text, as float64, int64, bool or string."""

    def most_workers(self) -> int:
        """Return how many workers this machine has room for."""
        return usable_cores()
