"""`show` gives documents as text, or examples of those that curate removed or edited."""

import codecs
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.errors import ShardmillError, named
from shardmill.ops.curate.web.rules import RULES
from shardmill.ops.examples.curated import Curated
from shardmill.ops.examples.examples import Example, spread, terminal_text
from shardmill.ops.examples.excerpts import Excerpt
from shardmill.ops.inspect.options import ShowOptions
from shardmill.shards.dataset import Dataset
from shardmill.shards.identity import Hints
from shardmill.shards.open import OpenedShards, open_to_inspect, without_large_downloads
from shardmill.tokenizer import Tokenizer

_TOKEN_END = "│"
_EXAMPLES = 10  # of a reason, unless the user chooses some
_EXAMPLE_CHARACTERS = 1500


@dataclass(frozen=True)
class Document(Facts):
    split: str
    document: int
    tokens: int
    origin: str
    text: str  # with [[ ]] around what is trained on, if the shards have a loss mask
    columns: dict[str, Any]


@operation(ShowOptions)
def show(options: ShowOptions) -> Iterator[Any]:
    """Return a list of documents, each with its text, origin and columns.

    With `removed`, they are examples instead, each with an excerpt and what it matches.

    >>> [each.document for each in shardmill.show("shards/web", doc="2:4")]
    [2, 3]
    """
    opened = open_to_inspect(options.path, Hints.of(options))
    if options.removed is None:
        return _documents(opened, options)
    return _examples(opened, options.removed, options)


def print_documents(documents: Iterable[Document | Example], options: ShowOptions) -> None:
    for index, each in enumerate(documents):
        if index:
            print()
        size = plural(each.tokens, "token")
        if isinstance(each, Document):
            heading = f"document {each.document} of {each.split}, {size}, from {each.origin}"
            _print(heading, each.columns, each.text)
            continue
        _print_excerpt(f"{each.reason}, {each.measure or size}:", each)
        if each.match:
            _print_excerpt("\nit matches", each.match)


def _print_excerpt(label: str, excerpt: Excerpt) -> None:
    _print(f"{label} {excerpt.place}", excerpt.columns, terminal_text(excerpt))


def _print(heading: str, columns: dict[str, Any], text: str) -> None:
    print(printable(heading))
    for name, value in columns.items():
        print(printable(f"  {name}: {'null' if value is None else value}", keep=""))
    print(printable(f"\n{text}"))


def _documents(opened: OpenedShards, options: ShowOptions) -> Iterator[Document]:
    identity = opened.identity
    own_split = options.path.split if isinstance(options.path, Dataset) else "train"
    data = Dataset(without_large_downloads(opened.shards), identity, options.split or own_split)
    if identity.basis == "guess":
        say(f"{opened.shards.path} does not name its vocabulary: showing it as {identity.name}")
    numbers = _choose(len(data), data.split, options)
    rows: Iterable[dict[str, Any]] = ({} for _ in numbers)
    if data.shards.columns:
        tables = data.shards.of_split(data.split).column_reader.picked(numbers)
        rows = (row for table in tables for row in table.to_pylist())
    for number, columns in zip(numbers, rows, strict=True):
        yield _read(data, number, columns, mark_ends=options.tokens)


def _examples(opened: OpenedShards, typed: str, options: ShowOptions) -> Iterator[Example]:
    curated, path = Curated(opened), opened.shards.path
    counts = curated.edited | curated.removed
    reason = _reason(typed, [*curated.removed, *curated.edited], path)
    numbers: Sequence[int] = spread(counts[reason], _EXAMPLES)
    if options.doc is not None or options.sample:
        numbers = _choose(counts[reason], repr(reason), options)
    shown = 0
    wanted = numbers if isinstance(numbers, range) else set(numbers)
    for example in curated.examples({reason: wanted}, _EXAMPLE_CHARACTERS):
        shown += 1
        yield example

    verb = "removed" if reason in curated.removed else "edited"
    total = f"{plural(counts[reason], 'document')} that curate {verb} ({reason})"
    if not shown:
        why = "; ".join(curated.problems) or f"{path} does not list them"
        raise ShardmillError(f"cannot show the {total}: {why}")
    for problem in curated.problems:
        say(f"some cannot be shown: {problem}")
    if shown < counts[reason]:
        say(f"\n{shown:,} of the {total}. {named('doc')} and {named('sample')} choose others")


def _reason(typed: str, reasons: list[str], path: str) -> str:
    """Return the reason that the user means, by its words or by the name of its rule.

    Letter case and a leading "with" do not matter, and - or _ may stand for a space.
    """

    def plain(reason: str) -> str:
        words = reason.casefold().replace("-", " ").replace("_", " ").split()
        return " ".join(words).removeprefix("with ")

    meant = next(
        (rule.reason for rule in RULES.values() if plain(rule.name) == plain(typed)), typed
    )
    for reason in reasons:
        if plain(reason) == plain(meant):
            return reason
    if not reasons:
        raise ShardmillError(f"{path} records no removal or edit by curate")
    raise ShardmillError(
        f"{path} has no reason {typed!r}. Give {named('removed')} one of "
        + ", ".join(map(repr, reasons))
    )


def _choose(count: int, whose: str, options: ShowOptions) -> Sequence[int]:
    """Return the numbers of those to show, in order, out of a split's or a reason's documents."""
    wanted = options.doc
    if wanted is None:
        wanted = slice(None) if options.sample else 0
    numbers: Sequence[int] = range(count)
    if isinstance(wanted, slice):
        numbers = numbers[wanted]
        typed = ":".join("" if end is None else str(end) for end in (wanted.start, wanted.stop))
    else:
        numbers = [numbers[wanted]] if -count <= wanted < count else []
        typed = str(wanted)
    if not numbers:
        raise ShardmillError(f"there is no document {typed}: {whose} has {count:,}, counted from 0")
    if options.sample is None:
        return numbers
    return sorted(random.Random(options.seed).sample(numbers, min(options.sample, len(numbers))))


def _read(data: Dataset, number: int, columns: dict[str, Any], mark_ends: bool) -> Document:
    ids, text = data[number], data.text(number)
    if data.mask is not None:
        start = int(data.starts.read(number, number + 1)[0])
        text = _marked(data.tokenizer, ids, data.mask.read(start, start + len(ids)), mark_ends)
    elif mark_ends:
        text = _marked(data.tokenizer, ids, np.zeros(len(ids), np.uint8), mark_ends)
    return Document(data.split, number, len(ids), str(data.origin(number)), text, columns)


def _marked(tokenizer: Tokenizer, ids: np.ndarray, mask: np.ndarray, mark_ends: bool) -> str:
    """Join the text of the tokens, with [[ ]] around those that are trained on."""
    # The decoder holds back a character that takes several tokens until its last.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    end = _TOKEN_END if mark_ends else ""
    pieces = [decoder.decode(tokenizer.token_bytes(token)) + end for token in ids]
    marked = []
    pairs = zip(mask.tolist(), pieces, strict=True)
    for is_trained, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
        text = "".join(piece for _, piece in run)
        marked.append(f"[[{text}]]" if is_trained else text)
    return "".join(marked)
