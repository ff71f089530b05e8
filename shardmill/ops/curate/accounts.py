"""Accounts for a curation: the manifest's counts, the summary, removed.jsonl and edited.jsonl."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmill.console import plural
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.table import KEPT, Table
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.storage.folder import shown

_LINES_IN_A_FILE = 1 << 13  # in each scratch file of removed.jsonl

_Describe = Callable[[Block, np.ndarray], list[dict[str, Any]]]  # gives lines for some rows


def manifest_counts(pipeline: Pipeline) -> dict[str, Any]:
    """Count what was read, what was removed for each reason, and what each source keeps."""
    reasons = pipeline.workspace.reasons
    documents = pipeline.document_counts.sum(axis=0).tolist()
    tokens = pipeline.token_counts.sum(axis=0).tolist()
    removed = [verdict for verdict, count in enumerate(documents) if count and verdict != KEPT]
    train_sources = []
    for number, shards in enumerate(pipeline.workspace.corpus.sources):
        blocks = pipeline.workspace.train_blocks_of(number)
        train_sources.append(
            {
                "path": shards.location,
                "source_tokens": pipeline.source_tokens(blocks),
                "documents": pipeline.kept_documents(blocks),
                "tokens": pipeline.kept_tokens(blocks),
            }
        )
    return {
        "source_documents": sum(documents),
        "source_tokens": pipeline.source_tokens(pipeline.workspace.blocks),
        "removed": {reasons[verdict]: documents[verdict] for verdict in removed},
        "removed_tokens": {reasons[verdict]: tokens[verdict] for verdict in removed},
        **_edit_counts(pipeline),
        "train_sources": train_sources,
        **pipeline.counts,
    }


def _edit_counts(pipeline: Pipeline) -> dict[str, dict[str, int]]:
    """Count the kept documents that each stage edited, and the tokens that it cut from them."""
    reasons = pipeline.workspace.edit_reasons
    edited = dict(zip(reasons, pipeline.edited_counts.sum(axis=0).tolist(), strict=True))
    cut = dict(zip(reasons, pipeline.cut_counts.sum(axis=0).tolist(), strict=True))
    return {"edited": edited, "cut_tokens": cut} if reasons else {}


def summary_lines(stages: Sequence[Stage], counts: dict[str, Any]) -> list[str]:
    """Put a manifest's counts into words."""
    read = counts["source_documents"]
    lines = [f"read {plural(read, 'document')}, {plural(counts['source_tokens'], 'token')}"]
    unlisted = [reason for stage in stages if not stage.is_listed for reason in stage.reasons]
    for reason, documents in counts["removed"].items():
        verb = "left out" if reason in unlisted else "removed"
        tokens = plural(counts["removed_tokens"][reason], "token")
        lines.append(f"{verb} {documents:,} {reason} ({documents / read:.1%}), {tokens}")
    if not counts["removed"]:
        lines.append("removed nothing")
    for reason, documents in counts.get("edited", {}).items():
        if documents:
            cut = counts["cut_tokens"][reason]  # a shorter text may take more tokens
            change = f"{'adding' if cut < 0 else 'cutting'} {plural(abs(cut), 'token')}"
            lines.append(f"edited {documents:,} for {reason} ({documents / read:.1%}), {change}")
    for stage in stages:
        lines += stage.summary_lines(counts)

    sources = counts["train_sources"]
    total = sum(source["tokens"] for source in sources)
    if len(sources) > 1 and total:
        lines += [
            f"{source['tokens'] / total:>6.1%} of train is {shown(source['path'])}: "
            f"{source['tokens']:,} of its {plural(source['source_tokens'], 'token')}"
            for source in sources
        ]
    return lines


def list_removed(pipeline: Pipeline) -> list[str]:
    """Write the lines of removed.jsonl to scratch files, and return their names in order."""
    listed = pipeline.document_counts[:, list(listed_stages(pipeline.workspace))]
    tasks = [(pipeline.table, block) for block in np.flatnonzero(listed.sum(axis=1)).tolist()]
    name = pipeline.workspace.name_with_paths("report")
    return [file for files in pipeline.passes.run(name, _list_block, tasks) for file in files]


def list_edited(pipeline: Pipeline) -> list[str]:
    """Write the lines of edited.jsonl to scratch files, and return their names in order."""
    blocks = np.flatnonzero(pipeline.edited_counts.sum(axis=1)).tolist()
    name, tasks = pipeline.workspace.name_with_paths("edits"), [(pipeline.table, n) for n in blocks]
    return [file for files in pipeline.passes.run(name, _list_edits, tasks) for file in files]


def listed_stages(workspace: Workspace) -> dict[int, Stage]:
    """Return the verdicts that removed.jsonl lists, each with the stage that gives it."""
    stages = [stage for stage in workspace.active_stages if stage.is_listed]
    return {workspace.reasons.index(reason): stage for stage in stages for reason in stage.reasons}


def _list_block(workspace: Workspace, table: Table, number: int) -> list[str]:
    block = Block(workspace, table, number)
    rows = block.rows[np.isin(block.rows["verdict"], list(listed_stages(workspace)))]
    return _write_lines("removed", block, rows, removal_lines)


def _list_edits(workspace: Workspace, table: Table, number: int) -> list[str]:
    block = Block(workspace, table, number)
    rows = block.rows[(block.rows["verdict"] == KEPT) & (block.rows["edits"] != 0)]
    return _write_lines("edited", block, rows, edit_lines)


def _write_lines(folder: str, block: Block, rows: np.ndarray, describe: _Describe) -> list[str]:
    files: list[str] = []
    for first in range(0, len(rows), _LINES_IN_A_FILE):
        files.append(f"{folder}/{block.number}-{len(files)}")
        lines = describe(block, rows[first : first + _LINES_IN_A_FILE])
        block.workspace.write_lines(files[-1], lines)
    return files


def edit_lines(block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
    """Describe edited documents, with a line for each stage that edited one."""
    places = list(block.workspace.places(np.full(len(rows), block.number), rows))
    lines: list[list[dict[str, Any]]] = [[] for _ in places]
    stages = [stage for stage in block.workspace.active_stages if stage.edit_reason]
    for edit, stage in enumerate(stages):
        indices = np.flatnonzero(rows["edits"] & 1 << edit)
        details = stage.edit_details(block, rows[indices])
        for index, more in zip(indices.tolist(), details, strict=True):
            cut = {"reason": stage.edit_reason, "cut_tokens": int(rows["cut"][index, edit])}
            lines[index].append(places[index] | cut | more)
    return [line for own in lines for line in own]


def removal_lines(block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
    """Describe removed documents: each one's place, its reason, and what its stage adds."""
    lines = list(block.workspace.places(np.full(len(rows), block.number), rows))
    for verdict, stage in listed_stages(block.workspace).items():
        indices = np.flatnonzero(rows["verdict"] == verdict)
        for index, more in zip(indices.tolist(), stage.details(block, rows[indices]), strict=True):
            lines[index].update(reason=block.workspace.reasons[verdict], **more)
    return lines
