"""`show` gives documents as text, with the place that each came from."""

import codecs
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.errors import ShardmillError
from shardmill.ops.inspect.options import ShowOptions
from shardmill.shards.dataset import Dataset
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_inspect, without_large_downloads
from shardmill.tokenizer import Tokenizer

_TOKEN_END = "│"


@dataclass(frozen=True)
class Document(Facts):
    split: str
    document: int
    tokens: int
    origin: str
    text: str  # with [[ ]] around what is trained on, if the shards have a loss mask


@operation(ShowOptions)
def show(options: ShowOptions) -> Iterator[Document]:
    """Return a list of documents, each with its text and origin.

    >>> [each.document for each in shardmill.show("shards/web", doc="2:4")]
    [2, 3]
    """
    reader, identity = open_to_inspect(options.path, Hints.of(options))
    own_split = options.path.split if isinstance(options.path, Dataset) else "train"
    data = Dataset(without_large_downloads(reader.shards), identity, options.split or own_split)
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: showing it as {identity.name}")
    for number in _choose(data, options):
        yield _read(data, number, mark_ends=options.tokens)


def print_documents(documents: Iterable[Document], options: ShowOptions) -> None:
    for index, each in enumerate(documents):
        if index:
            print()
        heading = f"document {each.document} of {each.split}, {plural(each.tokens, 'token')}"
        print(printable(f"{heading}, from {each.origin}\n\n{each.text}"))


def _choose(data: Dataset, options: ShowOptions) -> Sequence[int]:
    """Return the numbers of the documents to show, in order."""
    wanted = options.doc
    if wanted is None:
        wanted = slice(None) if options.sample else 0
    numbers: Sequence[int] = range(len(data))
    if isinstance(wanted, slice):
        numbers = numbers[wanted]
        typed = ":".join("" if end is None else str(end) for end in (wanted.start, wanted.stop))
    else:
        numbers = [numbers[wanted]] if -len(data) <= wanted < len(data) else []
        typed = str(wanted)
    if not numbers:
        raise ShardmillError(
            f"there is no document {typed}: {data.split} has {len(data):,}, counted from 0"
        )
    if options.sample is None:
        return numbers
    return sorted(random.Random(options.seed).sample(numbers, min(options.sample, len(numbers))))


def _read(data: Dataset, number: int, mark_ends: bool) -> Document:
    ids, text = data[number], data.text(number)
    if data.mask is not None:
        start = int(data.starts.read(number, number + 1)[0])
        text = _marked(data.tokenizer, ids, data.mask.read(start, start + len(ids)), mark_ends)
    elif mark_ends:
        text = _marked(data.tokenizer, ids, np.zeros(len(ids), np.uint8), mark_ends)
    return Document(data.split, number, len(ids), str(data.origin(number)), text)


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
