"""What a dry run finds: the counts of the real job, and a few examples for each reason."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.calls import Facts
from shardmill.console import plural
from shardmill.ops.curate import accounts
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.table import KEPT, Table
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.ops.examples.examples import (
    EXAMPLES_OF_A_REASON,
    Example,
    Line,
    Sources,
    spread,
    terminal_text,
)
from shardmill.ops.examples.excerpts import text_of

_CHARACTERS = 100  # of each example


@dataclass(frozen=True)
class DryRun(Facts):
    """What curate would do."""

    documents: int  # that train would have
    tokens: int
    removed: dict[str, int]  # documents, by reason
    edited: dict[str, int]
    counts: dict[str, Any]  # all that curate would count in the manifest, such as `removed_tokens`
    examples: list[Example]


def facts_of(pipeline: Pipeline) -> DryRun:
    train, counts = pipeline.workspace.train_blocks, accounts.manifest_counts(pipeline)
    return DryRun(
        documents=pipeline.kept_documents(train),
        tokens=pipeline.kept_tokens(train),
        removed=counts["removed"],
        edited=counts.get("edited", {}),
        counts=counts,
        examples=_examples(pipeline, counts),
    )


def lines_of(facts: DryRun, stages: list[Stage]) -> list[str]:
    """Put a dry run's facts into words."""
    size = f"{plural(facts.documents, 'document')}, {plural(facts.tokens, 'token')}"
    lines = [f"dry run, so nothing was written. Train would have {size}"]
    lines += [f"  {line}" for line in accounts.summary_lines(stages, facts.counts)]
    for example in facts.examples:
        lines += ["", f"{example.reason}, {example.measure}" if example.measure else example.reason]
        verb = "goes" if example.cut_tokens is None else "edited"
        lines.append(f"  {verb:<8} {example.place}: {terminal_text(example, repr)}")
        if match := example.match:
            lines.append(f"  matches  {match.place}: {terminal_text(match, repr)}")
    return lines


def _examples(pipeline: Pipeline, counts: dict[str, Any]) -> list[Example]:
    workspace, corpus = pipeline.workspace, pipeline.workspace.corpus
    if corpus.tokenizer is None:
        return []
    removals = [
        (pipeline.table, verdict, *place)
        for verdict in accounts.listed_stages(workspace)
        for place in _choose(pipeline.document_counts[:, verdict])
    ]
    edits = [
        (pipeline.table, edit, *place)
        for edit in range(len(workspace.edit_reasons))
        for place in _choose(pipeline.edited_counts[:, edit])
    ]
    shards = {each.location: each for each in corpus.sources}
    sources = Sources(shards.__getitem__, corpus.tokenizer, corpus.vocabulary.delimiter, counts)
    removed = pipeline.passes.run("examples", _removed_document, removals)
    edited = pipeline.passes.run("examples of edits", _edited_document, edits)
    examples = [sources.example(line, _CHARACTERS) for line in removed]
    return examples + [sources.example(line, _CHARACTERS, text) for line, text in edited]


def _choose(counts: np.ndarray) -> Iterator[tuple[int, int]]:
    """Given a reason's count in each block, yield each example's block and its number there."""
    ends = counts.cumsum()
    for nth in spread(int(counts.sum()), EXAMPLES_OF_A_REASON):
        block = int(ends.searchsorted(nth, "right"))
        yield block, nth - int(ends[block] - counts[block])


def _removed_document(
    workspace: Workspace, table: Table, verdict: int, number: int, nth: int
) -> Line:
    """Describe the nth document of a block that has this verdict."""
    block = Block(workspace, table, number)
    (line,) = accounts.removal_lines(block, block.rows[block.rows["verdict"] == verdict][[nth]])
    return line


def _edited_document(
    workspace: Workspace, table: Table, edit: int, number: int, nth: int
) -> tuple[Line, str]:
    """Describe the nth document of a block that has this edit, and return its new text too."""
    block, corpus = Block(workspace, table, number), workspace.corpus
    assert corpus.tokenizer is not None
    row = block.rows[(block.rows["verdict"] == KEPT) & (block.rows["edits"] & 1 << edit > 0)][[nth]]
    lines = accounts.edit_lines(block, row)
    (line,) = (line for line in lines if line["reason"] == workspace.edit_reasons[edit])
    tokens = workspace.read_tokens(block.split, row).tokens
    return line, text_of(tokens, corpus.tokenizer, corpus.vocabulary.delimiter)
