"""Batches straight from text, tokenized as they are needed."""

import os
from collections.abc import Mapping
from typing import Any, cast

from shardmill.errors import SettingError, ShardmillError
from shardmill.loader.base import BaseLoader
from shardmill.loader.packing.packers import check_packing
from shardmill.loader.reading import BatchShape, check_int
from shardmill.loader.rows.text import TextSource
from shardmill.loader.schedule import schedule_for
from shardmill.loader.state import saved_sources
from shardmill.readers import ReadOptions, list_inputs, without_secrets
from shardmill.readers.finding.listing import check_sources
from shardmill.readers.splits import ignore_splits_advice
from shardmill.tokenizer import Tokenizer


class TextLoader(BaseLoader):
    """Like `Loader`, over any sources that prep reads, each with its share of the tokens.

    Each rank has rows and a state of its own, so a state resumes only at the same world size.
    A source's val files are its val split. Without any, val is the rows that say so, and
    `val_fraction` of the others. `batch.document` counts the documents that this rank has read
    from that source.
    """

    _KIND = "TextLoader"

    def __init__(
        self,
        sources: Mapping[Any, float],
        tokenizer: Tokenizer,
        *,
        options: ReadOptions | None = None,
        split: str = "train",
        val_fraction: float = 0.01,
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
    ) -> None:
        check_packing(packing)
        if split not in ("train", "val"):
            raise SettingError(f"text has the splits 'train' and 'val', not {split!r}")
        if not 0 <= val_fraction < 1:
            raise SettingError(f"val_fraction is {val_fraction}: give 0 or more, and below 1")
        shape = BatchShape(seq_len, batch_size, rank, world_size)
        seq_len, rank, world_size = shape.seq_len, shape.rank, shape.world_size
        seed, options = check_int("seed", seed, 0), options or ReadOptions()
        names = [without_secrets(os.fspath(source)) for source in sources]
        if "val" in (held_out := check_sources(names, options)):
            raise ShardmillError(
                f"{names[held_out.index('val')]} is validation data, by its name. Name its folder "
                f"to validate on it. {ignore_splits_advice()}"
            )
        schedule = schedule_for(sources, names, mix_schedule)
        given, packing = packing, packing or ("best-fit" if options.chat else "concat")
        common = tokenizer, options, split, val_fraction, packing, seq_len, seed, rank, world_size
        quiet = rank != 0
        opened = tuple(
            TextSource(name, list_inputs([at], options), *common, False, quiet)
            for name, at in zip(names, sources, strict=True)
        )
        for source in opened if split == "train" and rank == 0 else ():
            source.listing.say_left_out("val", "test")
        # Only the options that differ from the default, so that a state outlives a new one. Never
        # on_error or ignore_splits, so that a run which has stopped can go on with them.
        usual = ReadOptions(
            on_error=options.on_error, ignore_splits=options.ignore_splits
        ).to_dict()
        settings = {
            "world_size": world_size,
            "rank": rank,
            "seq_len": seq_len,
            "packing": packing,
            "continue_conversations": False,
            "seed": seed,
            "split": split,
            "val_fraction": val_fraction,
            "vocabulary": tokenizer.fingerprint,
            "delimiter": tokenizer.delimiter,
            "reading": {k: v for k, v in options.to_dict().items() if v != usual.get(k)},
        }
        local = BatchShape(seq_len, shape.local_rows)
        more, rows = (epochs, prefetch, pin_memory, position), shape.batch_size
        super().__init__(
            opened, schedule, local, settings, *more, step_rows=rows, given_packing=given
        )

    @property
    def sources(self) -> tuple[TextSource, ...]:
        return cast(tuple[TextSource, ...], self._sources)

    def saved_names(self, state: Any) -> list[str]:
        """Return the names that this loader's sources have in a saved state, even if they moved."""
        saved = saved_sources(state)
        return [it.name for it in saved if any(s.matches(it.to_json()) for s in self._sources)]

    def load_state_dict(self, state: Any) -> None:
        """Carry on from this rank's state, or from a list of the states of all ranks."""
        if isinstance(state, list):
            if len(state) != self._settings["world_size"]:
                raise ShardmillError(
                    f"streamed text resumes only at the same world size, which was {len(state)} "
                    f"and is now {self._settings['world_size']}. To change it, train from shards"
                )
            state = state[self._settings["rank"]]
        super().load_state_dict(state)
