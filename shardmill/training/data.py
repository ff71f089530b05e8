"""The data of a run, whether shards or text: its vocabulary, batches and held-out rows."""

import glob
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardmill.console import short
from shardmill.errors import SettingError, ShardmillError, flag
from shardmill.loader.batch import IGNORE_INDEX, PADDING, Batch
from shardmill.loader.loader import Loader
from shardmill.loader.schedule import MixSchedule, parse_entry
from shardmill.loader.state import saved_sources
from shardmill.model.objective import ModelBatch
from shardmill.model.pretrained import is_run
from shardmill.readers import ReadOptions, split_weight, without_secrets
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.same_tokenizer import check_same_tokenizer
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.training.config import Settings
from shardmill.training.distributed import Ranks
from shardmill.training.init_weights import run_tokenizer, tokenizer_name
from shardmill.training.mix import Mix, numbered
from shardmill.training.shard_check import DataFile, check_small_datasets, unlisted_files
from shardmill.training.val_copies import CopySearch, SplitSource

RowsOfStep = Callable[[int], np.ndarray] | None  # a curriculum, if there is one

_TEXT_OPTIONS = (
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
_VAL_FRACTION = 0.01
_VAL_OF_A_LATECOMER = 0.25  # of --val-tokens, for a source that has no share at first
_LONGEST_TAIL = 10_000_000


class Corpus(ABC):
    """Weighted sources."""

    locations: list[str]  # absolute, so that a run finds them from any folder
    weights: list[float]  # as given
    is_used: list[bool]  # by those weights, or by the schedule that was given
    schedule: MixSchedule  # the whole run's, which `follow` sets
    val_shares: list[float]  # those that the run began with, so that val_loss keeps its meaning
    identities: list[str]
    tokenizer: Tokenizer | None = None
    vocabulary: str | None = None  # the tokenizer's fingerprint, even where it is not loaded
    is_chat: bool  # any source holds conversations
    can_keep_documents_whole = True
    sizes: list[int] | None = None  # tokens in each source; unknown for text
    copy_search: CopySearch | None = None  # if val documents that are also in train are left out

    def __init__(self, settings: Settings) -> None:
        self.settings = settings  # which the plan goes on to complete
        self.notes: list[str] = []

    @property
    def names(self) -> list[str]:
        """A short label for each source, and no two alike."""
        names = [_label(location) for location in self.locations]
        return [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]

    @property
    def shares(self) -> list[float]:
        return [weight / sum(self.weights) for weight in self.weights]

    @property
    def epoch_tokens(self) -> float:
        return sum(compress(self.sizes, self.is_used)) if self.sizes else math.inf

    @property
    def keys(self) -> list[str]:
        """What a `Mix` knows each source by, once it is prepared."""
        return numbered(self.locations)

    def prepare(self) -> None:  # noqa: B027
        """Called once the length of a row is known."""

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
        return self._loader(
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

    def validation_rows(self) -> dict[int, ModelBatch]:
        """By the number of their source. They are the same on every rank, and for any seed."""
        settings, found = self.settings, {}
        is_used = self.schedule.is_used
        for number, share in enumerate(self.val_shares):
            share = share or _VAL_OF_A_LATECOMER * is_used[number]
            wanted = math.ceil(share * settings.val_tokens / settings.seq_len)
            with closing(self._val_rows(number)) as all_rows:
                rows = list(islice(all_rows, wanted))
                names = ("x", "y", "position") if settings.document_mask else ("x", "y")
                columns = [[getattr(row, name) for row in rows] for name in names]
            if rows:
                found[number] = ModelBatch(*map(torch.cat, columns))
        return found

    def _val_rows(self, source: int) -> Generator[Batch, None, None]:
        with self._loader(source, None, batch_size=1, epochs=1, prefetch=0) as loader:
            yield from loader

    @abstractmethod
    def _loader(self, val_of: int | None, order: RowsOfStep, **more: Any) -> Any:
        """Over the train splits, or over the val split of one source."""


class ShardCorpus(Corpus):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if misplaced := [name for name in _TEXT_OPTIONS if getattr(settings, name)]:
            raise ShardmillError(f"{flag(misplaced[0])} is for --text. For shards, give it to prep")
        paths, self.weights, self.is_used = _weighted(settings)
        hints: dict[str, Any] = {
            "tokenizer": settings.tokenizer,
            "dtype": settings.shard_dtype,
            "delimiter": settings.delimiter,
            "verify": settings.verify,
        }
        self.train = [open_dataset(path, "train", **hints) for path in paths]
        self.val: list[Dataset] = []
        self.locations = [str(d.path if d.is_remote else d.path.resolve()) for d in self.train]
        self.identities = [data.fingerprint for data in self.train]
        self.sizes = [data.num_tokens for data in self.train]
        used = [data.shards for data in compress(self.train, self.is_used)]
        self.is_chat = any(shards.has_mask and shards.manifest for shards in used)
        self.can_keep_documents_whole = all(data.shards.manifest for data in self.train)
        self._remark_on_sources()
        # Chat data comes first, since its tokenizer has the template that the model will learn.
        known = min(self.train, key=lambda data: (not data.vocabulary, data.mask is None))
        self.vocabulary = known.vocabulary
        check_same_tokenizer([(data.shards, data.identity) for data in self.train])
        stored = known.shards.manifest is not None and not known.shards.is_single_file
        if stored or settings.tokenizer or not settings.vocab_size:
            self.tokenizer = _tokenizer_of(known)
        else:
            self.notes.append("no tokenizer: bits per byte and generation need --tokenizer")

    @property
    def keys(self) -> list[str]:
        return numbered([data.fingerprint for data in self.train])

    def prepare(self) -> None:
        for number, data in enumerate(self.train):
            val = data.other_split("val") if "val" in data.splits else None
            if val is None or val.num_tokens < 2:
                self.train[number], val = self._cut_tail(data, self.names[number])
            self.val.append(val)
        self.sizes = [data.num_tokens for data in self.train]

    def leave_out_val_copies(self, ranks: Ranks, stored: dict[str, Any]) -> None:
        sources = list(map(SplitSource, self.names, self.train, self.val))
        used = list(compress(sources, self.schedule.is_used))
        self.copy_search = CopySearch(used, ranks, stored)

    def has_val_copies(self, source: int) -> bool:
        return bool(self.copy_search and self.copy_search.copies_in(self.val[source]))

    def _val_rows(self, source: int) -> Generator[Batch, None, None]:
        """A document that has a copy in train loses its targets, and a row with none left goes."""
        val = self.val[source]
        copies = self.copy_search and self.copy_search.copies_in(val)
        if copies and copies.has_all(val):
            return  # which spares reading the whole split in vain
        for row in super()._val_rows(source):
            if copies:
                numbers = row.document[row.document != PADDING].unique().tolist()
                for number in numbers:
                    if copies.has(val, number):
                        row.y[row.document == number] = IGNORE_INDEX
            if not copies or (row.y != IGNORE_INDEX).any():
                yield row

    def check_files(self) -> list[DataFile]:
        used = list(compress(self.train, self.is_used))
        check_small_datasets(used)
        return unlisted_files(used)

    def require_targets(self) -> None:
        for data in compress(self.train, self.is_used):
            # No token stands before the first, so it is never a target.
            mask = data.section(1, data.num_tokens).mask
            if mask is not None and not any(flags.any() for _, flags in mask.chunks()):
                way_out = "give it weight 0" if len(self.train) > 1 else "prep data with replies"
                raise ShardmillError(
                    f"{data.path} has no target to train on: its chat mask hides every token, as "
                    f"when no conversation has a reply. If `shardmill verify` passes it, {way_out}"
                )

    def origin(self, source: int, document: int) -> str | None:
        data = self.train[source]
        return data.origin(document) if document < len(data) else None

    def delimiter(self, source: int) -> int | None:
        own = self.train[source].delimiter
        return super().delimiter(source) if own is None else own

    def _loader(self, val_of: int | None, order: RowsOfStep, **more: Any) -> Loader:
        more |= {"seq_len": self.settings.seq_len, "packing": self.settings.packing}
        if val_of is not None:
            return Loader(self.val[val_of], mmap=False, world_size=1, **more)
        sources = dict(zip(self.train, self.weights, strict=True))
        more |= {"cache_dir": self.settings.cache_dir, "cache_size": self.settings.cache_size}
        return Loader(sources, order=order, mmap=self.settings.mmap is not False, **more)

    def _remark_on_sources(self) -> None:
        settings, files = self.settings, [data.shards for data in self.train]
        if settings.cache_size and not settings.cache_dir:
            raise SettingError("--cache-size needs --cache-dir: add or drop one")
        is_listed = all(f.is_single_file and f.folder == files[0].folder for f in files)
        if is_listed and len(files) > 2 and len(set(self.weights)) == 1:
            self.notes.append(
                "each file is a source of its own: to read them as one, put the pattern in quotes"
            )

    def _cut_tail(self, data: Dataset, name: str) -> tuple[Dataset, Dataset]:
        settings, total = self.settings, data.num_tokens
        row = settings.seq_len + 1
        if total < 2 * row:
            raise ShardmillError(
                f"{name} has {total:,} tokens, too few for a row to train on and a row to "
                f"validate on: give more data, or --seq-len {max(total // 2 - 1, 1)} or less"
            )
        wanted = int(total * (settings.val_fraction or _VAL_FRACTION))
        if settings.val_fraction is None:
            wanted = min(wanted, _LONGEST_TAIL)
        tail = min(max(wanted, row), total - row)
        self.notes.append(f"{name} has no val split: holding out its last {short(tail)} tokens")
        return data.section(0, total - tail), data.section(total - tail, total)


class TextCorpus(Corpus):
    tokenizer: Tokenizer

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.curriculum == "lfr" or settings.epochs:
            raise ShardmillError("--curriculum and --epochs need shards: run `shardmill prep`")
        sources, self.weights, self.is_used = _weighted(settings)
        self.is_chat = bool(settings.chat)
        # A password or a signed query is used, but never stored or shown.
        self._addresses = [os.path.abspath(at) if _is_local(at) else at for at in sources]
        self.identities = self.locations = list(map(without_secrets, self._addresses))
        if len(set(self.locations)) < len(sources):
            raise ShardmillError("--text names a source twice: give it once, with both weights")
        spec = settings.tokenizer or tokenizer_name(settings.init or "gpt2")
        if is_run(spec):
            run_tokenizer(Path(spec))
        self.tokenizer = load_tokenizer(
            spec, delimiter=settings.delimiter, allow_lossy=bool(settings.allow_lossy)
        )
        self.vocabulary = self.tokenizer.fingerprint

    def prepare(self) -> None:
        for number in range(len(self.locations)):  # find a wrong name before anything is written
            self._loader(number, None).close()

    def moved_keys(self, loader_state: Any) -> dict[str, str]:
        try:
            first = loader_state[0] if isinstance(loader_state, list) else loader_state
            saved = saved_sources(first)
            gone = [entry for entry in saved if entry["name"] not in self.locations]
        except (LookupError, TypeError):  # the loader will say that its state is damaged
            return {}
        moves = {}
        for number, location in enumerate(self.locations):
            if gone and all(entry["name"] != location for entry in saved):
                with self._loader(number, None) as loader:
                    if entry := next(filter(loader.matches, gone), None):
                        moves[entry["name"]] = location
                        gone.remove(entry)
        return dict(zip(numbered(list(moves)), numbered(list(moves.values())), strict=True))

    def require_targets(self) -> None:
        for number, name in enumerate(self.locations):
            if not self.settings.chat or not self.is_used[number]:
                continue
            with self._loader(number, None, split="train", epochs=1, prefetch=0) as loader:
                if not any((batch.y != IGNORE_INDEX).any() for batch in loader):
                    raise ShardmillError(
                        f"{name} has no target to train on: give conversations that have a reply"
                    )

    def _loader(self, val_of: int | None, order: RowsOfStep, **more: Any) -> Any:
        from shardmill.loader.text_loader import TextLoader

        settings, sources = self.settings, dict(zip(self._addresses, self.weights, strict=True))
        if val_of is not None:
            sources, more = {self._addresses[val_of]: 1.0}, {"split": "val"} | more
        options = ReadOptions(**{n: v for n, v in settings.given().items() if n in _TEXT_OPTIONS})
        more |= {"seq_len": settings.seq_len, "packing": settings.packing, "options": options}
        fraction = settings.val_fraction or _VAL_FRACTION
        return TextLoader(sources, self.tokenizer, val_fraction=fraction, **more)


def open_corpus(settings: Settings) -> Corpus:
    if not settings.shards and not settings.text:
        raise ShardmillError("there is nothing to train on: give --shards or --text")
    return ShardCorpus(settings) if settings.shards else TextCorpus(settings)


def _weighted(settings: Settings) -> tuple[list[str], list[float], list[bool]]:
    """Each PATH[:WEIGHT] in its parts, and whether that source ever has a weight."""
    pairs = list(map(split_weight, settings.shards or settings.text))
    paths, weights = [path for path, _ in pairs], [1.0 if w is None else w for _, w in pairs]
    if not any(weights):
        raise ShardmillError("every source has weight 0: give one a weight above that")
    later = [parse_entry(entry, len(paths))[2] for entry in settings.mix_entries]
    return paths, weights, [any(column) for column in zip(weights, *later, strict=True)]


def _tokenizer_of(data: Dataset) -> Tokenizer:
    try:
        return data.tokenizer
    except ShardmillError as error:
        raise ShardmillError(f"{error}\nTo train without a tokenizer, give --vocab-size") from None


def _is_local(source: str) -> bool:
    return os.path.exists(source) or next(glob.iglob(source, recursive=True), None) is not None


def _label(location: str) -> str:
    """The last part of a path that is not a pattern."""
    parts = [part for part in Path(location).parts if not glob.has_magic(part)]
    return parts[-1] if parts else "text"
