"""Batches straight from text, tokenized as they are needed."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.loader.mix import normalise
from shardmill.loader.plan import Shape, check_packing, whole_number
from shardmill.loader.resumable import Resumable
from shardmill.loader.text_source import TextSettings, TextSource
from shardmill.readers import ReadOptions, without_secrets
from shardmill.tokenizer import Tokenizer


class TextLoader(Resumable):
    """Like `Loader`, over any sources that prep reads, each with its share of the tokens.

    Each rank has rows and a state of its own, so a state resumes only at the same world size.
    `batch.document` counts the documents that this rank has read from that source.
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
        packing: str = "concat",
        rank: int = 0,
        world_size: int = 1,
        epochs: int | None = None,
        prefetch: int = 2,
        pin_memory: bool = False,
        position: bool = False,
    ) -> None:
        check_packing(packing)
        if split not in ("train", "val"):
            raise ShardmillError(f"text has the splits 'train' and 'val', not {split!r}")
        if not 0 <= val_fraction < 1:
            raise ShardmillError(f"val_fraction is {val_fraction}: give 0 or more, and below 1")
        shape, options = Shape(seq_len, batch_size, rank, world_size), options or ReadOptions()
        seed = whole_number("seed", seed, 0)
        common = TextSettings(tokenizer, options, split, val_fraction, packing, seed, shape)
        locations = [os.fspath(source) for source in sources]
        names = [without_secrets(location) for location in locations]
        weights = normalise(zip(names, sources.values(), strict=True))
        opened = [
            TextSource(name, location, weight, common)
            for name, location, weight in zip(names, locations, weights, strict=True)
        ]
        settings = {
            "world_size": shape.world_size,
            "rank": shape.rank,
            "seq_len": shape.seq_len,
            "packing": packing,
            "seed": seed,
            "split": split,
            "val_fraction": val_fraction,
            "vocabulary": tokenizer.fingerprint,
            "delimiter": tokenizer.delimiter,
            "reading": _choices(options),
        }
        own_rows = Shape(shape.seq_len, shape.rows)
        super().__init__(opened, own_rows, settings, epochs, prefetch, pin_memory, position)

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


def _choices(options: ReadOptions) -> dict[str, Any]:
    """The options that differ from the default, so that a state outlives a new one.

    on_error is left out, so that a run which a bad row stopped can go on without that row.
    """
    usual = asdict(ReadOptions(on_error=options.on_error))
    return {name: value for name, value in asdict(options).items() if value != usual[name]}
