"""The options of `shardmill fit-tokenizer` and `shardmill.fit_tokenizer`."""

from dataclasses import dataclass
from typing import Any

from shardmill.checks import as_bytes, as_path, as_path_or_dataset
from shardmill.errors import SettingError, named
from shardmill.option_groups import FittingOptions
from shardmill.options import REQUIRED, argument, option

_BYTE_TOKENS = 256


@dataclass(frozen=True)
class FitTokenizerOptions(FittingOptions):
    """Fit a byte-level BPE or SuperBPE tokenizer to text, and write it as a tokenizer.json."""

    examples = (
        "shardmill fit-tokenizer corpus/ --vocab-size 32k --out tok.json",
        "shardmill fit-tokenizer shards/web --vocab-size 32k --superword-from 25k --out super.json",
    )

    sources: tuple[Any, ...] = argument(
        "any files that prep reads, or token shards. Val and test data are left out",
        metavar="SOURCE",
        check=as_path_or_dataset,
    )
    vocab_size: int = option(
        REQUIRED, "the number of ids, including the delimiter", by_position=True
    )
    out: str = option(
        REQUIRED, "the tokenizer.json to write", by_position=True, metavar="FILE", check=as_path
    )
    superword_from: int | None = option(
        None, "fit a SuperBPE, whose tokens from this id on may span several words"
    )
    max_bytes: int = option(
        500_000_000, "fit to a sample of this much text (default: 500M)", check=as_bytes
    )

    def check_conflicts(self) -> None:
        if not self.sources:
            raise SettingError(f"{named('sources')} is empty: name some text", "sources")
        if any(
            isinstance(each, str) and ("\n" in each or len(each) > 4096) for each in self.sources
        ):
            advice = "To fit to texts, `prepare` them first and give the dataset"
            raise SettingError(f"{named('sources')} takes paths, not texts. {advice}", "sources")
        if self.vocab_size <= _BYTE_TOKENS:
            raise SettingError(
                f"{named('vocab_size')} must be at least {_BYTE_TOKENS + 1}: the bytes and a "
                "delimiter",
                "vocab_size",
            )
        first = self.superword_from
        if first is not None and not _BYTE_TOKENS <= first < self.vocab_size - 1:
            raise SettingError(
                f"{named('superword_from')} must be from {_BYTE_TOKENS} to two below "
                f"{named('vocab_size')}, not {first:,}: the bytes come first, and the delimiter "
                "last",
                "superword_from",
            )
