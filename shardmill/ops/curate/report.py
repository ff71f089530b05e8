"""The account of a curation: its counts, removed.jsonl, the summary, and a dry run's examples."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.console import plural, printable
from shardmill.ops.curate.inputs import Source
from shardmill.ops.curate.table import ROW_BITS, Stages, Table, Verdict, Workspace
from shardmill.shards.manifest.manifest import UNITS
from shardmill.storage.folder import shown

_LISTED = slice(Verdict.KEPT + 1, Verdict.NOT_SAMPLED)  # the verdicts that removed.jsonl has
_DUPLICATES = (Verdict.EXACT_DUPLICATE, Verdict.NEAR_DUPLICATE)
_LINES_IN_A_FILE = 1 << 13
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 100

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def json_line(record: dict[str, Any]) -> bytes:
    return _encode(record).encode(errors="backslashreplace") + b"\n"


def counts_of(stages: Stages, sources: Sequence[Source]) -> dict[str, Any]:
    """For the manifest."""
    documents, tokens = stages.documents.sum(axis=0).tolist(), stages.tokens.sum(axis=0).tolist()
    removed = [verdict for verdict in Verdict if verdict and documents[verdict]]
    kept = []
    for number, source in enumerate(sources):
        own = stages.workspace.train_blocks_of(number)
        entry = dict(zip(("documents", "tokens"), stages.kept(own), strict=True))
        before = int(stages.tokens[own.start : own.stop].sum())
        kept.append({"path": source.reader.shards.location, "source_tokens": before, **entry})
    return {
        "source_documents": sum(documents),
        "source_tokens": sum(tokens),
        "removed": {verdict.reason: documents[verdict] for verdict in removed},
        "removed_tokens": {verdict.reason: tokens[verdict] for verdict in removed},
        "train_sources": kept,
        **stages.counts,
    }


def summary_lines(counts: dict[str, Any]) -> list[str]:
    read, sources = counts["source_documents"], counts["train_sources"]
    lines = [f"read {plural(read, 'document')}, {plural(counts['source_tokens'], 'token')}"]
    for reason, documents in counts["removed"].items():
        tokens = counts["removed_tokens"][reason]
        verb = "left out" if reason == Verdict.NOT_SAMPLED.reason else "removed"
        lines.append(
            f"{verb} {documents:,} {reason} ({documents / read:.1%}), {plural(tokens, 'token')}"
        )
    if copies := counts.get("copies_of_val"):
        lines.append(f"exact duplicates of val documents: {copies:,}")
    if not counts["removed"]:
        lines.append("removed nothing")
    for file in counts.get("test_sets", ()):
        about = f"{plural(file['rows'], 'row')}, by {', '.join(file['fields'])}"
        about += f"; {file['too_short']:,} too short" * bool(file["too_short"])
        about += f"; {plural(file['bad_rows'], 'bad row')} skipped" * bool(file["bad_rows"])
        common = f"; {plural(file['boilerplate'], 'boilerplate phrase')} not counted"
        hits = f"hit {plural(file['documents'], 'document')}{common * bool(file['boilerplate'])}"
        lines.append(printable(f"{shown(file['file'])} ({about}): {hits}"))
    total = sum(source["tokens"] for source in sources)
    for source in sources if len(sources) > 1 and total else ():
        lines.append(
            f"{source['tokens'] / total:>6.1%} of train is {shown(source['path'])}: "
            f"{source['tokens']:,} of its {plural(source['source_tokens'], 'token')}"
        )
    return lines


def list_removed(stages: Stages) -> list[str]:
    """Write removed.jsonl in parts. Returns their scratch files."""
    blocks = np.flatnonzero(stages.documents[:, _LISTED].sum(axis=1)).tolist()
    tasks = [(stages.table, block) for block in blocks]
    name = stages.workspace.naming_paths("report")
    return [file for files in stages.passes.run(name, _list, tasks) for file in files]


def example_lines(stages: Stages) -> list[str]:
    """A few of the documents that go for each reason, spread over the sources."""
    tasks = []
    for verdict in list(Verdict)[_LISTED] if stages.workspace.tokenizer else ():
        ends = stages.documents[:, verdict].cumsum()
        for nth in sorted({ends[-1] * n // _EXAMPLES for n in range(_EXAMPLES) if ends[-1]}):
            block = int(ends.searchsorted(nth, "right"))
            tasks.append((stages.table, block, verdict, int(nth - ends[block])))
    return [line for lines in stages.passes.run("examples", _example, tasks) for line in lines]


def _list(workspace: Workspace, table: Table, block: int) -> list[str]:
    rows, files = table.read(block), list[str]()
    rows = rows[(rows["verdict"] >= _LISTED.start) & (rows["verdict"] < _LISTED.stop)]
    for first in range(0, len(rows), _LINES_IN_A_FILE):
        records = _records(workspace, table, block, rows[first : first + _LINES_IN_A_FILE])
        files.append(f"removed/{block}-{len(files)}")
        workspace.scratch.write(files[-1], [b"".join(map(json_line, records))])
    return files


def _records(
    workspace: Workspace, table: Table, block: int, rows: np.ndarray
) -> Iterator[dict[str, Any]]:
    ids = np.unique(rows["match"][np.isin(rows["verdict"], _DUPLICATES)])
    matches = dict(
        zip(ids.tolist(), _places(workspace, ids >> ROW_BITS, table.pick(ids)), strict=True)
    )
    places = _places(workspace, np.full(len(rows), block), rows)
    reasons = [verdict.reason for verdict in Verdict]
    columns = (rows[name].tolist() for name in ("verdict", "match", "similarity"))
    for record, verdict, match, similarity in zip(places, *columns, strict=True):
        record["reason"] = reasons[verdict]
        if verdict in _DUPLICATES:
            record["similarity"], record["match"] = round(similarity, 4), matches[match]
        elif verdict == Verdict.CONTAMINATED and workspace.test_sets:
            record["match"] = workspace.test_sets.describe(match)
        yield record


def _places(workspace: Workspace, blocks: np.ndarray, rows: np.ndarray) -> Iterator[dict[str, Any]]:
    columns = blocks, rows["number"], rows["length"], rows["origin"]
    for block, number, length, origin in zip(*(each.tolist() for each in columns), strict=True):
        split = workspace.split_of(block)
        place = {"source": split.reader.shards.location, "split": split.name, "document": None}
        if number >= 0:
            place["document"], place["file"] = number, workspace.origin_files[origin[0]]
            place[UNITS[origin[1]]] = origin[2]
        yield place | {"tokens": length + (number >= 0)}


def _example(workspace: Workspace, table: Table, block: int, verdict: int, nth: int) -> list[str]:
    def text_of(block: int, rows: np.ndarray) -> str:
        (utf8,) = workspace.texts(workspace.bodies(block, rows)).each()
        return str(utf8, "utf-8", "replace")

    def named(place: dict[str, Any]) -> str:
        number = "start" if place["document"] is None else f"document {place['document']}"
        return f"{shown(place['source'])}, {place['split']} {number}"

    rows = table.read(block)
    rows = rows[rows["verdict"] == verdict][[nth]]
    (record,) = _records(workspace, table, block, rows)
    title, text, start, matches = record["reason"], text_of(block, rows), 0, []
    if verdict in _DUPLICATES:
        other = text_of(int(rows["match"][0]) >> ROW_BITS, table.pick(rows["match"]))
        if verdict == Verdict.NEAR_DUPLICATE:  # show where they part
            title += f", {record['similarity']}"
            start = max(len(os.path.commonprefix([text, other])) - _EXAMPLE_CHARACTERS // 2, 0)  # noqa: RUF071
        matches = [f"  matches  {named(record['match'])}: {_quote(other, start)}"]
    elif match := record.get("match"):
        unit = next(unit for unit in (*UNITS, "document") if unit in match)
        place = f"{shown(match['file'])}, {unit} {match[unit]}"
        matches = [f"  matches  {place}: {_quote(match['phrase'], 0)}"]
    return ["", title, f"  goes     {named(record)}: {_quote(text, start)}", *matches]


def _quote(text: str, start: int) -> str:
    stop = start + _EXAMPLE_CHARACTERS
    return "..." * bool(start) + repr(text[start:stop]) + "..." * (len(text) > stop)
