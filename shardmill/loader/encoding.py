"""Tokenize a stream of texts and conversations, many at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from shardmill.errors import ShardmillError
from shardmill.loader.examples import Encoded
from shardmill.readers.conversations import canonical_conversation
from shardmill.readers.rows import Skip, Unclean, repair
from shardmill.tokenizer import TokenBatch, Tokenizer

T = TypeVar("T")

_CHARACTERS_AT_ONCE = 1 << 18  # enough for the engine's full speed
_CHARACTERS_FOR_AN_ITEM = 128  # so that many empty texts also make a full group


def in_groups(items: Iterable[T], size: Callable[[T], int], total: int) -> Iterator[list[T]]:
    """Lists of items, each closed as soon as their sizes reach `total`."""
    group, room = [], total
    for item in items:
        group.append(item)
        room -= size(item)
        if room <= 0:
            yield group
            group, room = [], total
    if group:
        yield group


def chat_encoder(tokenizer: Tokenizer) -> Any:
    from shardmill.tokenizer.chat import ChatEncoder

    return ChatEncoder(tokenizer)


def encode_items(items: Iterable[Any], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Each item, a text or a list of messages, as a document. They are numbered from 0."""
    chat = functools.cache(lambda: chat_encoder(tokenizer))
    prepared = ((n, *_as_text(n, item)) for n, item in enumerate(items))
    for group in in_groups(
        prepared, lambda item: len(item[1]) + _CHARACTERS_FOR_AN_ITEM, _CHARACTERS_AT_ONCE
    ):
        texts = {number: text for number, text, is_chat in group if not is_chat}
        chats = {number: text for number, text, is_chat in group if is_chat}
        documents = _numbered(tokenizer.encode_documents(list(texts.values())), texts)
        if chats:
            batch, refused = chat().encode(list(chats.values()))
            if refused:
                index, problem = min(refused.items())
                raise _unusable(list(chats)[index], problem)
            documents += _numbered(batch, chats)
        yield from sorted(documents, key=lambda encoded: encoded.document)


def _numbered(batch: TokenBatch, numbers: Iterable[int]) -> list[Encoded]:
    parts = itertools.starmap(slice, itertools.pairwise(batch.offsets.tolist()))
    return [
        Encoded(batch.tokens[part], None if batch.mask is None else batch.mask[part], number)
        for part, number in zip(parts, numbers, strict=True)
    ]


def _as_text(number: int, item: Any) -> tuple[str, bool]:
    """What the encoders take, and whether it is a conversation."""
    if isinstance(item, str):
        return item, False
    if not isinstance(item, list | tuple):
        raise ShardmillError(
            f"tokenize takes texts and lists of messages, and item {number} is a "
            f"{type(item).__name__}: use format to make one of each row"
        )
    text = canonical_conversation(list(item))
    if isinstance(text, Skip):
        raise _unusable(number, text.problem or "it is empty")
    return repair(text.value if isinstance(text, Unclean) else text), True


def _unusable(number: int, problem: str) -> ShardmillError:
    return ShardmillError(
        f"item {number} is a conversation that cannot be used: {problem}. "
        "To leave it out, return None for it in format"
    )
