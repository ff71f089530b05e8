"""What shards and text have in common as the data of a run: weights, batches, held-out rows."""

import glob
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.errors import SettingError, ShardmillError
from shardmill.loader.packing.conversations import LeftOut
from shardmill.loader.schedule import MixSchedule, parse_entry
from shardmill.readers import split_weight, without_secrets
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.files import FORMAT_VERSION
from shardmill.training.config.mix_history import Mix, numbered
from shardmill.training.config.options import Settings
from shardmill.training.data.shard_check import DataFile
from shardmill.training.data.val_copies import CopySearch
from shardmill.training.data.val_text import ValText
from shardmill.training.distributed import Ranks

RowsOfStep = Callable[[int], np.ndarray] | None  # a curriculum, if there is one

TEXT_OPTIONS = (
    "text_field",
    "template",
    "chat",
    "separator",
    "encoding",
    "header",
    "quoting",
    "on_error",
    "ignore_splits",
)
VAL_FRACTION = 0.01


class Corpus(ABC):
    """Weighted sources."""

    locations: list[str]  # absolute, so that a run finds them from any folder
    schedule: MixSchedule  # the whole run's, which `follow` sets
    val_shares: list[float]  # those that the run began with, so that val_loss keeps its meaning
    identities: list[str]
    tokenizer: Tokenizer | None = None
    vocabulary: str | None = None  # the tokenizer's fingerprint, even where it is not loaded
    is_chat: bool  # any source holds conversations
    has_mask: bool  # any source has tokens that are not trained on, as conversations do
    has_exact_sizes = True
    copy_search: CopySearch | None = None  # if val documents that are also in train are left out

    def __init__(self, settings: Settings) -> None:
        self.settings = settings  # which the plan goes on to complete
        self.notes: list[str] = []
        self.cut: dict[int, LeftOut] = {}  # what rows leave out, for each source that loses any
        self._first_version = FORMAT_VERSION
        self._paths, given = _parse_sources(settings.shards or settings.text)
        self.lacks_weights = None in given and len(given) > 1  # until `choose_weights` has run
        self.weights = [1.0 if weight is None else weight for weight in given]
        self.fill = [1.0] * len(given)  # the share of each source's rows that is not padding
        later = [parse_entry(entry, len(given))[2] for entry in settings.mix_entries]
        self.is_used = [any(column) for column in zip(self.weights, *later, strict=True)]

    @property
    def sizes(self) -> list[int]:
        """The tokens that each source has to train on, without what its rows leave out."""
        lost = [self.cut.get(number, LeftOut()).tokens for number in range(len(self.weights))]
        return [max(self.whole_size(number) - cut, 1) for number, cut in enumerate(lost)]

    @abstractmethod
    def whole_size(self, source: int) -> int: ...

    @property
    def names(self) -> list[str]:
        return source_names(self.locations)

    @property
    def shares(self) -> list[float]:
        return [weight / sum(self.weights) for weight in self.weights]

    @property
    def epoch_tokens(self) -> int:
        """The tokens of one pass over all sources in use, with the padding of their rows."""
        return round(sum(compress(map(operator.truediv, self.sizes, self.fill), self.is_used)))

    @property
    def keys(self) -> list[str]:
        """What a `Mix` knows each source by, once it is prepared."""
        return numbered(self.locations)

    def prepare(self, first_version: int) -> None:
        """Called once the length of a row is known. The run began in format `first_version`."""
        self._first_version = first_version

    def measure_rows(self) -> None:
        """Find out `cut` and `fill`, after `prepare`. An older run's length counted neither."""
        settings = self.settings
        if settings.packing == "concat" or self._first_version <= 2:
            return
        for number, left_out in self.left_out(settings.seq_len).items():
            if left_out.is_everything:
                raise left_out.refusal(self.names[number], settings.seq_len)
            if left_out.tokens:
                self.cut[number] = left_out
            self.fill[number] = self._fill_of(number)

    def _fill_of(self, source: int) -> float:
        return 1.0

    @abstractmethod
    def longest_conversation(self) -> int: ...

    @abstractmethod
    def left_out(self, seq_len: int) -> dict[int, LeftOut]:
        """Return what such rows would leave out of each source in use."""

    def follow(self, mix: Mix) -> None:
        self.schedule = mix.of(self.keys)
        first = dict(zip(mix.keys, mix.schedule.shares_at(0), strict=True))
        self.val_shares = [first[key] for key in self.keys]

    def leave_out_val_copies(self, ranks: Ranks, stored: dict[str, Any]) -> None:  # noqa: B027
        """Keep what the run trains on out of validation. Call it after `follow`."""

    def moved_keys(self, loader_state: Any) -> dict[str, str]:
        """The present key of each source that had another when this state was saved."""
        return {}

    def has_val_copies(self, source: int) -> bool:
        """Whether validation leaves out some of a source's documents."""
        return False

    def is_val_copy(self, source: int, document: int) -> bool:
        return False

    def refuse_held_out_sources(self) -> None:  # noqa: B027
        """Refuse a val or test file among others, which a shell's pattern may have brought."""

    def check_files(self) -> list[DataFile]:
        """Check small datasets, and return the files with no manifest. Call it before `prepare`."""
        return []

    @abstractmethod
    def require_targets(self) -> None:
        """Refuse a source from which nothing could be learned."""

    def origin(self, source: int, document: int) -> str | None:
        """The file and row that a document came from, if that is known."""
        return None

    def delimiter(self, source: int) -> int | None:
        return self.tokenizer.delimiter if self.tokenizer else None

    def loader(self, ranks: Ranks, order: RowsOfStep) -> Any:
        """One rank's endless training batches."""
        settings = self.settings
        loader = self._loader(
            None,
            order,
            batch_size=settings.batch_size,
            seed=settings.seed,
            rank=ranks.rank,
            world_size=ranks.world_size,
            pin_memory=ranks.device.is_cuda,
            position=settings.document_mask,
            mix_schedule=self.schedule,
        )
        if self._first_version <= 2:
            loader.continue_conversations()
        return loader

    def val_loader(self, source: int) -> Any:
        loader = self._loader(source, None, batch_size=1, epochs=1, prefetch=0)
        loader.continue_conversations()  # all of it is scored
        return loader

    @abstractmethod
    def val_text(self, source: int, size: int) -> ValText:
        """Return up to `size` bytes of what a source holds out."""

    @abstractmethod
    def checksums(self) -> list[str]:
        """Return what each source is known by, which changes when its contents do."""

    @property
    def _row_options(self) -> dict[str, Any]:
        """A look at the data may come before the rows are chosen, and takes the loader's own."""
        return {k: v for k, v in self.settings.given().items() if k in ("seq_len", "packing")}

    @abstractmethod
    def _loader(self, val_of: int | None, order: RowsOfStep, **more: Any) -> Any:
        """Over the train splits, or over the val split of one source."""


def _parse_sources(specs: Sequence[str]) -> tuple[list[str], list[float | None]]:
    """Split each PATH[:WEIGHT]. A source with no weight may stand only beside weights of 0."""
    pairs = list(map(split_weight, specs))
    paths, weights = [path for path, _ in pairs], [weight for _, weight in pairs]
    if None in weights and any(weights):
        bare = without_secrets(paths[weights.index(None)])
        raise SettingError(
            f"{bare} has no weight: give one to every source, or to none, for shares by size"
        )
    if None not in weights and not any(weights):
        raise ShardmillError("every source has weight 0: give one a weight above that")
    return paths, weights


def source_names(locations: Sequence[str]) -> list[str]:
    """Return a short label for each source, and no two alike."""
    names = list(map(_label, locations))
    return [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _label(location: str) -> str:
    """The last part of a path that is not a pattern."""
    parts = [part for part in Path(location).parts if not glob.has_magic(part)]
    return parts[-1] if parts else "text"
