"""Rows to conversations: OpenAI's and ShareGPT's messages, and pairs of a prompt and its reply."""

import json
import math
from collections.abc import Mapping
from typing import Any

from shardmill.errors import named
from shardmill.readers.values import EMPTY, Skip
from shardmill.tokenizer.conversation import Conversation, Message

CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt")
REPLY_FIELDS = ("chosen", "output", "completion", "response")
# A row's other fields that change what is learned, each with the names that it goes by.
SIDE_FIELDS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "is_good": ("kto_tag",),
}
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
_SWITCHES = ("train", "training", "loss", "loss_mask")  # other trainers' names for a weight
_INSTEAD_OF_CONTENT = ("tool_calls", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


class _MalformedError(Exception):
    """What is wrong with a row."""


def canonical_conversation(messages: Any, row: Mapping[str, Any] | None = None) -> str | Skip:
    """The canonical text of a list of messages. `row` has the keys of SIDE_FIELDS."""
    try:
        turns = _messages(messages)
        return _with_row(_with_reply(turns, row or {}), row or {}) if turns else EMPTY
    except _MalformedError as error:
        return Skip("malformed", str(error))
    except RecursionError:
        return Skip("malformed", "the conversation is nested too deeply")


def canonical_pair(reply: Any, row: Mapping[str, Any]) -> str | Skip:
    """The same for a reply and its prompt, each a text or messages. `row` is as PAIR_FIELDS."""
    try:
        replies = _as_turns(reply, "assistant")
        if _has_prompt(replies):
            return _with_row(replies, row)
        prompt = _as_turns(row.get("prompt"), "user")
        for message in prompt:  # only the completion is trained on
            message |= {"weight": 0} if message["role"] == "assistant" else {}
        if more := _as_turns(row.get("input"), "user"):
            texts = (turn.get("content", "") for turn in (*prompt[-1:], *more))
            prompt[-1:] = [{"role": "user", "content": "\n\n".join(map(str, texts))}]
        if not (prompt and replies):
            return EMPTY
        return _with_row([*_history(row.get("history")), *prompt, *replies], row)
    except _MalformedError as error:
        return Skip("malformed", str(error))
    except RecursionError:
        return Skip("malformed", "the conversation is nested too deeply")


def is_null(value: Any) -> bool:
    """pandas writes a missing cell as NaN."""
    return value is None or (type(value) is float and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column every key that any of them has, as a null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _has_prompt(replies: list[Message]) -> bool:
    """Whether a reply's field holds the whole conversation."""
    return any(turn["role"] not in ("assistant", "tool") for turn in replies)


def _with_reply(messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
    """Add the reply that a row keeps beside its messages, as preference data does in `chosen`."""
    if messages[-1]["role"] != "assistant":
        replies = _as_turns(row.get("reply"), "assistant")
        return replies if _has_prompt(replies) else messages + replies
    chosen = _as_turns(row.get("chosen"), "assistant")
    if chosen and chosen[-1].get("content") != messages[-1].get("content"):
        raise _MalformedError(
            "its messages end with another reply than 'chosen': name one with "
            f"{named('text_field')}"
        )
    return messages


def _with_row(messages: list[Message], row: Mapping[str, Any]) -> str:
    if (system := row.get("system")) and isinstance(system, str):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() not in str(messages[0]["content"]):
            raise _MalformedError("the row's 'system' differs from its system message: keep one")
    if row.get("is_good") is False:  # an example of what not to say
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
    variables = parsed_cell(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise _MalformedError("'chat_template_kwargs' is not an object")
    if tools := _objects(
        row.get("tools"), "'tools' is not a list of JSON schemas: mend or drop it"
    ):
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
    if not isinstance(given, dict):
        raise _MalformedError("is not an object with 'role' and 'content'")
    # As in transformers, a key that is null is absent.
    message = {str(key): item for key, item in given.items() if not is_null(item)}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise _MalformedError("has no 'role' or 'from'")
    message["role"] = role = _ROLES.get(role.strip().lower(), role.strip().lower())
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
        if any(message.get(key) == 0 for key in _SWITCHES):
            message["weight"] = 0

    content = message.get("content")
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        return message | _joined(content)
    is_result = role == "tool" and content is not None  # which may be any JSON
    has_other = content is None and any(key in message for key in _INSTEAD_OF_CONTENT)
    if not (
        isinstance(content, str) or is_result or (has_other and role not in ("user", "system"))
    ):
        raise _MalformedError("has no text in 'content' or 'value'")
    return message


def _is_part(item: Any) -> bool:
    """In a tool's result, as opposed to an item of the data that it returned."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    return item.get("type") in (*_TEXT_PARTS[1:], "image", "image_url") or set(item) == {"text"}


def _joined(parts: list[Any]) -> Message:
    """A list of parts as a message's content, and its reasoning if it has parts of that."""
    texts: dict[str, list[str]] = {"content": []}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        found = (part.get(key) for key in ("text", "value", "content", str(kind)))
        text = next((text for text in found if isinstance(text, str)), None)
        if text is None or kind not in (*_TEXT_PARTS, "thinking", "reasoning"):
            raise _MalformedError("has a part that is not text, such as an image")
        texts.setdefault("content" if kind in _TEXT_PARTS else "reasoning_content", []).append(text)
    return {key: "".join(some) for key, some in texts.items()}


def _as_turns(value: Any, role: str) -> list[Message]:
    """One side of a pair: a text, a number, a message or a list of messages."""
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
    """Earlier exchanges, as pairs of texts or as messages."""
    value = parsed_cell(value)
    if isinstance(value, list) and all(isinstance(it, list) and len(it) == 2 for it in value):
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in value)
        value = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    try:
        return _messages(value)
    except _MalformedError:
        raise _MalformedError("'history' is not a list of [prompt, reply] pairs") from None


def _objects(value: Any, problem: str) -> list[dict[str, Any]]:
    """A list of objects. It may be stored as JSON, and so may each of them."""
    value = parsed_cell(value) or []
    items = [parsed_cell(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise _MalformedError(problem)
    return items


def parsed_cell(value: Any) -> Any:
    """Tables hold lists and objects as JSON in a cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
