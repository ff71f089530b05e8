"""`ChatEncoder`, which turns conversations into tokens and a loss mask."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.tokenizer.chat import inputs
from shardmill.tokenizer.chat.defaults import default_template
from shardmill.tokenizer.chat.escapes import Escapes, any_of
from shardmill.tokenizer.chat.omissions import OmissionError, check_all_written
from shardmill.tokenizer.chat.replies import MARKS, ReplyFinder, TextRange
from shardmill.tokenizer.chat.template import ChatTemplate, RenderError, Rendering
from shardmill.tokenizer.conversation import Conversation, Message
from shardmill.tokenizer.round_trip import LossError
from shardmill.tokenizer.token_batch import TokenBatch
from shardmill.tokenizer.tokenizer import Tokenizer

NO_TARGETS = "no_targets"  # the tally's key for conversations with no token to train on

_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "wait", "description": "Waits.", "parameters": _NO_PARAMETERS},
}
_BOS_NAME = re.compile(
    r"<s>|\[gMASK\]|\W+(bos|bos_token|(begin|start).?of.?(text|sentence))\W+", re.I
)


@dataclass(frozen=True, slots=True)
class _Section:
    """A special token and the text up to the next one. Each section is encoded by itself."""

    special: int | None
    is_trained: bool  # whether the special token is trained on
    text: str = ""
    replies: Sequence[TextRange] = ()  # the bytes of the text that are trained on


class ChatEncoder:
    """Encodes conversations with the tokenizer's chat template, or else with a default one.

    Only the template can write special tokens. Where a message spells one, it stays text.

    Attributes:
        template: The template's source.
        description: What messages call the template.
        opening: What the template writes before a conversation's first words.
        bos: The id of the BOS that the template begins with, if any. It replaces the delimiter.
        end_of_turn_text: The stop token, or the text that serves as one.
        stops: The texts at which generation should stop.
    """

    def __init__(self, tokenizer: Tokenizer, description: str | None = None) -> None:
        self._tokenizer, specials = tokenizer, tokenizer.special_tokens
        self.template, self.description = default_template(tokenizer)
        if tokenizer.chat_template:
            self.template = tokenizer.chat_template
            also = " (for rows with tools, its tool_use one)" if tokenizer.tool_use_template else ""
            self.description = description or f"the chat template of {tokenizer.name}{also}"
        definition = tokenizer.cache_entry.definition()
        names = {role: name for role, name in definition.config.items() if role.endswith("_token")}
        # Variables for the template.
        self._token_names = {"eos_token": tokenizer.decode([tokenizer.delimiter]), **names}
        self._special, self._escapes = re.compile(any_of(specials)), Escapes([*specials, *MARKS])
        self._replies = self._finder(self.template, {}, self.description)

        self.opening = self._replies.opening
        match = self._special.match(self.opening)
        first = match[0] if match else ""
        is_bos = first == tokenizer.bos_token or _BOS_NAME.fullmatch(first)
        self.bos = specials[first] if is_bos or specials.get(first) == tokenizer.delimiter else None
        # Generation stops at text and not at ids, since plain text's ids depend on what precedes.
        self.end_of_turn_text = self._replies.end_of_turn
        self.stops = [
            text for text in (self._replies.closing.strip(), self.end_of_turn_text) if text
        ]

        # How the `tokenizers` library treats the text beside a special token.
        spec = json.loads(definition.tokenizer_json)
        added = spec.get("added_tokens") or []
        self._strips_before = {entry["content"] for entry in added if entry.get("lstrip")}
        self._strips_after = {entry["content"] for entry in added if entry.get("rstrip")}
        pre_tokenizer = json.dumps(spec.get("pre_tokenizer"))
        self._space_only_first = '"prepend_scheme": "first"' in pre_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer, self.description)

    @property
    def end_of_turn(self) -> list[int]:
        """The tokens that end an assistant's turn, encoded by themselves."""
        text, tokenizer = self.end_of_turn_text, self._tokenizer
        if text in tokenizer.special_tokens:
            return [tokenizer.special_tokens[text]]
        return tokenizer.encode_batch([text], continued=[0]).tokens.tolist()

    def prompt(self, messages: list[Message]) -> np.ndarray:
        """Encode the delimiter, the messages, and the header of the assistant's next turn."""
        _, rendering = self._render(self._replies, Conversation(messages), is_prompt=True)
        return self._encode(self._split(rendering.text, []), is_prompt=True)[0]

    def check_trains_stop(self) -> None:
        """Refuse a template from which a model would not learn to stop, unless that is allowed."""
        self._check_trains_stop(self._replies, self.description)

    def encode(
        self, texts: Sequence[str], tally: Counter[str] | None = None
    ) -> tuple[TokenBatch, dict[int, str]]:
        """Encode conversations as the readers give them, each with the delimiter before it.

        Also return, by index, the problem of each conversation that was left out. Pass a problem
        through `for_reader` to show it in an error. `tally` counts conversations with nothing to
        train on.
        """
        self.check_trains_stop()
        sections: list[_Section] = []
        firsts, refused = [], {}
        for index, text in enumerate(texts):
            try:
                given = Conversation.from_text(text)
                finder = self._tool_use if "tools" in given.variables else self._replies
                conversation, rendering = self._render(finder, given)
                replies = finder.find(conversation, rendering)
            except RenderError as error:
                refused[index] = error.problem
            except RecursionError:
                refused[index] = "the conversation is nested too deeply"
            else:
                firsts.append(len(sections))
                sections += self._split(rendering.text, replies)
        try:
            tokens, offsets, mask = self._encode(sections)
        except LossError:
            # Prefer an error that quotes a message to one that quotes the template's own text.
            kept = (Conversation.from_text(t) for n, t in enumerate(texts) if n not in refused)
            contents = [str(m.get("content", "")) for each in kept for m in each.messages]
            self._tokenizer.encode_documents(contents)
            raise
        starts = offsets[firsts]
        mask[starts] = 0  # nothing predicts a conversation's first token
        if tally is not None and firsts:
            tally[NO_TARGETS] += int(np.sum(np.maximum.reduceat(mask, starts) == 0))
        return TokenBatch(tokens, np.append(starts, len(tokens)), mask), refused

    def _finder(self, source: str, variables: dict[str, Any], description: str) -> ReplyFinder:
        tokenizer = self._tokenizer
        template = ChatTemplate(source, self._token_names | variables, self._escapes, description)
        markers = [*tokenizer.special_tokens, *tokenizer.traits.added_tokens]
        try:
            return ReplyFinder(template, markers, tokenizer.eos_token)
        except RenderError as error:
            problem = f"fails on a question and its answer: {error}"
            raise ShardmillError(f"{description} {problem}") from None

    @cached_property
    def _tool_use(self) -> ReplyFinder:
        """The finder for rows with tools. As in transformers, they use any tool_use template."""
        if not (source := self._tokenizer.tool_use_template):
            return self._replies
        description = f"the tool_use template of {self._tokenizer.name}"
        finder = self._finder(source, {"tools": [_PROBE_TOOL]}, description)
        self._check_trains_stop(finder, description)
        return finder

    def _check_trains_stop(self, finder: ReplyFinder, description: str) -> None:
        if not (finder.trains_stop or self._tokenizer.allow_lossy):
            raise ShardmillError(
                f"{description} trains no stop token after the last reply, so a model would not "
                f"learn to stop. Give {named('chat_template')} one that does, or add "
                f"{named('allow_lossy', True)}"
            )

    def _render(
        self, finder: ReplyFinder, given: Conversation, is_prompt: bool = False
    ) -> tuple[Conversation, Rendering]:
        """Find the first form of a conversation that the template writes in full.

        Return that form and its rendering, with special tokens in the messages escaped.
        """
        errors, hide = [], self._escapes.hide
        for form in inputs.forms(given):
            try:
                rendering = finder.render(form, is_prompt)
                if not is_prompt:
                    check_all_written(finder.render, form, rendering)
            except RenderError as error:
                errors.append(error)
                continue
            hidden = Conversation(hide(form.messages), hide(form.variables))
            if hidden == form:
                return form, rendering
            text, rendering = rendering.text, finder.render(hidden, is_prompt)
            if self._escapes.reveal(rendering.text) != text:
                raise RenderError(
                    "the chat template rewrites a special token that a message spells"
                )
            return hidden, rendering
        raise next((error for error in errors if isinstance(error, OmissionError)), errors[0])

    def _split(self, text: str, replies: list[TextRange]) -> list[_Section]:
        """Cut a rendered conversation at its special tokens, and begin it with the delimiter."""
        trained = bytearray(len(text))  # 1 for each character of a reply
        for start, stop in replies:
            trained[start:stop] = b"\1" * (stop - start)

        sections, start = [], 0
        special: re.Match[str] | None = None
        for following in [*self._special.finditer(text), None]:
            stop = following.start() if following else len(text)
            if special and special[0] in self._strips_after:
                start = stop - len(text[start:stop].lstrip())
            if following and following[0] in self._strips_before:
                stop = start + len(text[start:stop].rstrip())
            token = self._tokenizer.special_tokens[special[0]] if special else None
            is_trained = special is not None and trained.find(1, *special.span()) >= 0
            body, body_replies = self._body(text, start, stop, trained)
            sections.append(_Section(token, is_trained, body, body_replies))
            special, start = following, following.end() if following else 0

        first = self._tokenizer.delimiter if self.bos is None else self.bos
        if len(sections) > 1 and sections[1].special == first and not sections[0].text:
            return sections[1:]  # the template has written it already
        return [_Section(first, False), *sections]

    def _body(
        self, text: str, start: int, stop: int, trained: bytearray
    ) -> tuple[str, list[TextRange]]:
        """Return a section's text without escapes, and the ranges of its bytes to train on."""
        reveal, replies, done, size = self._escapes.reveal, [], start, 0
        while (begin := trained.find(1, done, stop)) >= 0:
            end = trained.find(0, begin, stop)
            if end < 0:
                end = stop
            first = size + _utf8_size(reveal(text[done:begin]))
            done, size = end, first + _utf8_size(reveal(text[begin:end]))
            replies.append((first, size))
        return reveal(text[start:stop]), replies

    def _encode(
        self, sections: list[_Section], is_prompt: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tokens, the offset of each section in them, and the mask."""
        # Headers repeat, so encode each distinct (text, whether it continues a text) only once.
        keys = [(s.text, self._space_only_first and s.special is not None) for s in sections]
        numbers = {key: n for n, key in enumerate(dict.fromkeys(keys))}
        continued = [n for (_, is_continued), n in numbers.items() if is_continued]
        texts = [text for text, _ in numbers]
        encoded = self._tokenizer.encode_batch(texts, continued)
        if not is_prompt:
            self._tokenizer.check_kept(texts, encoded)
        bodies = [encoded[numbers[key]] for key in keys]

        sizes = (len(b) + (s.special is not None) for s, b in zip(sections, bodies, strict=True))
        offsets = np.cumsum([0, *sizes], dtype=np.int64)
        tokens = np.empty(offsets[-1], self._tokenizer.dtype)
        mask = np.zeros(offsets[-1], np.uint8)
        for section, body, key, at in zip(sections, bodies, keys, offsets.tolist(), strict=False):
            if section.special is not None:
                tokens[at], mask[at] = section.special, section.is_trained
                at += 1
            tokens[at : at + len(body)] = body
            if section.replies == [(0, _utf8_size(section.text))]:
                mask[at : at + len(body)] = 1
            elif section.replies:
                # A token that straddles an edge of a reply belongs to it.
                text, is_continued = key
                starts, stops = self._tokenizer.byte_spans(text, is_continued, body)
                for start, stop in section.replies:
                    first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
                    mask[at + first : at + end] = 1
        return tokens, offsets, mask


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
