"""A conversation, and its canonical text, in which it travels from the readers to the encoder."""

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
        """A line of JSON with the roles and contents, and one with all else, if there is more."""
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
    """What decides between val and train: the words alone, so that ids and dates part no copies."""
    return text.partition("\n")[0].encode()
