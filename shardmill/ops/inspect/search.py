"""The command that finds a phrase, and prints a line for each hit."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.checks import as_count
from shardmill.console import plural, printable, say
from shardmill.errors import named
from shardmill.ops.inspect import phrase as searching
from shardmill.ops.inspect.phrase import MOST_HITS_HELD, Hit
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_inspect
from shardmill.storage.folder import shown

_STEPS_SHOWN = 20


def search(
    text: str,
    ignore_case: bool,
    as_json: bool,
    run: Path | None = None,
    workers: str | None = None,
    **source: Any,
) -> None:
    reader, identity = open_to_inspect(source.pop("path"), Hints(**source), descend=False)
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: reading it as {identity.name}")
    count = None if workers is None else as_count("workers", workers)
    find = functools.partial(searching.search, reader, identity.tokenizer, text, ignore_case, count)
    found: Iterable[tuple[Hit, list[int] | None]]
    if run is None:
        found = ((hit, None) for hit in find())
    else:
        found = _with_steps(find, run, Dataset(reader.shards, identity, "train"))

    total, documents, last = 0, 0, None
    is_val = reader.shards.is_single_file and split_by_name(reader.shards.shards[0].name) == "val"
    for hit, own_steps in found:
        hit = hit._replace(split="val") if is_val else hit
        print(json.dumps(_record(hit, own_steps)) if as_json else _line(hit, own_steps))
        total, documents, last = total + 1, documents + (hit[:2] != last), hit[:2]
    advice = "" if total or ignore_case else f". Case counts, unless you add {named('ignore_case')}"
    say(f"{plural(total, 'hit')} in {plural(documents, 'document')}{advice}")


def _with_steps(
    find: Callable[[], Iterator[Hit]], run: Path, data: Dataset
) -> Iterator[tuple[Hit, list[int]]]:
    from shardmill.runs.trace import RunHistory

    history = RunHistory(run)
    history.require_source(data)
    hits = find()
    held = list(itertools.islice(hits, MOST_HITS_HELD))
    ranges = ((h.start, h.stop) for h in itertools.chain(held, hits) if h.split == "train")
    steps = iter(history.steps_with(data, np.fromiter(ranges, (np.int64, 2))))
    for hit in held if len(held) < MOST_HITS_HELD else find():
        yield hit, next(steps) if hit.split == "train" else []


def _record(hit: Hit, steps: list[int] | None) -> dict[str, Any]:
    record: dict[str, Any] = {"split": hit.split, "document": hit.document, "position": hit.start}
    if hit.origin:
        record |= {"file": hit.origin[0], hit.origin[1]: hit.origin[2]}
    record |= {"match": hit.context[1], "context": "".join(hit.context)}
    return record if steps is None else record | {"steps": steps}


def _line(hit: Hit, steps: list[int] | None) -> str:
    place = "before document 0" if hit.document is None else f"document {hit.document}"
    heading = f"{hit.split} {place}"
    if hit.origin:
        heading += f" ({shown(hit.origin[0])}, {hit.origin[1]} {hit.origin[2]})"
    if steps is not None:
        more = f" and {len(steps) - _STEPS_SHOWN:,} more" * (len(steps) > _STEPS_SHOWN)
        listed = ", ".join(map(str, steps[:_STEPS_SHOWN])) + more
        heading += f", step{'s' * (len(steps) > 1)} {listed}" if steps else ", not trained on"
    line = printable("{}: {}[[{}]]{}".format(heading, *hit.context))
    return line.replace("\n", "\\n").replace("\t", "\\t")
