"""`search` finds a phrase in shards, and the steps at which a run trained on it."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.errors import named
from shardmill.ops.inspect.options import SearchOptions
from shardmill.ops.inspect.phrase import MOST_HITS_HELD, Match, find_phrase
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.identity import Hints
from shardmill.shards.manifest.manifest import UNITS
from shardmill.shards.open import open_to_inspect
from shardmill.storage.folder import shown

_STEPS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Hit(Facts):
    """One place where the phrase occurs."""

    split: str
    document: int | None  # None before the first document
    position: int  # of its first token, from the start of the split
    file: str | None = None  # that the document came from, with its place there in one of these
    row: int | None = None
    line: int | None = None
    token: int | None = None
    record: int | None = None
    match: str
    context: str  # the match with the text around it
    steps: list[int] | None = None  # that trained on it, if a run was given
    offset: int = field(default=0, repr=False)  # of the match in its context


@operation(SearchOptions)
def search(options: SearchOptions) -> Iterator[Hit]:
    """Return a list of every place where a phrase occurs, in the order of the shards.

    >>> phrase = shardmill.open("shards/web").text(7)[:40]
    >>> hits = shardmill.search("shards/web", phrase)
    >>> ("train", 7) in [(hit.split, hit.document) for hit in hits]
    True
    """
    reader, identity = open_to_inspect(options.path, Hints.of(options), descend=False)
    shards = reader.shards
    if identity.basis == "guess":
        say(f"{shards.path} does not name its vocabulary: reading it as {identity.name}")
    find = functools.partial(
        find_phrase, reader, identity.tokenizer, options.text, options.ignore_case, options.workers
    )
    found: Iterable[tuple[Match, list[int] | None]]
    if options.run is None:
        found = ((match, None) for match in find())
    else:
        found = _with_steps(find, Path(options.run), Dataset(shards, identity, "train"))

    # A shard that is named by itself opens as train, whatever it is.
    is_val_shard = shards.is_single_file and split_by_name(shards.shards[0].name) == "val"
    for match, steps in found:
        yield _as_hit(match, "val" if is_val_shard else match.split, steps)


def _with_steps(
    find: Callable[[], Iterator[Match]], run: Path, data: Dataset
) -> Iterator[tuple[Match, list[int]]]:
    """Pair each match with the steps that trained on it.

    The run is replayed once for all matches. If they are too many to hold meanwhile, only their
    positions are kept, and the shards are searched again.
    """
    from shardmill.runs.history import RunHistory  # imports torch

    history = RunHistory(run)
    history.require_source(data)
    matches = find()
    held = list(itertools.islice(matches, MOST_HITS_HELD))
    in_train = (match for match in itertools.chain(held, matches) if match.split == "train")
    ranges = np.fromiter(((match.start, match.stop) for match in in_train), (np.int64, 2))
    steps = iter(history.steps_with(data, ranges))
    for match in held if len(held) < MOST_HITS_HELD else find():
        yield match, next(steps) if match.split == "train" else []


def _as_hit(match: Match, split: str, steps: list[int] | None) -> Hit:
    file, unit, number = match.origin or (None, None, None)
    return Hit(
        split=split,
        document=match.document,
        position=match.start,
        file=file,
        row=number if unit == "row" else None,
        line=number if unit == "line" else None,
        token=number if unit == "token" else None,
        record=number if unit == "record" else None,
        match=match.text,
        context=match.before + match.text + match.after,
        steps=steps,
        offset=len(match.before),
    )


def print_hits(hits: Iterable[Hit], options: SearchOptions) -> None:
    """Print each hit as it is found, and then their count."""
    total = documents = 0
    for _, in_document in itertools.groupby(hits, key=lambda hit: (hit.split, hit.document)):
        documents += 1
        for hit in in_document:
            total += 1
            print(json.dumps(hit) if options.json else _line(hit))
    summary = f"{plural(total, 'hit')} in {plural(documents, 'document')}"
    if not total and not options.ignore_case:
        summary += f". Case counts, unless you add {named('ignore_case')}"
    say(summary)


def _line(hit: Hit) -> str:
    place = "before document 0" if hit.document is None else f"document {hit.document}"
    heading = f"{hit.split} {place}"
    if hit.file is not None:
        unit = next(unit for unit in UNITS if unit in hit)
        heading += f" ({shown(hit.file)}, {unit} {hit[unit]})"
    if hit.steps is not None:
        heading += f", {_steps_text(hit.steps)}"
    before, after = hit.context[: hit.offset], hit.context[hit.offset + len(hit.match) :]
    line = printable(f"{heading}: {before}[[{hit.match}]]{after}")
    return line.replace("\n", "\\n").replace("\t", "\\t")


def _steps_text(steps: list[int]) -> str:
    if not steps:
        return "not trained on"
    listed = ", ".join(map(str, steps[:_STEPS_SHOWN]))
    if len(steps) > _STEPS_SHOWN:
        listed += f" and {len(steps) - _STEPS_SHOWN:,} more"
    return f"step {listed}" if len(steps) == 1 else f"steps {listed}"
