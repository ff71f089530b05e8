"""Token shards as the data of a run."""

import os
from collections.abc import Sequence
from itertools import compress
from typing import Any

import xxhash

from shardmill.console import short
from shardmill.errors import ShardmillError, named
from shardmill.loader.loader import Loader
from shardmill.loader.packing.conversations import LeftOut, count_left_out, longest_conversation
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.same_vocabulary import check_same_vocabulary
from shardmill.split_names import VAL_FRACTION
from shardmill.storage.checksums import file_checksum
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.state import Legacy
from shardmill.training.config.mix import numbered
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import RowsConfig, StorageConfig
from shardmill.training.data.corpus import Corpus, RowOrder
from shardmill.training.data.shard_check import DataFile, check_small_datasets, unlisted_files
from shardmill.training.data.val_copies import CopySearch, SplitSource
from shardmill.training.data.val_text import ValText, sample_split
from shardmill.training.distributed import Ranks

_LONGEST_TAIL = 10_000_000  # tokens that are held out by default, where there is no val split
_MOST_HASHED_BYTES = 256 << 20


class ShardCorpus(Corpus):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        config, self._storage = self._config, settings.section(StorageConfig)
        hints: dict[str, Any] = {
            "tokenizer": config.tokenizer,
            "dtype": config.shard_dtype,
            "delimiter": config.delimiter,
            "verify": settings.verify,
        }
        self.train = [open_dataset(each.location, "train", **hints) for each in settings.sources]
        self.val: list[Dataset] = []  # `set_rows` fills it
        self.locations = [str(d.path if d.is_remote else d.path.resolve()) for d in self.train]
        self.identities = [data.fingerprint for data in self.train]
        used = [data.shards for data in compress(self.train, self.is_used)]
        self.is_chat = any(shards.has_mask and shards.manifest for shards in used)
        self.has_mask = any(shards.has_mask for shards in used)
        check_same_vocabulary(self.train)

        # Prefer the tokenizer of chat data, since it has the template that the model will learn.
        known = min(self.train, key=lambda data: (not data.vocabulary, data.mask is None))
        self.vocabulary = known.vocabulary
        has_own = known.shards.manifest is not None and not known.shards.is_single_file
        if has_own or config.tokenizer or not config.vocab_size:
            self.tokenizer = _tokenizer_of(known)
        else:
            self.notes.append(
                f"no tokenizer: bits per byte and generation need {named('tokenizer')}"
            )

    @property
    def keys(self) -> list[str]:
        return numbered([data.fingerprint for data in self.train])

    def set_rows(self, rows: RowsConfig, legacy: Legacy) -> None:
        """Also open each source's val split, or else hold out its end."""
        super().set_rows(rows, legacy)
        uses_documents = rows.packing != "concat" or rows.document_mask
        for number, data in enumerate(self.train):
            if data.identity.doubt and uses_documents and not legacy.allows_doubtful_delimiter:
                raise ShardmillError(data.identity.doubt)
            val = data.other_split("val") if "val" in data.splits else None
            if val is None or val.num_tokens < 2:
                self.train[number], val = self._cut_tail(data, self.names[number], rows.seq_len)
            self.val.append(val)

    def longest_conversation(self) -> int:
        return max(map(longest_conversation, compress(self.train, self.is_used)))

    def left_out(self, seq_len: int) -> dict[int, LeftOut]:
        used = compress(enumerate(self.train), self.is_used)
        return {number: count_left_out(data, seq_len) for number, data in used}

    def find_val_copies(
        self, is_used: Sequence[bool], ranks: Ranks, stored: dict[str, Any]
    ) -> CopySearch | None:
        sources = list(map(SplitSource, self.names, self.train, self.val))
        return CopySearch(sources, is_used, ranks, stored)

    def val_text(self, source: int, size: int, copies: CopySearch | None) -> ValText:
        def is_copy(document: int) -> bool:
            return copies is not None and copies.is_copy(source, document)

        return sample_split(self.val[source], size, self.tokenizer, self.delimiter(source), is_copy)

    def checksums(self) -> list[str]:
        return list(map(_checksum, self.train))

    def refuse_held_out_sources(self) -> None:
        files = [data.path for data in self.train if data.shards.is_single_file]
        held_out = [path for path in files if split_by_name(os.path.basename(path)) != "train"]
        if 0 < len(held_out) < len(self.train):
            raise ShardmillError(
                f"{held_out[0]} is held-out data, by its name. Give its folder, or the pattern in "
                "quotes. To train on it, give each source a weight"
            )

    def check_files(self) -> list[DataFile]:
        used = list(compress(self.train, self.is_used))
        check_small_datasets(used)
        return unlisted_files(used)

    def require_targets(self) -> None:
        for data in compress(self.train, self.is_used):
            # The first token is never a target, since nothing comes before it.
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

    def _whole_size(self, source: int) -> int:
        return self.train[source].num_tokens

    def _measure_fill(self, source: int) -> float:
        loader = self._loader(self.train[source], seed=self._seed)
        return self.sizes[source] / loader.sources[0].padded_tokens

    def _train_loader(self, order: RowOrder, **options: Any) -> Loader:
        return self._loader(
            dict.fromkeys(self.train, 1.0),  # the schedule among the options has the weights
            order=order,
            mmap=self._storage.mmap,
            cache_dir=self._storage.cache_dir,
            cache_size=self._storage.cache_size,
            **options,
        )

    def _val_loader(self, source: int, **options: Any) -> Loader:
        return self._loader(self.val[source], mmap=False, world_size=1, **options)

    def _loader(self, sources: Any, **options: Any) -> Loader:
        loader = Loader(sources, **self._row_options, **options)
        loader.silence()  # the plan shows what the rows crop
        return loader

    def _cut_tail(self, data: Dataset, name: str, seq_len: int) -> tuple[Dataset, Dataset]:
        """Split a dataset into a part to train on, and its end to validate on."""
        total, row, fraction = data.num_tokens, seq_len + 1, self._config.val_fraction
        if total < 2 * row:
            raise ShardmillError(
                f"{name} has {total:,} tokens, too few for a row to train on and a row to validate "
                f"on: give more data, or {named('seq_len')} {max(total // 2 - 1, 1)} or less"
            )
        wanted = int(total * (fraction or VAL_FRACTION))
        if fraction is None:
            wanted = min(wanted, _LONGEST_TAIL)
        tail = min(max(wanted, row), total - row)
        if data.mask is not None and not self._legacy.cuts_val_anywhere:
            # The conversation that the cut falls in is held out whole.
            head = data.section(0, total - tail + 1).starts
            if len(head) > 1:
                tail = total - int(head.read(len(head) - 1, len(head))[0])
        self.notes.append(f"{name} has no val split: holding out its last {short(tail)} tokens")
        return data.section(0, total - tail), data.section(total - tail, total)


def _checksum(data: Dataset) -> str:
    """Join the checksums of the whole train split and of the val split, if there is one."""
    splits = [split for split in ("train", "val") if split in data.splits]
    return "-".join(_checksum_of_split(data.other_split(split))[:16] for split in splits)


def _checksum_of_split(data: Dataset) -> str:
    """Hash small shards with no manifest whole, since their fingerprint only samples them."""
    shards = data.shards if data.shards.is_unsplit else data.shards.only(data.split)
    unlisted = [shard for shard in shards.shards if not shard.record]
    if data.is_remote or not 0 < sum(shard.stat.size for shard in unlisted) <= _MOST_HASHED_BYTES:
        return data.fingerprint
    files = [file_checksum(shards.folder.path(shard.name)) for shard in unlisted]
    return xxhash.xxh3_64_hexdigest(" ".join([data.fingerprint, *files]).encode())


def _tokenizer_of(data: Dataset) -> Tokenizer:
    try:
        return data.tokenizer
    except ShardmillError as error:
        raise ShardmillError(
            f"{error}\nTo train without a tokenizer, give {named('vocab_size')}"
        ) from None
