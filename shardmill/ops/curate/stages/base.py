"""What every stage declares and does. A rule's file imports this, so it must not import NumPy."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import numpy as np

    from shardmill.ops.curate.pipeline import Pipeline
    from shardmill.ops.curate.workspace import Block


class Stage(ABC):
    """Removes train documents, for the reasons that it names. It may also edit them.

    A subclass is made as `Subclass(options, corpus)`, from its own options and the opened sources,
    and sets `is_on`. If it is on, each worker gets a pickled copy of it, once.
    """

    reasons: ClassVar[tuple[str, ...]]  # as the summary, the manifest and removed.jsonl give them
    is_on: bool
    edit_reason = ""  # if it calls `Block.edit`, why; the summary says "edited 7 for <this>"
    runs_before_edits = False  # it also runs before each earlier stage that edits
    runs_after_edits = False  # it runs again after each later stage that edits
    # What it adds to the manifest's settings if it is on. A job resumes only with the same ones.
    settings: Mapping[str, Any] = {}
    needs_text = True  # it decodes documents, so their tokenizer must be known
    is_listed = True  # removed.jsonl and a dry run's examples show the documents that it removes
    is_versioned = False  # what it removes has changed between releases: see curate.RULES_VERSION
    kernel_file = ""  # a file of loops that numba compiles when this stage first runs
    input_paths: Sequence[str] = ()  # what it reads besides the sources
    report_names: Sequence[str] = ()  # the files that it may add to the output

    def check(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Refuse what cannot work, before any stage has spent time on the documents."""

    @abstractmethod
    def run(self, pipeline: Pipeline) -> None:
        """Run passes on the workers, and set the verdicts with `pipeline.update_table`."""

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        """Return what to add to each of these rows' lines in removed.jsonl."""
        values = rows["value"].tolist()
        return [{} if math.isnan(value) else {"value": round(value, 4)} for value in values]

    def edit_details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        """Return what to add to each of these rows' lines in edited.jsonl."""
        return [{}] * len(rows)

    def summary_lines(self, counts: dict[str, Any]) -> list[str]:
        """Put into words whatever `run` added to `pipeline.counts`."""
        return []
