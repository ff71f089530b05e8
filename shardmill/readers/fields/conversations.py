"""Converts rows to conversations: OpenAI's and ShareGPT's messages, and prompts with replies.

The result is the text of a `Conversation`, which is the same for every layout of the same chat.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from shardmill.errors import SettingName, StoredMessage
from shardmill.readers.values import EMPTY, Skip
from shardmill.tokenizer.conversation import Conversation, Message

CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt")
REPLY_FIELDS = ("chosen", "output", "completion", "response")
# The other fields of a row that change what is learned: our name, and the names in datasets.
SIDE_FIELDS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "is_good": ("kto_tag",),
}
# The same for a row that holds a prompt and its reply, instead of a list of messages.
PAIR_FIELDS = SIDE_FIELDS | {
    "prompt": PROMPT_FIELDS,
    "input": ("input", "context"),
    "history": ("history",),
    "is_good": ("kto_tag", "label"),
}

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "function_call": "assistant",
    "observation": "tool",
}
_WEIGHT_ALIASES = ("train", "training", "loss", "loss_mask")  # other trainers' names for a weight
_INSTEAD_OF_CONTENT = ("tool_calls", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


class _MalformedError(Exception):
    """A row is no valid conversation. The one argument is the problem, as a Skip holds it."""


def canonical_conversation(value: Any, row: Mapping[str, Any] | None = None) -> str | Skip:
    """Convert a list of messages. `row` has the row's other fields, by the keys of SIDE_FIELDS.

    If `row` has the keys of PAIR_FIELDS instead, `value` is the reply to its prompt.
    """
    row = row or {}
    try:
        messages = _from_pair(value, row) if "prompt" in row else _with_reply(_messages(value), row)
        return _to_text(messages, row) if messages else EMPTY
    except _MalformedError as error:
        return Skip("malformed", error.args[0])
    except RecursionError:
        return Skip("malformed", "the conversation is nested too deeply")


def is_null(value: Any) -> bool:
    """Whether a value is null, or NaN, which is how pandas writes a missing cell."""
    return value is None or (type(value) is float and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Drop null keys. Arrow adds them, to give all objects in a column the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _from_pair(reply: Any, row: Mapping[str, Any]) -> list[Message]:
    """Return the messages of a prompt and its reply, or none if either is missing."""
    replies = _as_turns(reply, "assistant")
    if _has_prompt(replies):
        return replies
    prompt = _untrained(_as_turns(row.get("prompt"), "user"))  # only the reply is trained on
    if inputs := _as_turns(row.get("input"), "user"):  # Alpaca's input joins its instruction
        texts = (turn.get("content", "") for turn in (*prompt[-1:], *inputs))
        prompt[-1:] = [{"role": "user", "content": "\n\n".join(map(str, texts))}]
    return [*_history(row.get("history")), *prompt, *replies] if prompt and replies else []


def _untrained(messages: list[Message]) -> list[Message]:
    """Give the assistant's messages a weight of 0."""
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def _has_prompt(replies: list[Message]) -> bool:
    """Whether a reply's field holds the whole conversation."""
    return any(turn["role"] not in ("assistant", "tool") for turn in replies)


def _with_reply(messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
    """Add the reply that a row keeps beside its messages, as preference data does in `chosen`."""
    if not messages:
        return []
    if messages[-1]["role"] != "assistant":
        replies = _as_turns(row.get("reply"), "assistant")
        return replies if _has_prompt(replies) else messages + replies
    chosen = _as_turns(row.get("chosen"), "assistant")
    if chosen and chosen[-1].get("content") != messages[-1].get("content"):
        problem = "its messages end with another reply than 'chosen': name one with "
        raise _MalformedError(StoredMessage(problem, SettingName("text_field")))
    return messages


def _to_text(messages: list[Message], row: Mapping[str, Any]) -> str:
    """Apply the row's other fields, such as `system` and `tools`, and return the final text."""
    if (system := row.get("system")) and isinstance(system, str):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() not in str(messages[0]["content"]):
            raise _MalformedError("the row's 'system' differs from its system message: keep one")
    if row.get("is_good") is False:  # an example of what not to say
        messages = _untrained(messages)
    variables = parsed_cell(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise _MalformedError("'chat_template_kwargs' is not an object")
    tools = _objects(row.get("tools"), "'tools' is not a list of JSON schemas: mend or drop it")
    if tools:
        variables = variables | {"tools": tools}
    if isinstance(documents := parsed_cell(row.get("documents")), list) and documents:
        variables = variables | {"documents": documents}
    return Conversation(messages, variables).to_text()


def _messages(value: Any) -> list[Message]:
    if not value:
        return []
    if isinstance(value := parsed_cell(value), str):
        raise _MalformedError("the conversation is a string, not a list of messages")
    if value and not isinstance(value, list):
        raise _MalformedError("the conversation is not a list of messages")
    messages = []
    for number, message in enumerate(value or [], 1):
        try:
            messages.append(_message(message))
        except _MalformedError as error:
            raise _MalformedError(f"message {number} {error}") from None
    return messages


def _message(given: Any) -> Message:
    """Convert one message to the keys and roles that transformers uses."""
    if not isinstance(given, dict):
        raise _MalformedError("is not an object with 'role' and 'content'")
    # As in transformers, a null value counts as a missing key.
    message = {str(key): item for key, item in given.items() if not is_null(item)}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise _MalformedError("has no 'role' or 'from'")
    role = role.strip().lower()
    message["role"] = role = _ROLES.get(role, role)
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")

    calls = message.pop("tool_calls", None)
    if not calls and (call := parsed_cell(message.get("function_call"))):
        calls = [{"type": "function", "function": call}]
    if calls := _objects(calls, "has 'tool_calls' that are not a list of objects"):
        message["tool_calls"] = calls
    if role == "assistant":
        if (weight := message.get("weight", 1)) not in (0, 1):
            raise _MalformedError(f"has a weight of {weight!r:.20}: only 0 and 1 can be kept")
        if any(message.get(key) == 0 for key in _WEIGHT_ALIASES):
            message["weight"] = 0

    content = message.get("content")
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        return message | _joined(content)
    if content is None:
        has_other = any(key in message for key in _INSTEAD_OF_CONTENT)
        is_valid = has_other and role not in ("user", "system")
    else:
        is_valid = isinstance(content, str) or role == "tool"  # a tool's result may be any JSON
    if not is_valid:
        raise _MalformedError("has no text in 'content' or 'value'")
    return message


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not data that the tool returned."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    return item.get("type") in (*_TEXT_PARTS[1:], "image", "image_url") or set(item) == {"text"}


def _joined(parts: list[Any]) -> Message:
    """Join content parts into a message's `content`, and its `reasoning_content` if any."""
    texts: dict[str, list[str]] = {"content": []}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        found = (part.get(key) for key in ("text", "value", "content", str(kind)))
        text = next((text for text in found if isinstance(text, str)), None)
        if text is None or kind not in (*_TEXT_PARTS, "thinking", "reasoning"):
            raise _MalformedError("has a part that is not text, such as an image")
        target = "content" if kind in _TEXT_PARTS else "reasoning_content"
        texts.setdefault(target, []).append(text)
    return {key: "".join(pieces) for key, pieces in texts.items()}


def _as_turns(value: Any, role: str) -> list[Message]:
    """Convert a prompt or a reply to messages. It may be a text, a number, a message or a list."""
    if isinstance(value, str):
        parsed = parsed_cell(value) if value.startswith(("[", "{")) else None
        first = parsed[0] if isinstance(parsed, list) and parsed else parsed
        keys = first.keys() if isinstance(first, dict) else set()
        if not (keys >= {"role", "content"} or keys >= {"from", "value"}):
            return [{"role": role, "content": value}] if value else []
        value = parsed
    if type(value) in (int, float):
        return [{"role": role, "content": str(value)}]
    return _messages([value] if isinstance(value, dict) else value)


def _history(value: Any) -> list[Message]:
    """Convert earlier exchanges to messages. They may be [prompt, reply] pairs, or messages."""
    value = parsed_cell(value)
    if isinstance(value, list) and all(isinstance(it, list) and len(it) == 2 for it in value):
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in value)
        value = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    try:
        return _messages(value)
    except _MalformedError:
        raise _MalformedError("'history' is not a list of [prompt, reply] pairs") from None


def _objects(value: Any, problem: str) -> list[dict[str, Any]]:
    """Return a list of objects, or raise `problem`. The list and each object may be JSON text."""
    value = parsed_cell(value) or []
    items = [parsed_cell(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise _MalformedError(problem)
    return items


def parsed_cell(value: Any) -> Any:
    """Parse a string that holds JSON, as a table's cell may. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
