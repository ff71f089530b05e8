"""Recipes: well-known datasets that prep knows by name."""

import os
import sysconfig
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardmill.console import short
from shardmill.errors import named
from shardmill.split_names import VAL_FRACTION

DEFAULT_VERSION = "10B"
STDLIB = "stdlib"  # as a recipe's source, it stands for `stdlib_paths()`

# Other people's packages; and tests, some of whose files are not UTF-8 on purpose.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class ValSplit(NamedTuple):
    """What is held out: a share of the documents, or else the first tokens."""

    fraction: float = 0.0
    tokens: int = 0
    is_first_shard: bool = False  # `tokens` is to be the shard size, as in llm.c

    def why_no_train(self, total: int) -> str:
        """Say that all `total` tokens would be held out, and how to avoid that."""
        fault = f"all {total:,} tokens would go to val, and none to train"
        smaller = short(10 ** max(len(str(total)) - 2, 0))  # from 1% to 10% of the total
        if self.is_first_shard:
            advice = f"Set {named('shard_size', smaller)}, or {named('val_tokens')}"
            return f"{fault}, since val is the first shard. {advice}"
        if self.tokens:
            return f"{fault}. Set a smaller {named('val_tokens')}, such as {smaller}"
        ignore_splits = named("ignore_splits", True)
        if self.fraction:
            return (
                f"{fault}. Set {named('val_fraction', 0)}, or cut text files into documents with "
                f"{named('separator')}. If the rows say that they are val, add {ignore_splits}"
            )
        return f"{fault}. Raise any {named('max_tokens')}, or add {ignore_splits}"


class Recipe(NamedTuple):
    """Where a dataset's files are, and how it is read, named and split."""

    name: str  # the names of the shards, and of the default folder, begin with this
    source: str = ""  # it has {version} if there are several. It is empty for the user's own data.
    val: ValSplit = ValSplit(fraction=VAL_FRACTION)
    read_options: Mapping[str, Any] = {}  # defaults for `ReadOptions`

    @property
    def has_versions(self) -> bool:
        return "{version}" in self.source


RECIPES = {
    "fineweb": Recipe(
        "fineweb",
        "hf://datasets/HuggingFaceFW/fineweb/sample/{version}T/*.parquet",
        ValSplit(is_first_shard=True),
    ),
    "fineweb-edu": Recipe(
        "edu_fineweb",
        "hf://datasets/HuggingFaceFW/fineweb-edu/sample/{version}T/*.parquet",
        ValSplit(is_first_shard=True),
    ),
    "tinystories": Recipe(
        "tinystories", "hf://datasets/roneneldan/TinyStories/data/train-*.parquet"
    ),
    "tinyshakespeare": Recipe(
        "tinyshakespeare",
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        ValSplit(tokens=32_768),
        {"separator": r"\n\n", "keep_separator": True, "plain_text": True},
    ),
    # It has so few documents that the usual 1% would be only a handful.
    "stdlib": Recipe("stdlib", STDLIB, ValSplit(fraction=0.05), {"plain_text": True}),
}


def stdlib_paths() -> Iterator[str]:
    """Yield the source files of Python's standard library, in a fixed order."""
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_THE_LIBRARY)
        for name in sorted(names):
            if name.endswith(".py") and os.path.isfile(path := os.path.join(folder, name)):
                yield path
