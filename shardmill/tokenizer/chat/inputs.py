"""The forms in which templates take messages."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardmill.tokenizer.conversation import Conversation, Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def forms(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation as transformers would pass it on, and then in other forms of equal meaning.

    Some templates need a call's arguments as an object, and some as a string.
    Some fail unless every message has a string for its content.
    """
    yield (given := _each(conversation, _with_aliases))
    for start in (given, _each(given, _with_text)):
        for other in (start, *(_with_arguments(start, form) for form in (as_object, _as_string))):
            if other != given:
                yield other


def with_parts(conversation: Conversation) -> Conversation:
    """For a multimodal template that takes content only as a list of parts."""

    def wrap(message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        return message | {"content": [{"type": "text", "text": text}]}

    return _each(conversation, wrap)


def _each(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return replace(conversation, messages=list(map(change, conversation.messages)))


def _with_aliases(message: Message) -> Message:
    """Reasoning goes under both of the names that templates read."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _with_text(message: Message) -> Message:
    return message | {"content": _as_string(message.get("content", ""))}


def _with_arguments(conversation: Conversation, form: Callable[[Any], Any]) -> Conversation:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call) | {"arguments": form(function_of(call).get("arguments", {}))}
        return function if function_of(call) is call else call | {"function": function}

    return _each(
        conversation,
        lambda m: (
            m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m
        ),
    )


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call["function"] if isinstance(call.get("function"), dict) else call


def as_object(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value or "{}")
    return value


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
