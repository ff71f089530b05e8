"""Converts a conversation to the different forms that chat templates expect."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardmill.tokenizer.conversation import Conversation, Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def forms(conversation: Conversation) -> Iterator[Conversation]:
    """Yield the conversation as transformers would pass it, and then equivalent forms of it.

    Some templates need a tool call's arguments as an object, and some as a string. Some fail unless
    every message's content is a string.
    """
    given = _each(conversation, _with_aliases)
    yield given
    for start in (given, _each(given, _with_text)):
        for other in (start, *(_with_arguments(start, form) for form in (as_object, _as_string))):
            if other != given:
                yield other


def with_parts(conversation: Conversation) -> Conversation:
    """Wrap each content in a list of parts, which is all that some multimodal templates accept."""

    def wrap(message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        return message | {"content": [{"type": "text", "text": text}]}

    return _each(conversation, wrap)


def _each(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return replace(conversation, messages=list(map(change, conversation.messages)))


def _with_aliases(message: Message) -> Message:
    """Put a message's reasoning under both of the keys that templates read."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _with_text(message: Message) -> Message:
    return message | {"content": _as_string(message.get("content", ""))}


def _with_arguments(conversation: Conversation, form: Callable[[Any], Any]) -> Conversation:
    """Convert the arguments of every tool call with `form`."""

    def change_call(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        return with_function(call, function | {"arguments": form(function.get("arguments", {}))})

    def change(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": list(map(change_call, message["tool_calls"]))}

    return _each(conversation, change)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a call or a tool that has its name. It may be nested under "function"."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """Return a call or a tool with `function` in place of what `function_of` gives."""
    return function if function_of(call) is call else call | {"function": function}


def as_object(value: Any) -> Any:
    """Parse arguments that are a JSON string. Anything else stays as it is."""
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value or "{}")
    return value


def _as_string(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
