"""The options that say how to find the documents in a file."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

from shardmill.errors import ShardmillError, named
from shardmill.option_groups import InputOptions
from shardmill.options import Options

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}

# The keys of `to_dict`. Jobs and loader states compare them, so they and their order are fixed.
_ALWAYS_STORED = (
    "text_field", "template", "chat", "separator", "keep_separator", "on_error", "plain_text",
)  # fmt: skip
_STORED_IF_SET = ("encoding", "header", "quoting", "ignore_splits")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(InputOptions):
    r"""The `InputOptions` that every command has, and those that only some callers set.

    `template` and `separator` stay as they were typed. The readers expand \n and \t in them.
    """

    chat: bool = False  # each row is a conversation
    ignore_splits: bool = False  # read val and test files and rows as training data
    keep_separator: bool = False  # end each document with the separator that followed it
    plain_text: bool = False  # read every file as text, whatever it looks like
    all_fields: bool = False  # read each row as its whole record, and not as its text
    with_records: bool = False  # read each row as (record, text), so that a filter can see both
    record_fields: tuple[tuple[str, ...], ...] | None = None  # the fields it needs; None for all
    exact_numbers: bool = False  # read JSON's whole numbers exactly even beyond 64 bits

    @classmethod
    def from_options(cls, options: Options, **defaults: Any) -> Self:
        """Copy the fields of the same name from a command's options.

        `defaults` fill in those that the command lacks or leaves at their default.
        """
        values = dict(defaults)
        for declared in fields(cls):
            value = getattr(options, declared.name, None)
            if value not in (None, declared.default):
                values[declared.name] = value
        return cls(**values)

    def check_conflicts(self) -> None:
        if self.template is not None and (self.text_field is not None or self.chat):
            other = named("chat", True) if self.chat else named("text_field")
            raise ShardmillError(
                f"{named('template')} and {other} both say what a document is: give one"
            )
        if self.separator == "":
            raise ShardmillError(f"{named('separator')} is empty: for blank lines, give '\\n\\n'")

    def to_dict(self) -> dict[str, Any]:
        """Return the options as jobs, manifests and loader states store them."""
        keys = [*_ALWAYS_STORED, *(key for key in _STORED_IF_SET if getattr(self, key))]
        return {key: getattr(self, key) for key in keys}

    @property
    def needs_fields(self) -> bool:
        """Whether the options only make sense for rows with named fields."""
        return self.chat or self.template is not None or self.text_field is not None


def unescape(typed: str) -> str:
    r"""Expand the escapes that a shell leaves alone, such as \n. Any other backslash stays."""
    return re.sub(r"\\([nrtf0\\])", lambda match: _ESCAPES[match[1]], typed)
