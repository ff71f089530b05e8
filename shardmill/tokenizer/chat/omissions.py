"""Checks whether a chat template leaves out part of a conversation, or garbles it.

The same words may be in several messages, so finding them in the text proves little. Instead the
conversation is rendered again with a unique number, a *mark*, in each part. A part was written if
its mark was.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.errors import SettingName, StoredMessage
from shardmill.tokenizer.chat.inputs import REASONING_KEYS, as_object, function_of, with_function
from shardmill.tokenizer.chat.template import RenderError, Rendering
from shardmill.tokenizer.conversation import Conversation, Message

Render = Callable[[Conversation], Rendering]

# Marks are numbers, since those stay the same in JSON and under any filter.
_FIRST_MARK = 739_100_000_000
_MARK = re.compile("(?=(7391[0-9]{8}))")
_END_OF_THOUGHT = "</think>"


class OmissionError(RenderError):
    """The template does not write all that the conversation holds."""

    def __init__(self, problem: str) -> None:
        opening = f"the chat template {problem}. Give "
        super().__init__(StoredMessage(opening, SettingName("chat_template"), " one that does not"))


class _Part(NamedTuple):
    """A part of a conversation, as an error names it."""

    name: str
    message: int | None = None
    is_thought: bool = False  # reasoning, or words beside a tool call


def check_all_written(render: Render, conversation: Conversation, rendering: Rendering) -> None:
    """Raise an `OmissionError` unless `rendering` has all of the conversation.

    A template may drop the reasoning of an earlier reply, as Qwen3's does, since the model will not
    see it at inference either. But it must write the reasoning while that reply is the last.
    """
    if _is_plainly_written(conversation, rendering):
        return
    marked = _Marked(conversation)
    try:
        text = render(marked.conversation).text
    except RenderError:  # marks broke the template, as when it looks up a tool by its name
        return
    thoughts = set()  # the kinds of thought that the template writes for a last reply
    for part in marked.missing_from(text):
        if part.is_thought and (part.name in thoughts or marked.is_written_when_last(part, render)):
            thoughts.add(part.name)
            continue
        where = "" if part.message is None else f" of message {part.message + 1}"
        raise OmissionError(f"leaves out {part.name}{where}")
    if any(spelling in text for spelling in marked.garbled_arguments()):
        raise OmissionError("garbles the arguments of a tool call")


def _is_plainly_written(conversation: Conversation, rendering: Rendering) -> bool:
    """Check the common case quickly: messages have only text, and each is in its own turn."""
    if conversation.variables.keys() & {"tools", "documents"}:
        return False
    turns = defaultdict(list)
    for start, stop, number in rendering.turns:
        turns[number or 0].append(rendering.text[start:stop])  # a system message precedes the loop
    for number, message in enumerate(conversation.messages):
        content = message.get("content", "")
        if "tool_calls" in message or "reasoning_content" in message:
            return False
        if not isinstance(content, str) or content.strip() not in "".join(turns[number]):
            return False
    return True


class _Marked:
    """A copy of a conversation, with a mark in each part."""

    def __init__(self, conversation: Conversation) -> None:
        self._parts: dict[str, _Part] = {}  # by mark
        self._arguments: dict[type, Any] = {}  # one example of each type of a call's arguments
        messages = [self._message(m, number) for number, m in enumerate(conversation.messages)]
        variables = dict(conversation.variables)
        if isinstance(tools := variables.get("tools"), list):
            variables["tools"] = [self._tool(tool) for tool in tools]
        if isinstance(documents := variables.get("documents"), list):
            variables["documents"] = [self._document(document) for document in documents]
        self.conversation = Conversation(messages, variables)

    def missing_from(self, text: str) -> list[_Part]:
        found = set(_MARK.findall(text))
        return [part for mark, part in self._parts.items() if mark not in found]

    def is_written_when_last(self, part: _Part, render: Render) -> bool:
        """Whether the template writes a part if the conversation ends with the part's message."""
        messages = self.conversation.messages[: (part.message or 0) + 1]
        text = render(replace(self.conversation, messages=messages)).text
        return part not in self.missing_from(text)

    def garbled_arguments(self) -> list[str]:
        """Return how garbled arguments would look: as JSON quoted twice, or a Python dict."""
        return [
            json.dumps(given, ensure_ascii=False) if isinstance(given, str) else repr(given)
            for given in self._arguments.values()
        ]

    def _message(self, message: Message, number: int) -> Message:
        marked, content = dict(message), message.get("content")
        reasoning = _Part("the reasoning", number, is_thought=True)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, number) for call in calls]
            if "function_call" in message:
                marked["function_call"] = function_of(marked["tool_calls"][0])
        if thought := self._value(message.get("reasoning_content"), reasoning):
            marked |= {key: thought for key in REASONING_KEYS if key in message}

        is_reply = message["role"] == "assistant"
        words = _Part("the words", number, is_thought=is_reply and bool(calls))
        if is_reply and isinstance(content, str) and _END_OF_THOUGHT in content:
            thought, end, content = content.rpartition(_END_OF_THOUGHT)
            if thought.replace("<think>", "").strip():
                thought += self._mark(reasoning)
            marked["content"] = thought + end + self._value(content, words)
        elif "content" in message:
            marked["content"] = self._value(content, words)
        return marked

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = self._with_marked_name(function_of(call), _Part("a tool call", number))
        if given := function.get("arguments"):
            part = _Part("the arguments in a tool call", number)
            function["arguments"] = self._value(given, part)
            if isinstance(as_object(given), dict):
                self._arguments[type(given)] = function["arguments"]
        return with_function(call, function)

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        function = self._with_marked_name(function_of(tool), _Part("the tools"))
        if function == function_of(tool):  # it has no name to mark
            return self._document(tool, "the tools")
        return with_function(tool, function)

    def _document(self, document: Any, name: str = "the documents") -> Any:
        """Mark a document's longest value. A template need not write the others, such as an id."""
        if not isinstance(document, dict) or not document:
            return self._value(document, _Part(name))
        key = max(document, key=lambda key: len(str(document[key])))
        return document | {key: self._value(document[key], _Part(name))}

    def _with_marked_name(self, function: dict[str, Any], part: _Part) -> dict[str, Any]:
        if "name" not in function:
            return dict(function)
        return function | {"name": self._value(function["name"], part)}

    def _value(self, value: Any, part: _Part) -> Any:
        """Mark each text and number in a JSON value."""
        if isinstance(value, dict):
            return {key: self._value(item, part) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, part) for item in value]
        if type(value) in (int, float):
            return int(self._mark(part))
        if not isinstance(value, str) or not (end := len(value.rstrip())):
            return value
        if value.endswith(">", 0, end) and "</" in value:
            end = value.rindex("</")  # a template may look for the closing tag at the end
        return value[:end] + self._mark(part) + value[end:]

    def _mark(self, part: _Part) -> str:
        mark = str(_FIRST_MARK + len(self._parts))
        self._parts[mark] = part
        return mark
