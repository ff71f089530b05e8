"""What the user says about some shards (`Hints`), and what is known about them (`Identity`)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.shards.documents import Delimiters
from shardmill.shards.manifest.manifest import TOKENIZER_DIR
from shardmill.shards.manifest.record import ShardRecord
from shardmill.storage.listed import read_if_present
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from shardmill.tokenizer.loading.load import read_tokenizer

if TYPE_CHECKING:  # `shardmill.open` starts sooner without it
    from shardmill.option_groups import ShardOptions

# How the vocabulary is known.
Basis = Literal[
    "manifest",  # our manifest names it
    "stamp",  # our stamp in an llm.c header names it
    "given",  # the user named it
    "metadata",  # datatrove's metadata file names it
    "magic",  # an llm.c header implies it, and the ids agree
    "guess",  # only the ids suggest it
    "unknown",
]


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user says about shards that do not describe themselves. None means not given."""

    tokenizer: TokenizerLike | None = None
    dtype: str | np.dtype | None = None
    delimiter: str | int | None = None  # a token's name, its id, or "none"
    side: str | None = None  # where the delimiter stands: "before" or "after" each document
    prefix: str = ""  # what the names of these settings begin with, such as retokenize's "src_"

    @classmethod
    def of(cls, options: "ShardOptions") -> "Hints":
        """Return the hints among a command's options."""
        return cls(tokenizer=options.tokenizer, dtype=options.dtype, delimiter=options.delimiter)

    @property
    def names_delimiter(self) -> bool:
        """Whether the user named a token as the delimiter."""
        return self.delimiter not in (None, "none")

    def named(self, setting: str, value: object = None) -> str:
        """Spell one of these settings for a message, as `errors.named` does."""
        return named(self.prefix + setting, value)

    def with_defaults(self, defaults: "Hints") -> "Hints":
        """Return these hints, with those that are not given taken from `defaults`."""
        return replace(
            self,
            tokenizer=defaults.tokenizer if self.tokenizer is None else self.tokenizer,
            dtype=defaults.dtype if self.dtype is None else self.dtype,
            delimiter=defaults.delimiter if self.delimiter is None else self.delimiter,
        )


@dataclass(frozen=True)
class Identity:
    """The vocabulary and the delimiters of some shards, as far as they are known."""

    delimiters: Delimiters
    basis: Basis = "unknown"
    name: str | None = None  # the tokenizer's name
    fingerprint: str | None = None
    vocab_size: int | None = None
    # Where the tokenizer comes from: the object itself, a dataset's saved copy, or its name.
    source: Tokenizer | ShardRecord | str | None = None
    why_unknown: str = ""  # the error to raise if a caller needs the tokenizer, or needs certainty
    lacks_delimiter: bool = False  # no delimiter was found, and the user did not say "none"
    may_be_damaged: bool = False  # the shards hold an id that their header does not allow
    doubt: str = ""  # why the document boundaries may be wrong, and which setting settles it
    hints: Hints = Hints()

    @property
    def is_certain(self) -> bool:
        """Whether the vocabulary is known, and not merely guessed."""
        return self.basis not in ("guess", "unknown")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The shards' tokenizer, which is loaded on first use."""
        if isinstance(self.source, ShardRecord):
            return saved_tokenizer(self.source)
        if self.source is None:
            raise ShardmillError(self.why_unknown)
        return load_tokenizer(self.source)


def saved_tokenizer(record: ShardRecord) -> Tokenizer:
    """Load the tokenizer that is saved beside a dataset's manifest."""
    meta_dir, manifest = record.meta_dir, record.manifest
    checksums = manifest.files if record.verify else {}

    def read(name: str) -> bytes | None:
        return read_if_present(meta_dir, f"{TOKENIZER_DIR}/{name}", checksums)

    name = manifest.tokenizer["name"] or "tokenizer"
    return read_tokenizer(read, meta_dir.path(TOKENIZER_DIR), name)
