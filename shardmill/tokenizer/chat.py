"""Conversations to tokens: rendered as transformers does, with a mask on the assistant's."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import ext, nodes, sandbox

from shardmill.errors import ShardmillError
from shardmill.tokenizer.engines import TokenBatch
from shardmill.tokenizer.tokenizer import Tokenizer

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_LLAMA3 = (
    "{% for message in messages %}"
    "{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}"
    "{{ message['content'] + '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
    "{% endif %}"
)
# Noncharacters, which Unicode sets aside for such use. A message must not hold them.
_ESCAPE, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"

_FIXED_DATE = datetime.datetime(2025, 1, 1)  # the real date would change the tokens from day to day
_REPLY = re.compile(f"(?:([^{_OPEN}{_CLOSE}]*){_OPEN})?([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")
_LLAMA3_MARKERS = {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}

Messages = list[dict[str, str]]
TextRange = tuple[int, int]  # start and stop


class RenderError(ShardmillError):
    """This conversation cannot be rendered, though others may."""


class ChatTemplate:
    """A Jinja chat template, run in a sandbox."""

    def __init__(self, source: str, variables: Mapping[str, str], location: str) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_FIXED_DATE.strftime)
        environment.globals |= {"tools": None, "documents": None, **variables}
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            self._template = environment.from_string(source)
            text, [(_, end)] = self.render(exchange)
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja (line {error.lineno}: {error.message})"
            raise ShardmillError(f"{location} {problem}") from None
        except RenderError as error:
            problem = f"fails on a question and its answer: {error}"
            raise ShardmillError(f"{location} {problem}") from None
        self.reply_suffix = text[end:]  # what follows the assistant's words

    def prompt(self, messages: Messages) -> str:
        return self._run(messages, add_generation_prompt=True)

    def render(self, messages: Messages) -> tuple[str, list[TextRange]]:
        """The text, and where in it each of the assistant's messages lies.

        A template may trim, rewrite or move messages, so searching for their words is not safe.
        It is run a second time with marks around them, which counts if nothing else changes.
        """
        text = self._run(messages)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for trim in (False, True):
            marked = self._run([_marked(message, trim) for message in messages])
            parts = _REPLY.findall(marked)
            if len(parts) == len(replies) and marked.replace(_OPEN, "").replace(_CLOSE, "") == text:
                break
        else:
            raise RenderError("the chat template drops or repeats one of the assistant's messages")

        ranges, end = [], 0
        for number, (before, reply) in zip(replies, parts, strict=True):
            previous, start = end, end + len(before)
            end = start + len(reply)
            if not before:  # the mark went with the reasoning that the template cut out or moved
                prompt = self.prompt(messages[:number])
                start = len(prompt)
                if not (text.startswith(prompt) and previous <= start <= end):
                    raise RenderError(f"the chat template hides where message {number + 1} begins")
            ranges.append((start, end))
        return text, ranges

    def _run(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt
            )
        except (RenderError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can fail as any other
            problem = f"{type(error).__name__}: {error}"
            raise RenderError(f"the chat template fails ({problem})") from None


class _GenerationTag(ext.Extension):
    """transformers' {% generation %} block. It adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _marked(message: dict[str, str], trim: bool) -> dict[str, str]:
    """With marks around the assistant's words: with `trim`, inside any white space."""
    if message["role"] != "assistant":
        return message
    words = message["content"].strip() if trim else message["content"]
    return message | {"content": message["content"].replace(words, _OPEN + words + _CLOSE, 1)}


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which no chat format wants."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise RenderError(f"the chat template says: {message}")


@dataclass
class _Section:
    """A special token and the text up to the next one. Each section is encoded by itself."""

    special: int | None
    is_trained: bool  # said of the special token
    text: str
    replies: list[TextRange] = field(default_factory=list)  # in bytes of the text


class ChatEncoder:
    """Renders conversations by the tokenizer's chat template, or else by a default.

    Only the template can write special tokens. Where a message spells one, it stays text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.template, self.description = _choose_template(tokenizer)
        definition = tokenizer.cache_entry.definition()
        names = {role: name for role, name in definition.config.items() if role.endswith("_token")}
        names.setdefault("eos_token", tokenizer.decode([tokenizer.delimiter]))
        self._jinja = ChatTemplate(self.template, names, self.description)

        self._special = re.compile(_any_of(tokenizer.special_tokens))
        self._reserved = re.compile(_any_of([*tokenizer.special_tokens, _ESCAPE, _OPEN, _CLOSE]))
        suffix = self._jinja.reply_suffix.rstrip() or self._jinja.reply_suffix
        markers = _any_of([*tokenizer.special_tokens, *tokenizer.traits.added_tokens])
        self._end_of_turn = re.compile(rf"\s*(?:{markers})|{re.escape(suffix)}")
        # Unless this is a special token, its ids depend on the words before it: stop at the text.
        self.end_of_turn_text = suffix[: _end_of(self._end_of_turn, suffix, 0)].strip() or suffix

        # How the `tokenizers` library treats the text beside a special token.
        spec = json.loads(definition.tokenizer_json)
        added = spec.get("added_tokens") or []
        self._strips_before = {entry["content"] for entry in added if entry.get("lstrip")}
        self._strips_after = {entry["content"] for entry in added if entry.get("rstrip")}
        pre_tokenizer = json.dumps(spec.get("pre_tokenizer"))
        self._space_only_first = '"prepend_scheme": "first"' in pre_tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer,)

    @property
    def end_of_turn(self) -> list[int]:
        """The tokens that close an assistant's turn, when they stand alone."""
        text, tokenizer = self.end_of_turn_text, self._tokenizer
        if text in tokenizer.special_tokens:
            return [tokenizer.special_tokens[text]]
        return tokenizer.encode_batch([text], continued=[0]).tokens.tolist()

    def prompt(self, messages: Messages) -> np.ndarray:
        """The delimiter, the messages, and the opening of the assistant's next turn."""
        text = self._jinja.prompt(self._escaped(messages))
        return self._encode(self._split(text, []))[0]

    def encode(self, texts: Sequence[str]) -> tuple[TokenBatch, dict[int, str]]:
        """Encode conversations as the readers give them, each with the delimiter before it.

        Also returns, by index, why any were left out.
        """
        sections: list[_Section] = []
        firsts, refused = [], {}
        for index, text in enumerate(texts):
            try:
                rendered, replies = self._jinja.render(self._escaped(json.loads(text)))
            except RenderError as error:
                refused[index] = str(error)
            else:
                firsts.append(len(sections))
                sections += self._split(rendered, replies)
        tokens, offsets, mask = self._encode(sections)
        return TokenBatch(tokens, offsets[[*firsts, len(sections)]], mask), refused

    def _escaped(self, messages: Messages) -> Messages:
        """Hide the special tokens that messages spell, until the text is cut at the real ones."""
        return [
            {key: self._reserved.sub(_escape, value) for key, value in message.items()}
            for message in messages
        ]

    def _split(self, text: str, replies: list[TextRange]) -> list[_Section]:
        turns = [(start, _end_of(self._end_of_turn, text, end)) for start, end in replies]

        sections, special, start = [], None, 0
        for following in [*self._special.finditer(text), None]:
            stop = following.start() if following else len(text)
            if special and special[0] in self._strips_after:
                start = stop - len(text[start:stop].lstrip())
            if following and following[0] in self._strips_before:
                stop = start + len(text[start:stop].rstrip())
            sections.append(self._section(text, special, (start, stop), turns))
            special, start = following, following.end() if following else 0

        # Many templates begin with the delimiter themselves, and it must not stand twice.
        has_own_delimiter = len(sections) > 1 and sections[1].special == self._tokenizer.delimiter
        if has_own_delimiter and not sections[0].text:
            return sections[1:]
        return [_Section(self._tokenizer.delimiter, False, ""), *sections]

    def _section(
        self, text: str, special: re.Match[str] | None, bounds: TextRange, turns: list[TextRange]
    ) -> _Section:
        start, stop = bounds
        done, size = start, 0
        section = _Section(None, False, _unescape(text[start:stop]))
        if special:
            section.special = self._tokenizer.special_tokens[special[0]]
        for begin, end in turns:
            if special and begin <= special.start() < end:
                section.is_trained = True
            if max(begin, start) < min(end, stop):
                first = size + _size(_unescape(text[done:begin]))
                size += _size(_unescape(text[done : min(end, stop)]))
                done = min(end, stop)
                section.replies.append((first, size))
        return section

    def _encode(self, sections: list[_Section]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, where each section begins in them, and the mask."""
        bodies = self._tokens_of([(section.text, section) for section in sections])
        sizes = (len(b) + (s.special is not None) for s, b in zip(sections, bodies, strict=True))
        offsets = np.cumsum([0, *sizes], dtype=np.int64)
        tokens = np.empty(offsets[-1], self._tokenizer.dtype)
        mask = np.zeros(offsets[-1], np.uint8)
        for section, body, at in zip(sections, bodies, offsets.tolist(), strict=False):
            if section.special is not None:
                tokens[at], mask[at] = section.special, section.is_trained
                at += 1
            tokens[at : at + len(body)] = body
            for first, stop in self._replies_in(body, section) if section.replies else ():
                mask[at + first : at + stop] = 1
        return tokens, offsets, mask

    def _tokens_of(self, texts: list[tuple[str, _Section]]) -> list[np.ndarray]:
        """Encode each text as the beginning of its section."""
        keys = [(text, self._space_only_first and it.special is not None) for text, it in texts]
        numbers = {key: n for n, key in enumerate(dict.fromkeys(keys))}
        continued = [n for (_, is_continued), n in numbers.items() if is_continued]
        encoded = self._tokenizer.encode_batch([text for text, _ in numbers], continued)
        return [encoded[numbers[key]] for key in keys]

    def _replies_in(self, body: np.ndarray, section: _Section) -> list[TextRange]:
        """Each reply's tokens. One that straddles an edge of a reply belongs to it."""
        data = section.text.encode(errors="surrogatepass")
        ends = self._tokenizer.byte_lengths[body].cumsum()
        if len(ends) and ends[-1] == len(data):
            # By the reply's first byte and its last.
            holding = ends.searchsorted([(a, b - 1) for a, b in section.replies], "right")
            return [(first, last + 1) for first, last in holding.tolist()]
        # The tokenizer changes the text, so only encoding it up to an edge shows where that is.
        edges = [
            data[:edge].decode(errors="surrogatepass") for it in section.replies for edge in it
        ]
        heads = self._tokens_of([(edge, section) for edge in edges])
        return [
            (_shared_length(body, before), min(len(through), len(body)))
            for before, through in zip(heads[::2], heads[1::2], strict=True)
        ]


def _choose_template(tokenizer: Tokenizer) -> tuple[str, str]:
    """The template, and what to call it."""
    if tokenizer.chat_template:
        return tokenizer.chat_template, f"the chat template of {tokenizer.name}"
    if _LLAMA3_MARKERS.issubset(tokenizer.special_tokens):
        return _LLAMA3, "the default chat template for Llama-3's special tokens"
    return _CHATML, f"the default chat template, ChatML ({tokenizer.name} has none of its own)"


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
