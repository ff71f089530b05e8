"""From conversations to tokens, with a mask that is 1 on the assistant's."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.tokenizer import TokenBatch, Tokenizer
from shardmill.tokenizer.chat_template import (
    CHATML,
    CLOSE,
    LLAMA3,
    OPEN,
    ChatTemplate,
    Messages,
    Refused,
    Span,
)

_ESCAPE = "\ufdd0"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")
_LLAMA3_MARKERS = {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}


@dataclass
class _Stretch:
    """A special token and the text up to the next one. Each stretch is encoded by itself."""

    special: int | None
    is_trained: bool  # said of the special token
    text: str
    replies: list[Span] = field(default_factory=list)  # in bytes of the text


class ChatEncoder:
    """Renders conversations by `template` (Jinja source), the tokenizer's own, or a default.

    Only the template can write special tokens. Where a message spells one, it stays text.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer, self._given = tokenizer, template
        self.template, self.description = _choose_template(tokenizer, template)
        files = tokenizer.files()
        config, spec = (json.loads(files[f"tokenizer{n}.json"]) for n in ("_config", ""))
        names = {role: name for role, name in config.items() if role.endswith("_token")}
        names.setdefault("eos_token", tokenizer.decode([tokenizer.delimiter]))
        self._jinja = ChatTemplate(self.template, names, self.description)

        self._special = re.compile(_any_of(tokenizer.special_tokens))
        self._reserved = re.compile(_any_of([*tokenizer.special_tokens, _ESCAPE, OPEN, CLOSE]))
        closing = self._jinja.closing.rstrip() or self._jinja.closing
        markers = _any_of([*tokenizer.special_tokens, *tokenizer.traits.added_tokens])
        self._end_of_turn = re.compile(rf"\s*(?:{markers})|{re.escape(closing)}")
        # Unless this is a special token, its ids depend on the words before it: stop at the text.
        self.end_of_turn_text = closing[: _end_of(self._end_of_turn, closing, 0)].strip() or closing

        # How the `tokenizers` library treats the text beside a special token.
        added = spec.get("added_tokens") or []
        self._strips_before = {entry["content"] for entry in added if entry.get("lstrip")}
        self._strips_after = {entry["content"] for entry in added if entry.get("rstrip")}
        pre_tokenizer = json.dumps(spec.get("pre_tokenizer"))
        self._space_only_first = '"prepend_scheme": "first"' in pre_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer, self._given)

    @property
    def end_of_turn(self) -> list[int]:
        """The tokens that close an assistant's turn, when they stand alone."""
        text, tokenizer = self.end_of_turn_text, self._tokenizer
        if text in tokenizer.special_tokens:
            return [tokenizer.special_tokens[text]]
        return tokenizer.encode_batch([text], continued=[0]).tokens.tolist()

    def prompt(self, messages: Messages) -> np.ndarray:
        """The delimiter, the messages, and the opening of the assistant's next turn."""
        try:
            text = self._jinja.prompt(self._escaped(messages))
        except Refused as error:
            raise ShardmillError(str(error)) from None
        return self._encode(self._split(text, []))[0]

    def encode(self, texts: Sequence[str]) -> tuple[TokenBatch, dict[int, str]]:
        """Encode conversations as the readers give them, each with the delimiter before it.

        Also returns, by index, why any were left out.
        """
        stretches: list[_Stretch] = []
        firsts, refused = [], {}
        for index, text in enumerate(texts):
            try:
                rendered, replies = self._jinja.render(self._escaped(json.loads(text)))
            except Refused as error:
                refused[index] = str(error)
            else:
                firsts.append(len(stretches))
                stretches += self._split(rendered, replies)
        tokens, offsets, mask = self._encode(stretches)
        return TokenBatch(tokens, offsets[[*firsts, len(stretches)]], mask), refused

    def _escaped(self, messages: Messages) -> Messages:
        """Hide the special tokens that messages spell, until the text is cut at the real ones."""
        return [
            {key: self._reserved.sub(_escape, value) for key, value in message.items()}
            for message in messages
        ]

    def _split(self, text: str, replies: list[Span]) -> list[_Stretch]:
        turns = [(start, _end_of(self._end_of_turn, text, end)) for start, end in replies]

        stretches, special, start = [], None, 0
        for following in [*self._special.finditer(text), None]:
            stop = following.start() if following else len(text)
            if special and special[0] in self._strips_after:
                start = stop - len(text[start:stop].lstrip())
            if following and following[0] in self._strips_before:
                stop = start + len(text[start:stop].rstrip())
            stretches.append(self._stretch(text, special, (start, stop), turns))
            special, start = following, following.end() if following else 0

        # Many templates begin with the delimiter themselves, and it must not stand twice.
        opens_itself = len(stretches) > 1 and stretches[1].special == self._tokenizer.delimiter
        if opens_itself and not stretches[0].text:
            return stretches[1:]
        return [_Stretch(self._tokenizer.delimiter, False, ""), *stretches]

    def _stretch(
        self, text: str, special: re.Match[str] | None, span: Span, turns: list[Span]
    ) -> _Stretch:
        start, stop = span
        done, size = start, 0
        stretch = _Stretch(None, False, _unescape(text[start:stop]))
        if special:
            stretch.special = self._tokenizer.special_tokens[special[0]]
        for begin, end in turns:
            if special and begin <= special.start() < end:
                stretch.is_trained = True
            if max(begin, start) < min(end, stop):
                first = size + _size(_unescape(text[done:begin]))
                size += _size(_unescape(text[done : min(end, stop)]))
                done = min(end, stop)
                stretch.replies.append((first, size))
        return stretch

    def _encode(self, stretches: list[_Stretch]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, where each stretch begins in them, and the mask."""
        bodies = self._tokens_of([(stretch.text, stretch) for stretch in stretches])
        sizes = (len(b) + (s.special is not None) for s, b in zip(stretches, bodies, strict=True))
        offsets = np.cumsum([0, *sizes], dtype=np.int64)
        tokens = np.empty(offsets[-1], self._tokenizer.dtype)
        mask = np.zeros(offsets[-1], np.uint8)
        for stretch, body, at in zip(stretches, bodies, offsets.tolist(), strict=False):
            if stretch.special is not None:
                tokens[at], mask[at] = stretch.special, stretch.is_trained
                at += 1
            tokens[at : at + len(body)] = body
            for first, stop in self._replies_in(body, stretch) if stretch.replies else ():
                mask[at + first : at + stop] = 1
        return tokens, offsets, mask

    def _tokens_of(self, texts: list[tuple[str, _Stretch]]) -> list[np.ndarray]:
        """Encode each text as the beginning of its stretch."""
        keys = [(text, self._space_only_first and it.special is not None) for text, it in texts]
        numbers = {key: n for n, key in enumerate(dict.fromkeys(keys))}
        continued = [n for (_, is_continued), n in numbers.items() if is_continued]
        encoded = self._tokenizer.encode_batch([text for text, _ in numbers], continued)
        return [encoded[numbers[key]] for key in keys]

    def _replies_in(self, body: np.ndarray, stretch: _Stretch) -> list[Span]:
        """Each reply's tokens. One that spans an edge of a reply belongs to it."""
        data = stretch.text.encode(errors="surrogatepass")
        ends = self._tokenizer.byte_lengths[body].cumsum()
        if len(ends) and ends[-1] == len(data):
            # By the reply's first byte and its last.
            holding = ends.searchsorted([(a, b - 1) for a, b in stretch.replies], "right")
            return [(first, last + 1) for first, last in holding.tolist()]
        # The tokenizer changes the text, so only encoding it up to an edge shows where that is.
        edges = [
            data[:edge].decode(errors="surrogatepass") for it in stretch.replies for edge in it
        ]
        heads = self._tokens_of([(edge, stretch) for edge in edges])
        return [
            (_shared_length(body, before), min(len(through), len(body)))
            for before, through in zip(heads[::2], heads[1::2], strict=True)
        ]


def _choose_template(tokenizer: Tokenizer, given: str | None) -> tuple[str, str]:
    if given is not None:
        return given, "the given chat template"
    if tokenizer.chat_template:
        return tokenizer.chat_template, f"the chat template of {tokenizer.name}"
    if _LLAMA3_MARKERS.issubset(tokenizer.special_tokens):
        return LLAMA3, "the default chat template for Llama-3's special tokens"
    return CHATML, f"the default chat template, ChatML ({tokenizer.name} has none of its own)"


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest name that fits. With no names, it matches nothing."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _escape(match: re.Match[str]) -> str:
    return _ESCAPE + match[0].encode().hex() + _ESCAPE


def _unescape(text: str) -> str:
    if _ESCAPE not in text:
        return text
    return _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
