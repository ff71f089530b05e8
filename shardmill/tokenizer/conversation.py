"""The `Conversation` type, and the text form in which the readers pass one to the chat encoder.

It is outside chat/ so that the readers can use it without importing Jinja.
"""

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

_PLAIN_KEYS = ("role", "content")


@dataclass(frozen=True)
class Conversation:
    """Messages as transformers takes them. A reply with a `weight` of 0 is not trained on."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`

    def to_text(self) -> str:
        """Return a line of JSON with the roles and contents, and a second with any other fields."""
        plain = [{key: m[key] for key in _PLAIN_KEYS if key in m} for m in self.messages]
        rest = [{key: m[key] for key in m if key not in _PLAIN_KEYS} for m in self.messages]
        lines = [plain, [rest, self.variables]] if any(rest) or self.variables else [plain]
        return "\n".join(
            json.dumps(line, ensure_ascii=False, separators=(",", ":"), default=str)
            for line in lines
        )

    @classmethod
    def from_text(cls, text: str) -> "Conversation":
        plain, _, more = text.partition("\n")
        if not more:
            return cls(json.loads(plain))
        rest, variables = json.loads(more)
        return cls([a | b for a, b in zip(json.loads(plain), rest, strict=True)], variables)


def split_key(text: str) -> bytes:
    """Return the bytes whose hash chooses between train and val: only the roles and contents.

    So copies of a conversation that differ in an id or a date go to the same split.
    """
    return text.partition("\n")[0].encode()
