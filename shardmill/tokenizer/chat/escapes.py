"""Hides special tokens that a message spells, until the text has been cut at the template's own."""

import re
from collections.abc import Iterable
from typing import Any

_ESCAPE = "@~%"  # plain ASCII and digits, which tojson, repr and a change of case all leave alone
_ESCAPED = re.compile(f"{_ESCAPE}([0-9]+);")


class Escapes:
    """Replaces each of some names with a numbered escape, and restores it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = [_ESCAPE, *names]
        self._escapes = {name: f"{_ESCAPE}{n};" for n, name in enumerate(self._names)}
        self._pattern = re.compile(any_of(self._names))

    def hide(self, value: Any) -> Any:
        """Copy a JSON value, and escape the names in every string and key."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._escapes[match[0]], value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def reveal(self, text: str) -> str:
        return _ESCAPED.sub(self._name, text) if _ESCAPE in text else text

    def _name(self, match: re.Match[str]) -> str:
        return self._names[int(match[1])] if int(match[1]) < len(self._names) else match[0]


def any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches the longest of these names. With none, it matches nothing."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
