"""Text that is tokenized while training, as the data of a run."""

import glob
import os
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.loader.packing.conversations import LeftOut
from shardmill.loader.state import has_legacy_split, saved_sources
from shardmill.model.hf.files import is_run
from shardmill.readers import ReadOptions
from shardmill.text.encoder import DocumentEncoder
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.training.checkpoint.init_weights import run_tokenizer, tokenizer_name
from shardmill.training.checkpoint.state import DataPosition, Legacy
from shardmill.training.config.mix import numbered
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import RowsConfig, TextConfig
from shardmill.training.data.corpus import Corpus, RowOrder
from shardmill.training.data.text_copies import ValRowScreen
from shardmill.training.data.text_sample import TextSample
from shardmill.training.data.val_copies import CopySearch
from shardmill.training.data.val_text import ValText
from shardmill.urls import without_secrets


class TextCorpus(Corpus):
    tokenizer: Tokenizer
    has_exact_sizes = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._reading = ReadOptions.from_options(settings.section(TextConfig))
        self._val_fraction = self._config.val_fraction
        self._keeps_val_copies = settings.keep_val_copies
        self._legacy_split = False
        self.is_chat = self.has_mask = self._reading.chat

        # An address may have a password or a signed query. That is used, but never stored or shown.
        self._addresses = [absolute(source.location) for source in settings.sources]
        self.identities = self.locations = list(map(without_secrets, self._addresses))
        if len(set(self.locations)) < len(self.locations):
            raise ShardmillError(
                f"{named('text')} names a source twice: give it once, with the sum of its weights"
            )

        name = self._config.tokenizer or tokenizer_name(settings.init or "gpt2")
        if is_run(name):
            run_tokenizer(Path(name))  # which checks it
        self.tokenizer = load_tokenizer(
            name, delimiter=self._config.delimiter, allow_lossy=self._config.allow_lossy
        )
        self.vocabulary = self.tokenizer.fingerprint

    @property
    def keys(self) -> list[str]:
        return numbered(self.locations)

    def begin(self, saved: DataPosition | None) -> None:
        """Split and delimit as prep does, unless the run began with the earlier rules."""
        self._legacy_split = saved is not None and has_legacy_split(saved.first_loader)
        if saved and self._keeps_val_copies is None:  # this was opened before its run was found
            self._keeps_val_copies = saved.settings.keep_val_copies
        if not self._legacy_split:
            self.tokenizer = DocumentEncoder.for_shards(
                self.tokenizer,
                chat=self.is_chat,
                template_file=None,
                is_delimiter_given=self._config.delimiter is not None,
            ).tokenizer

    def set_rows(self, rows: RowsConfig, legacy: Legacy) -> None:
        super().set_rows(rows, legacy)
        for address in self._addresses:  # find a wrong name before anything is written
            self._loader([address], split="val").close()

    def longest_conversation(self) -> int:
        return max(each.longest_conversation for each in compress(self._samples, self.is_used))

    def left_out(self, seq_len: int) -> dict[int, LeftOut]:
        used = compress(enumerate(self._samples), self.is_used)
        return {number: sample.left_out(seq_len) for number, sample in used}

    def require_targets(self) -> None:
        if not self.is_chat:
            return
        for number, location in compress(enumerate(self.locations), self.is_used):
            loader = self._loader([self._addresses[number]])
            loader.continue_conversations()
            if not any(mask.any() for _, mask in loader.sources[0].each_document()):
                raise ShardmillError(
                    f"{location} has no target to train on: give conversations that have a reply"
                )

    def val_text(self, source: int, size: int, copies: CopySearch | None) -> ValText:
        text = ValText(self.tokenizer, self.tokenizer.delimiter)
        with self.val_loader(source) as loader:
            rows = loader.sources[0]
            if self._keeps_val_copies or self._legacy_split:
                text.add(rows.each_document(), size)
            else:
                screen = ValRowScreen(
                    self.names[source], rows.listing, self._reading, self._val_fraction
                )
                text.add(rows.each_document(screen), size)
                text.copies = screen.copies
        return text

    def checksums(self) -> list[str]:
        states = [self.val_loader(number).state_dict() for number in range(len(self.locations))]
        return [source_checksum(state["sources"][0]) for state in states]

    def moved_keys(self, saved: DataPosition) -> dict[str, str]:
        """Text is known by its location, so match each new location by its contents."""
        try:
            state = saved.first_loader
            before = [source.name for source in saved_sources(state)]
        except (LookupError, ShardmillError):  # the loader will say that its state is damaged
            return {}
        gone, moves = [name for name in before if name not in self.locations], {}
        for address, location in zip(self._addresses, self.locations, strict=True):
            if gone and location not in before:
                with self._loader([address], split="val") as loader:
                    if names := [name for name in loader.saved_names(state) if name in gone]:
                        moves[names[0]] = location
                        gone.remove(names[0])
        return dict(zip(numbered(list(moves)), numbered(list(moves.values())), strict=True))

    @cached_property
    def _samples(self) -> list[TextSample]:
        return [
            TextSample(
                address, self.tokenizer, self._reading, self._val_fraction, self._legacy_split
            )
            for address in self._addresses
        ]

    def _whole_size(self, source: int) -> int:
        return self._samples[source].tokens

    def _train_loader(self, order: RowOrder, **options: Any) -> Any:
        return self._loader(self._addresses, **options)

    def _val_loader(self, source: int, **options: Any) -> Any:
        return self._loader([self._addresses[source]], split="val", **options)

    def _loader(self, addresses: list[str], **options: Any) -> Any:
        from shardmill.loader.text_loader import TextLoader

        return TextLoader(
            dict.fromkeys(addresses, 1.0),  # a schedule among the options has the weights
            self.tokenizer,
            options=self._reading,
            val_fraction=self._val_fraction,
            legacy_split=self._legacy_split,
            **self._row_options,
            **options,
        )


def source_checksum(saved: dict[str, Any]) -> str:
    """Return what identifies a source in a loader's state: its checksum, or its fingerprint."""
    return saved.get("checksum") or saved["fingerprint"]


def absolute(location: str) -> str:
    """Make a local path or pattern absolute. Leave a URL or a Hub name as it is."""
    is_local = os.path.exists(location) or any(glob.iglob(location, recursive=True))
    return os.path.abspath(location) if is_local else location
