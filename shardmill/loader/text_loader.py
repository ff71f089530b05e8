"""Batches straight from text, tokenized as they are needed."""

from collections.abc import Mapping
from typing import Any

from shardmill.checks import as_choice, as_count, as_number
from shardmill.errors import ShardmillError
from shardmill.loader.base import BaseLoader
from shardmill.loader.mixing import parse_mix
from shardmill.loader.packing.packers import PACKINGS
from shardmill.loader.rows.text import TextSource
from shardmill.loader.settings import BatchShape, TextSettings
from shardmill.loader.state import saved_sources
from shardmill.readers import ReadOptions, list_inputs
from shardmill.readers.finding.listing import check_sources
from shardmill.readers.splits import ignore_splits_advice
from shardmill.tokenizer import Tokenizer


class TextLoader(BaseLoader):
    """The loader of `train --text`. It is like `Loader`, but reads any input that prep takes.

    Each rank has its own rows and its own state, so a state resumes only at the same world size.
    It holds out what prep does with the same `val_fraction`. A document's number in
    `batch.document` is how many documents this rank had read from that source before it.
    """

    sources: tuple[TextSource, ...]
    _settings: TextSettings

    def __init__(
        self,
        sources: Mapping[Any, float],
        tokenizer: Tokenizer,
        *,
        options: ReadOptions | None = None,
        split: str = "train",
        val_fraction: float | None = None,
        seq_len: int = 1024,
        batch_size: int = 64,
        seed: int = 0,
        packing: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        epochs: int | None = None,
        prefetch: int = 2,
        pin_memory: bool = False,
        position: bool = False,
        mix_schedule: Any = None,
        legacy_split: bool = False,
    ) -> None:
        given_packing = as_choice("packing", packing, (*PACKINGS, None))
        shape = BatchShape(seq_len, batch_size, rank, world_size)
        options = options or ReadOptions()
        if val_fraction is not None:
            val_fraction = as_number("val_fraction", val_fraction, allow_zero=True, below=1)
        settings = TextSettings(
            world_size=shape.world_size,
            rank=shape.rank,
            seq_len=shape.seq_len,
            packing=given_packing or ("best-fit" if options.chat else "concat"),
            seed=as_count("seed", seed, least=0),
            split=as_choice("split", split, ("train", "val")),
            val_fraction=val_fraction,
            legacy_split=legacy_split,
            vocabulary=tokenizer.fingerprint,
            delimiter=tokenizer.delimiter,
            reading=_options_to_save(options),
        )
        mix, schedule = parse_mix(sources, mix_schedule)
        _refuse_val_source([source.name for source in mix], options)
        row_sources = tuple(
            TextSource(it.name, list_inputs([it.location], options), tokenizer, options, settings)
            for it in mix
        )
        super().__init__(
            row_sources,
            schedule,
            settings,
            BatchShape(shape.seq_len, shape.local_rows),  # each rank plans only its own rows
            global_rows=shape.batch_size,
            given_packing=given_packing,
            epochs=epochs,
            prefetch=prefetch,
            read_ahead=0,
            pin_memory=pin_memory,
            position=position,
        )
        if shape.rank != 0:
            self.silence()
        elif split == "train":
            for source in row_sources:
                source.listing.say_left_out("val", "test")

    def saved_names(self, state: Any) -> list[str]:
        """Return the names that this loader's sources have in a saved state, even if they moved."""
        saved = saved_sources(state, self.sources)
        return [each.name for each in saved if any(map(each.is_of, self.sources))]

    def load_state_dict(self, state: Any) -> None:
        """Carry on from this rank's state, or from a list of the states of all ranks."""
        if isinstance(state, list):
            if len(state) != self._settings.world_size:
                raise ShardmillError(
                    f"streamed text resumes only at the same world size, which was {len(state)} "
                    f"and is now {self._settings.world_size}. To change it, train from shards"
                )
            state = state[self._settings.rank]
        super().load_state_dict(state)


def _options_to_save(options: ReadOptions) -> dict[str, Any]:
    """Return the reading options that must stay the same when a state is resumed.

    Defaults are left out, so that a state still resumes after a release adds an option. So are
    `on_error` and `ignore_splits`, so that a run which stopped at an error can go on with them.
    """
    usual = ReadOptions(on_error=options.on_error, ignore_splits=options.ignore_splits).to_dict()
    return {key: value for key, value in options.to_dict().items() if value != usual.get(key)}


def _refuse_val_source(names: list[str], options: ReadOptions) -> None:
    """Refuse to train on a source such as val.jsonl that is named beside train.jsonl."""
    splits = check_sources(names, options)
    if "val" in splits:
        raise ShardmillError(
            f"{names[splits.index('val')]} is validation data, by its name. Name its folder "
            f"to validate on it. {ignore_splits_advice()}"
        )
