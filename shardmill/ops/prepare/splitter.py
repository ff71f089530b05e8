"""How prep parts documents into train and val, and what its summary says of that."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmill.errors import named
from shardmill.readers import DocumentBatch, InputFile, Listing, are_validation
from shardmill.shards.manifest.manifest import Manifest

STATED = "with_stated_split"  # in a tally: the documents whose file or row named their split


@dataclass(frozen=True)
class Splitter:
    """Follows what files and rows say of their split, and hashes the text of the others."""

    fraction: float = 0.0
    is_given: bool = False  # the user asked for this share, so it is also taken from stated train
    val_inputs: frozenset[int] = frozenset()
    asked_for: frozenset[int] = frozenset()  # the inputs whose rows' split does not count

    @classmethod
    def of(
        cls, listing: Listing, inputs: Sequence[InputFile], fraction: float, is_given: bool
    ) -> "Splitter":
        val = frozenset(n for n, file in enumerate(inputs) if file in listing.splits)
        asked_for = frozenset(n for n, file in enumerate(inputs) if file in listing.asked_for)
        return cls(fraction, is_given, val, asked_for)

    def with_splits(self, input: int, documents: DocumentBatch) -> DocumentBatch:
        """Leave out test rows, and give the others the splits that count."""
        if input in self.asked_for:
            return replace(documents, splits=None)
        documents = documents.without_splits("test")
        if input in self.val_inputs:
            return replace(documents, splits=["val"] * len(documents.texts))
        return documents

    def are_validation(
        self, texts: Iterable[bytes | memoryview], stated: list[str | None], tally: Counter[str]
    ) -> np.ndarray:
        is_val = are_validation(texts, self.fraction)
        if any(stated):
            splits = np.array(stated, object)
            tally[STATED] += len(stated) - stated.count(None)
            if not self.is_given:
                is_val &= splits != "train"
            is_val |= splits == "val"
        return is_val


def split_lines(listing: Listing, manifest: Manifest) -> list[str]:
    """Say where val came from or why there is none, and which test files stayed out."""
    lines, fraction = [], manifest.settings["val_fraction"]
    has_val = any(shard.split == "val" for shard in manifest.shards)
    if names := listing.names("val"):
        more = f", and {100 * fraction:g}% of the other documents" if fraction else ""
        lines.append(f"val is {names}{more}")
    elif manifest.counts.get(STATED) and has_val:
        lines.append("val has the rows whose split field says so")
    elif manifest.counts.get(STATED):
        lines.append(
            f"there is no val split, since no row's split is val: give {named('val_fraction')}"
        )
    elif fraction and not has_val:
        lines.append(
            f"there is no val split: {100 * fraction:g}% of so few documents is none. For one, "
            f"raise {named('val_fraction')}"
        )
    if names := listing.names("test"):
        lines.append(f"left out {names}, as test data")
    return lines
