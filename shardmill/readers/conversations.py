"""Conversations as datasets store them, brought into one form."""

import json
from typing import Any

from shardmill.readers.rows import EMPTY, Skip, Unclean

CHAT_FIELDS = ("messages", "conversations", "conversation")
_ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def canonical_conversation(messages: Any, system: Any = None) -> str | Unclean | Skip:
    """Write OpenAI-style or ShareGPT messages as JSON: [{"role", "content"}, ...]."""
    if not messages:
        return EMPTY
    if isinstance(messages, str):  # tables hold conversations as JSON in a cell
        try:
            text = canonical_conversation(json.loads(messages), system)
        except (ValueError, RecursionError):
            return Skip("malformed", "the conversation is a string, not a list of messages")
        return Unclean(text) if isinstance(text, str) else text
    if not isinstance(messages, list):
        return Skip("malformed", "the conversation is not a list of messages")
    turns = []
    for number, message in enumerate(messages, 1):
        try:
            turns.append(_turn(message))
        except ValueError as error:
            return Skip("malformed", f"message {number} {error}")
    if system and isinstance(system, str) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return json.dumps(turns, ensure_ascii=False, separators=(",", ":"))


def _turn(message: Any) -> dict[str, str]:
    if not isinstance(message, dict):
        raise ValueError("is not an object with 'role' and 'content'")
    if message.get("tool_calls") or message.get("function_call"):
        raise ValueError("has tool calls, which are not rendered: write them into its content")
    role = message.get("role") or message.get("from")
    if not isinstance(role, str):
        raise ValueError("has no 'role' or 'from'")
    content = message.get("content")
    if content is None:
        content = message.get("value")
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise ValueError("has no text in 'content' or 'value'")
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content}


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("has a part that is not text, such as an image")
    return text
