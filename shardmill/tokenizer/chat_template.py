"""Chat templates: rendering one as transformers does, and finding the assistant's part of it."""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox

from shardmill.errors import ShardmillError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LLAMA3 = (
    "{% for message in messages %}"
    "{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}"
    "{{ message['content'] + '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
    "{% endif %}"
)
# Noncharacters, which Unicode sets aside for such use. A message must not hold them.
OPEN, CLOSE = "\ufdd1", "\ufdd2"

_TODAY = datetime.datetime(2025, 1, 1)  # the real date would change the tokens from day to day
_REPLY = re.compile(f"(?:([^{OPEN}{CLOSE}]*){OPEN})?([^{OPEN}{CLOSE}]*){CLOSE}")

Messages = list[dict[str, str]]
Span = tuple[int, int]


class Refused(Exception):
    """This conversation cannot be rendered, though others may."""


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], place: str) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        environment.globals |= {"tools": None, "documents": None, **variables}
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            self._template = environment.from_string(source)
            text, [(_, end)] = self.render(exchange)
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja (line {error.lineno}: {error.message})"
            raise ShardmillError(f"{place} {problem}") from None
        except Refused as error:
            raise ShardmillError(f"{place} fails on a question and its answer: {error}") from None
        self.closing = text[end:]  # what follows the assistant's words

    def prompt(self, messages: Messages) -> str:
        return self._run(messages, add_generation_prompt=True)

    def render(self, messages: Messages) -> tuple[str, list[Span]]:
        """The text, and where in it each of the assistant's messages lies.

        A template may trim, rewrite or move messages, so searching for their words is not safe.
        It is run a second time with marks around them, which counts if nothing else changes.
        """
        text = self._run(messages)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for mark in (_mark_whole, _mark_trimmed):
            marked = self._run([mark(m) if m["role"] == "assistant" else m for m in messages])
            parts = _REPLY.findall(marked)
            if len(parts) == len(replies) and marked.replace(OPEN, "").replace(CLOSE, "") == text:
                break
        else:
            raise Refused("the chat template drops or repeats one of the assistant's messages")

        spans, end = [], 0
        for number, (before, reply) in zip(replies, parts, strict=True):
            previous, start = end, end + len(before)
            end = start + len(reply)
            if not before:  # the mark went with the reasoning that the template cut out or moved
                prompt = self.prompt(messages[:number])
                start = len(prompt)
                if not (text.startswith(prompt) and previous <= start <= end):
                    raise Refused(f"the chat template hides where message {number + 1} begins")
            spans.append((start, end))
        return text, spans

    def _run(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt
            )
        except (Refused, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can fail as any other
            raise Refused(f"the chat template fails ({type(error).__name__}: {error})") from None


class _GenerationTag(ext.Extension):
    """transformers' {% generation %} block. It adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _mark_whole(message: dict[str, str]) -> dict[str, str]:
    return message | {"content": OPEN + message["content"] + CLOSE}


def _mark_trimmed(message: dict[str, str]) -> dict[str, str]:
    content = message["content"]
    words = content.strip()
    return message | {"content": content.replace(words, OPEN + words + CLOSE, 1)}


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which no chat format wants."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise Refused(f"the chat template says: {message}")
