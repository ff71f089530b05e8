"""How rows become documents."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from shardmill.checks import as_choice
from shardmill.errors import ShardmillError, named
from shardmill.option_groups import as_encoding, as_header

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
_STORED_IF_SET = ("encoding", "header", "quoting", "ignore_splits")


@dataclass(frozen=True)
class ReadOptions:
    r"""How to find the documents in a file.

    `template` and `separator` are given as typed: the readers understand \n and \t in them.
    """

    text_field: str | None = None
    template: str | None = None
    chat: bool = False
    separator: str | None = None
    keep_separator: bool = False  # each document ends with the separator that followed it
    on_error: str = "fail"
    plain_text: bool = False  # every file is text, whatever it looks like
    encoding: str | None = None  # of text, JSON and CSV files, if it is not UTF-8
    header: int | str | None = None  # the line of a table's header, from 1, or "none"
    quoting: str | None = None  # "csv", or "none" if a table's quotes are part of its text
    ignore_splits: bool = False  # val and test files and rows are data like any other
    with_records: bool = False  # for a filter: a row with fields is read as (record, text)
    record_fields: tuple[tuple[str, ...], ...] | None = None  # all that it needs of the record

    def __post_init__(self) -> None:
        if self.on_error not in ("fail", "skip"):
            raise ShardmillError(f"{named('on_error')} is fail or skip, not {self.on_error!r}")
        if self.template is not None and (self.text_field is not None or self.chat):
            other = named("chat", True) if self.chat else named("text_field")
            raise ShardmillError(
                f"{named('template')} and {other} both say what a document is: give one"
            )
        if self.separator == "":
            raise ShardmillError(f"{named('separator')} is empty: for blank lines, give '\\n\\n'")
        as_choice("quoting", self.quoting, ("csv", "none", None))
        if self.header is not None:
            object.__setattr__(self, "header", as_header("header", self.header))
        if self.encoding is not None:
            object.__setattr__(self, "encoding", as_encoding("encoding", self.encoding))

    def to_dict(self) -> dict[str, Any]:
        """As jobs, manifests and loader states store it."""
        unset = [key for key in _STORED_IF_SET if not getattr(self, key)]
        unset += ["with_records", "record_fields"]
        return {key: value for key, value in asdict(self).items() if key not in unset}

    @property
    def needs_fields(self) -> bool:
        return self.chat or self.template is not None or self.text_field is not None


def unescape(typed: str) -> str:
    """Expand the escapes that a shell leaves alone. Any other backslash stays as it is."""
    return re.sub(r"\\([nrtf0\\])", lambda match: _ESCAPES[match[1]], typed)
