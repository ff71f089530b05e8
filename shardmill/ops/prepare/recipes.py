"""Well-known datasets by name."""

import os
import sysconfig
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from shardmill.console import short
from shardmill.errors import named

if TYPE_CHECKING:
    from shardmill.readers import Listing, ReadOptions

# Other people's packages, and tests, which hold files that are not UTF-8 on purpose.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class PathList(list[str]):
    """A command's sources: paths, or a recipe's name, and never texts whatever they look like."""


class ValSplit(NamedTuple):
    """What is held out: a share of the documents, or else the first tokens."""

    fraction: float = 0.0
    tokens: int = 0
    is_first_shard: bool = False

    def no_train_advice(self, total: int) -> str:
        fault = f"all {total:,} tokens would go to val, and none to train"
        if not self.tokens:
            if not self.fraction:
                return (
                    f"{fault}. Raise any {named('max_tokens')}, or add "
                    f"{named('ignore_splits', True)}"
                )
            return (
                f"{fault}. Set {named('val_fraction', 0)}, or cut text files into documents with "
                f"{named('separator')}. If the rows say that they are val, add "
                f"{named('ignore_splits', True)}"
            )
        smaller = short(10 ** max(len(str(total)) - 2, 0))
        if self.is_first_shard:
            advice = f"Set {named('shard_size', smaller)}, or {named('val_tokens')}"
            return f"{fault}, since val is the first shard. {advice}"
        return f"{fault}. Set a smaller {named('val_tokens')}, such as {smaller}"


class Recipe(NamedTuple):
    """Where a dataset's files are, and how it is read, named and split."""

    name: str  # how the names of the shards, and of the default folder, begin
    source: str = ""  # with {version} where there are several
    val: ValSplit = ValSplit(0.01)
    options: Mapping[str, Any] = {}  # for the readers

    @property
    def has_versions(self) -> bool:
        return "{version}" in self.source

    def listing(self, version: str, options: "ReadOptions") -> "Listing":
        from shardmill.readers import InputFile, Listing, list_inputs  # --help needs no NumPy

        if self.source != "stdlib":
            return list_inputs([self.source.format(version=version)], options)
        files = []
        for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
            subfolders[:] = sorted(set(subfolders) - _NOT_THE_LIBRARY)
            for name in sorted(names):
                if name.endswith(".py") and os.path.isfile(path := os.path.join(folder, name)):
                    status = os.stat(path)
                    files.append(InputFile(path, status.st_size, str(status.st_mtime_ns)))
        return Listing(files)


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
    # With so few documents, one in a hundred would be a handful.
    "stdlib": Recipe("stdlib", "stdlib", ValSplit(0.05), {"plain_text": True}),
}
