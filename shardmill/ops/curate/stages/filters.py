"""The first stages: list the documents, then judge each by itself."""

from typing import Any

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.ops.curate.table import ROW, Stages, Table, Verdict, Workspace, sizes_of
from shardmill.ops.from_shards import check_ids
from shardmill.ops.user_filter import ASKED_TWICE, rejection


def list_documents(stages: Stages) -> None:
    """Make the first table, in which every document is kept."""
    stages.advance("index", _index, stages.for_blocks())


def by_length(stages: Stages, least: int | None, most: int | None, is_merge: bool) -> None:
    """Also numbers the documents, and drops a fragment that another document would run into.

    In a mere merge, the first source's stays where it was: at the start of its split.
    """
    tasks, before = [], 0
    for block, count in enumerate(stages.documents.sum(axis=1).tolist()):
        split = stages.workspace.split_of(block)
        if stages.workspace.range_of(block).start == 0:
            before = -int(not len(split.reader.starts(0, 1)))
        bounds = (least, most) if split.name == "train" else (None, None)
        keeps_fragment = split.source == 0 and (is_merge or split.name == "val")
        tasks.append((before, *bounds, keeps_fragment))
        before += count
    stages.advance("lengths", _by_length, tasks)


def by_function(stages: Stages) -> None:
    stages.advance("filter", _by_function, stages.for_blocks())


def _index(workspace: Workspace, _: Table, block: int) -> tuple[np.ndarray, Any]:
    split, positions = workspace.split_of(block), workspace.range_of(block)
    shards, found = split.reader.shards, [np.zeros(0, ROW)]
    for span in split.reader.spans(positions.start, positions.stop):
        check_ids(shards, span.position, span.tokens, workspace.vocabulary)
        rows, origins = np.zeros(len(span.starts), ROW), shards.origins_at(span.edges)
        origins["file"] = split.origin_files[origins["file"]]
        rows["start"], rows["length"] = span.position + span.starts, span.stops - span.starts
        rows["origin"] = origins
        found.append(rows)
    return np.concatenate(found), None


def _by_length(
    workspace: Workspace,
    table: Table,
    block: int,
    first_number: int,
    least: int | None,
    most: int | None,
    keeps_fragment: bool,
) -> tuple[np.ndarray, Any]:
    rows = table.read(block)
    rows["number"] = first_number + np.arange(len(rows))
    verdicts, sizes = rows["verdict"], sizes_of(rows)
    if least:
        verdicts[sizes < least] = Verdict.TOO_SHORT
    if most:
        verdicts[sizes > most] = Verdict.TOO_LONG
    if not keeps_fragment:
        verdicts[rows["number"] < 0] = Verdict.FRAGMENT
    return rows, None


def _by_function(workspace: Workspace, table: Table, block: int) -> tuple[np.ndarray, Any]:
    assert workspace.filter is not None
    rows, keep, split = table.read(block), workspace.filter.keep, workspace.split_of(block)
    for indices, texts in workspace.kept_texts(block, rows) if split.name == "train" else ():
        for asked, (index, utf8) in enumerate(zip(indices.tolist(), texts.each(), strict=True)):
            skip = rejection(keep, text := str(utf8, "utf-8", "replace"))
            if skip and skip.problem:
                place = f"{split.reader.shards.path}, document {rows['number'][index]}"
                raise ShardmillError(f"{place}: {skip.problem}")
            if asked < ASKED_TWICE and rejection(keep, text) != skip:
                raise ShardmillError(
                    "filter gave two answers for one text, so the shards would depend on the "
                    f"workers. For a sample use {named('max_tokens')}, and for copies "
                    f"{named('dedup')}"
                )
            if skip:
                rows["verdict"][index] = Verdict.FILTERED
    return rows, None
