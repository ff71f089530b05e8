"""Text that is tokenized while training, as the data of a run."""

import glob
import os
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.loader.packing.conversations import LeftOut
from shardmill.loader.state import saved_sources
from shardmill.model.hf.files import is_run
from shardmill.readers import ReadOptions, without_secrets
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.training.checkpoint.init_weights import run_tokenizer, tokenizer_name
from shardmill.training.config.mix_history import numbered
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import TEXT_OPTIONS, VAL_FRACTION, Corpus, RowsOfStep
from shardmill.training.data.text_sample import TextSample
from shardmill.training.data.val_text import ValText


class TextCorpus(Corpus):
    tokenizer: Tokenizer
    has_exact_sizes = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.curriculum == "lfr" or settings.epochs:
            raise ShardmillError(
                f"{named('curriculum')} and {named('epochs')} need shards: run `shardmill prep`"
            )
        self.is_chat = self.has_mask = bool(settings.chat)
        # A password or a signed query is used, but never stored or shown.
        self._addresses = [os.path.abspath(at) if _is_local(at) else at for at in self._paths]
        self.identities = self.locations = list(map(without_secrets, self._addresses))
        if len(set(self.locations)) < len(self.locations):
            raise ShardmillError(
                f"{named('text')} names a source twice: give it once, with both weights"
            )
        spec = settings.tokenizer or tokenizer_name(settings.init or "gpt2")
        if is_run(spec):
            run_tokenizer(Path(spec))
        self.tokenizer = load_tokenizer(
            spec, delimiter=settings.delimiter, allow_lossy=bool(settings.allow_lossy)
        )
        self.vocabulary = self.tokenizer.fingerprint
        options = {name: value for name, value in settings.given().items() if name in TEXT_OPTIONS}
        self._options = ReadOptions(**options)
        self._val_fraction = settings.val_fraction or VAL_FRACTION

    @cached_property
    def _samples(self) -> list[TextSample]:
        more = self.tokenizer, self._options, self._val_fraction
        return [TextSample(address, *more) for address in self._addresses]

    def whole_size(self, source: int) -> int:
        return self._samples[source].tokens

    def longest_conversation(self) -> int:
        return max(each.longest_conversation for each in compress(self._samples, self.is_used))

    def left_out(self, seq_len: int) -> dict[int, LeftOut]:
        used = compress(enumerate(self._samples), self.is_used)
        return {number: sample.left_out(seq_len) for number, sample in used}

    def prepare(self, first_version: int) -> None:
        super().prepare(first_version)
        for number in range(len(self.locations)):  # find a wrong name before anything is written
            self._loader(number, None).close()

    def val_text(self, source: int, size: int) -> ValText:
        text = ValText(self.tokenizer, self.tokenizer.delimiter)
        with self.val_loader(source) as loader:
            text.add(loader.sources[0].each_document(), size)
        return text

    def checksums(self) -> list[str]:
        states = [self.val_loader(number).state_dict() for number in range(len(self.locations))]
        return [source_checksum(state["sources"][0]) for state in states]

    def moved_keys(self, loader_state: Any) -> dict[str, str]:
        try:
            first = loader_state[0] if isinstance(loader_state, list) else loader_state
            saved = [source.name for source in saved_sources(first)]
        except (LookupError, ShardmillError):  # the loader will say that its state is damaged
            return {}
        gone, moves = [name for name in saved if name not in self.locations], {}
        for number, location in enumerate(self.locations):
            if gone and location not in saved:
                with self._loader(number, None) as loader:
                    if names := [name for name in loader.saved_names(first) if name in gone]:
                        moves[names[0]] = location
                        gone.remove(names[0])
        return dict(zip(numbered(list(moves)), numbered(list(moves.values())), strict=True))

    def require_targets(self) -> None:
        for number, name in enumerate(self.locations):
            if not self.settings.chat or not self.is_used[number]:
                continue
            loader = self._loader(number, None, split="train")
            loader.continue_conversations()
            if not any(mask.any() for _, mask in loader.sources[0].each_document()):
                raise ShardmillError(
                    f"{name} has no target to train on: give conversations that have a reply"
                )

    def _loader(self, val_of: int | None, order: RowsOfStep, **more: Any) -> Any:
        from shardmill.loader.text_loader import TextLoader

        sources = dict(zip(self._addresses, self.weights, strict=True))
        if val_of is not None:
            sources, more = {self._addresses[val_of]: 1.0}, {"split": "val"} | more
        more = self._row_options | more | {"options": self._options}
        return TextLoader(sources, self.tokenizer, val_fraction=self._val_fraction, **more)


def source_checksum(saved: dict[str, Any]) -> str:
    """Return what identifies a source in a loader's state: its checksum, or its fingerprint."""
    return saved.get("checksum") or saved["fingerprint"]


def _is_local(source: str) -> bool:
    return os.path.exists(source) or next(glob.iglob(source, recursive=True), None) is not None
