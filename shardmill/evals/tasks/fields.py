"""Takes typed values from a task's row. A wrong one raises a ValueError that says what is wrong."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardmill.readers.fields.conversations import parsed_cell


class Fields:
    """A row's fields, in any letter case. A number or a list may come as text, as in CSV."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.names = list(values)
        self._values = {str(name).strip().lower(): value for name, value in values.items()}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._values

    def get(self, name: str) -> Any:
        return self._values.get(name.lower())

    def text(self, name: str, *, may_be_empty: bool = False) -> str:
        if not isinstance(text := self.get(name), str) or not (may_be_empty or text.strip()):
            raise self.wrong(name, "text")
        return text

    def texts(self, name: str, *, may_be_empty: bool = False) -> list[str]:
        """Return the alternatives in a field."""
        texts = parsed_cell(self.get(name))
        if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
            raise self.wrong(name, 'a JSON list of texts, such as ["yes", "no"]')
        if len(texts) < 2 or not (may_be_empty or all(map(str.strip, texts))):
            raise self.wrong(name, "two texts or more, of which none is empty")
        return texts

    def index(self, name: str, count: int, first: int = 0) -> int:
        """Return which of `count` alternatives a field names, where they count from `first`."""
        digits = re.fullmatch(r"\s*(\d{1,9})([.,]0+)?\s*", str(self.get(name)))
        if digits and 0 <= (index := int(digits[1]) - first) < count:
            return index
        advice = ""
        if digits and not first and index == count:
            advice = "If the file counts from 1, subtract 1 from each"
        expected = f"the number of the right choice, from {first} to {first + count - 1}"
        raise self.wrong_answer(name, expected, advice)

    def position(self, name: str, labels: list[str], expected: str) -> int:
        """Return which of `labels` a field spells."""
        answer, labels = self.get(name), [label.strip() for label in labels]
        if not isinstance(answer, str) or answer.strip() not in labels:
            raise self.wrong_answer(name, expected)
        return labels.index(answer.strip())

    def wrong_answer(self, name: str, expected: str, advice: str = "") -> ValueError:
        if self.get(name) in (None, "", -1, "-1"):
            advice = "A test split may hide its answers: give the validation split"
        return self.wrong(name, f"{expected}. {advice}" if advice else expected)

    def wrong(self, name: str, expected: str) -> ValueError:
        shown = json.dumps(self.get(name), default=str) if name in self else "missing"
        return ValueError(f"its {name!r} is {shown:.40}, and must be {expected}")
