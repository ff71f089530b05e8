"""What shards and text have in common as the data of a run."""

import glob
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.loader.packing.conversations import LeftOut
from shardmill.loader.schedule import MixSchedule, check_entries
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.state import DataPosition, Legacy
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import DataConfig, OrderConfig, RowsConfig
from shardmill.training.data.shard_check import DataFile
from shardmill.training.data.val_copies import CopySearch
from shardmill.training.data.val_text import ValText
from shardmill.training.distributed import Ranks

RowOrder = Callable[[int], np.ndarray] | None  # a curriculum, which gives the rows of each step


class Corpus(ABC):
    """The sources of a run. Methods take a source by its number.

    The default model and row length depend on the data, so a corpus is opened before they are
    known. `set_rows` then makes it ready to load.
    """

    locations: list[str]  # absolute, so that a run finds them from any folder
    identities: list[str]  # what the default folder's name knows the sources by
    tokenizer: Tokenizer | None = None
    vocabulary: str | None = None  # the tokenizer's fingerprint, even where it is not loaded
    is_chat: bool  # some source holds conversations
    has_mask: bool  # some source has tokens that are not trained on, as conversations do
    has_exact_sizes = True
    rows: RowsConfig | None = None

    def __init__(self, settings: Settings) -> None:
        self._config, self._seed = settings.section(DataConfig), settings.section(OrderConfig).seed
        self._legacy = Legacy()
        self.notes: list[str] = []  # for the plan

        weights, later = [source.weight for source in settings.sources], settings.mix_schedule or ()
        check_entries(later, len(weights))
        self.lacks_weights = None in weights and len(weights) > 1
        self.known_weights = [1.0 if weight is None else weight for weight in weights]
        by_source = zip(self.known_weights, *(entry.weights for entry in later), strict=True)
        self.is_used = [any(weights) for weights in by_source]

        # `measure_rows` finds these.
        self.cropped: dict[int, LeftOut] = {}  # what each source loses, if its rows crop any
        self.fill = [1.0] * len(weights)  # the share of each source's rows that is not padding

    @property
    def names(self) -> list[str]:
        return source_names(self.locations)

    @property
    def sizes(self) -> list[int]:
        """The tokens that each source has to train on, without those that its rows crop."""
        lost = [self.cropped.get(number, LeftOut()).tokens for number in range(len(self.fill))]
        return [max(self._whole_size(number) - tokens, 1) for number, tokens in enumerate(lost)]

    @property
    def epoch_tokens(self) -> int:
        """The tokens of one pass over all sources in use, counting the padding of their rows."""
        padded = (size / fill for size, fill in zip(self.sizes, self.fill, strict=True))
        return round(sum(compress(padded, self.is_used)))

    @property
    @abstractmethod
    def keys(self) -> list[str]:
        """What a `Mix` knows each source by. It is valid after `set_rows`."""

    def set_rows(self, rows: RowsConfig, legacy: Legacy) -> None:
        self.rows, self._legacy = rows, legacy

    def measure_rows(self) -> None:
        """Find out how much the rows crop and pad. Refuse a source of which nothing is left."""
        assert self.rows is not None
        if self.rows.packing == "concat" or self._legacy.counts_every_token:
            return
        for number, left_out in self.left_out(self.rows.seq_len).items():
            left_out.require_targets(self.names[number], self.rows.seq_len)
            if left_out.tokens:
                self.cropped[number] = left_out
            self.fill[number] = self._measure_fill(number)

    def loader(self, schedule: MixSchedule, batch_size: int, ranks: Ranks, order: RowOrder) -> Any:
        """Return one rank's endless training batches."""
        assert self.rows is not None
        loader = self._train_loader(
            order,
            batch_size=batch_size,
            seed=self._seed,
            rank=ranks.rank,
            world_size=ranks.world_size,
            pin_memory=ranks.device.is_cuda,
            position=self.rows.document_mask,
            mix_schedule=schedule,
        )
        if self._legacy.continues_conversations:
            loader.continue_conversations()
        return loader

    def val_loader(self, source: int) -> Any:
        """Return one pass over what a source holds out, a row at a time."""
        loader = self._val_loader(source, batch_size=1, epochs=1, prefetch=0)
        loader.continue_conversations()  # so that all of each one is scored
        return loader

    def delimiter(self, source: int) -> int | None:
        return self.tokenizer.delimiter if self.tokenizer else None

    @abstractmethod
    def longest_conversation(self) -> int: ...

    @abstractmethod
    def left_out(self, seq_len: int) -> dict[int, LeftOut]:
        """Return what rows of this length would crop from each source in use."""

    @abstractmethod
    def require_targets(self) -> None:
        """Refuse a source from which nothing could be learned."""

    @abstractmethod
    def val_text(self, source: int, size: int, copies: CopySearch | None) -> ValText:
        """Return up to `size` bytes of what a source holds out, without the `copies`."""

    @abstractmethod
    def checksums(self) -> list[str]:
        """Return a checksum of each source's contents."""

    # Only shards or only text need the following.

    def begin(self, saved: DataPosition | None) -> None:  # noqa: B027
        """Choose the rules of a new run, or those of a stored one. Call it before loading."""

    def moved_keys(self, saved: DataPosition) -> dict[str, str]:
        """Map the saved key of each source that has since moved to its present key."""
        return {}

    def find_val_copies(
        self, is_used: Sequence[bool], ranks: Ranks, stored: dict[str, Any]
    ) -> CopySearch | None:
        """Find the val documents that the run also trains on."""
        return None

    def refuse_held_out_sources(self) -> None:  # noqa: B027
        """Refuse a val or test file among other sources. A shell's pattern may have added it."""

    def check_files(self) -> list[DataFile]:
        """Check small datasets, and return the files with no manifest. Call before `set_rows`."""
        return []

    def origin(self, source: int, document: int) -> str | None:
        """Return the file and row that a document came from, if that is known."""
        return None

    def _measure_fill(self, source: int) -> float:
        return 1.0

    @property
    def _row_options(self) -> dict[str, Any]:
        """A loader's keywords for the rows. Before `set_rows`, its own defaults will do."""
        return {"seq_len": self.rows.seq_len, "packing": self.rows.packing} if self.rows else {}

    @abstractmethod
    def _whole_size(self, source: int) -> int: ...

    @abstractmethod
    def _train_loader(self, order: RowOrder, **options: Any) -> Any: ...

    @abstractmethod
    def _val_loader(self, source: int, **options: Any) -> Any: ...


def source_names(locations: Sequence[str]) -> list[str]:
    """Return a short label for each source, and no two alike."""
    names = list(map(_label, locations))
    return [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _label(location: str) -> str:
    """Return the last part of a path that is not a pattern."""
    parts = [part for part in Path(location).parts if not glob.has_magic(part)]
    return parts[-1] if parts else "text"
