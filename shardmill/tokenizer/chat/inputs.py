"""The forms in which templates take messages, and what a template leaves out of them."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardmill.tokenizer.chat.template import Rendering
from shardmill.tokenizer.conversation import Conversation, Message

_REASONING = ("reasoning_content", "thinking", "reasoning")
# What a row may hold for the template, and the names by which a template would read it.
_READ_AS = {
    "tools": re.compile(r"(?<![\w</])tools\b"),
    "documents": re.compile(r"\bdocuments\b"),
    "tool_calls": re.compile(r"\b(tool_calls|function_call)\b"),
    "reasoning_content": re.compile(r"""[.'"](reasoning_content|thinking|reasoning)\b"""),
}
_WORD = re.compile(r"[A-Za-z0-9]{1,20}")

QUOTED_ARGUMENTS = "quoted_arguments"
UNRENDERED = "unrendered: "  # and the field's name


def forms(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation as transformers would pass it on, and then in other forms of equal meaning.

    Some templates fail unless a call's arguments are an object, and some unless they are a string.
    Some fail unless every message has a string for its content.
    """
    yield (given := _each(conversation, _with_aliases))
    for start in (given, _each(given, _with_text)):
        for other in (start, *(_with_arguments(start, form) for form in (_as_object, _as_string))):
            if other != given:
                yield other


def with_parts(conversation: Conversation) -> Conversation:
    """For a multimodal template that takes content only as a list of parts."""

    def wrap(message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        return message | {"content": [{"type": "text", "text": text}]}

    return _each(conversation, wrap)


def unread_fields(source: str) -> list[str]:
    """The fields that a template never names."""
    return [field for field, pattern in _READ_AS.items() if not pattern.search(source)]


def losses(conversation: Conversation, rendering: Rendering, unread: list[str]) -> list[str]:
    """What of a conversation the template left out, or wrote as no model should."""
    messages, text = conversation.messages, rendering.text
    found = [
        UNRENDERED + field
        for field in unread
        if conversation.variables.get(field) or any(message.get(field) for message in messages)
    ]
    # A message with no turn of its own may have gone into another's. One of each role is sought.
    written = {turn.message for turn in rendering.turns if turn.start < turn.stop}
    others = {m["role"]: m for n, m in enumerate(messages) if n not in written}
    others.pop("assistant", None)  # the search for replies has vouched for those
    words = (_WORD.findall(str(m.get("content", ""))[:200]) for m in others.values())
    if not all(word in text for some in words for word in some):
        found.append(UNRENDERED + "messages")
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    arguments = next((_function(call).get("arguments") for call in calls), None)
    if "tool_calls" not in unread and isinstance(arguments, str) and arguments:
        is_quoted = json.dumps(arguments, ensure_ascii=False) in text
        found += [QUOTED_ARGUMENTS] * (is_quoted or arguments.strip() not in text)
    return found


def _each(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return replace(conversation, messages=list(map(change, conversation.messages)))


def _with_aliases(message: Message) -> Message:
    """Reasoning goes under both of the names that templates read."""
    for key in _REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _with_text(message: Message) -> Message:
    return message | {"content": _as_string(message.get("content", ""))}


def _with_arguments(conversation: Conversation, form: Callable[[Any], Any]) -> Conversation:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        function = _function(call) | {"arguments": form(_function(call).get("arguments", {}))}
        return function if _function(call) is call else call | {"function": function}

    return _each(
        conversation,
        lambda m: (
            m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m
        ),
    )


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return call["function"] if isinstance(call.get("function"), dict) else call


def _as_object(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value or "{}")
    return value


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
