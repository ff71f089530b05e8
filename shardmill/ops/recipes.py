"""Well-known datasets by name."""

import os
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.readers import InputFile

FINEWEB_VERSIONS = ("10B", "100B", "350B")

_TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
# Other people's packages, and tests, which hold files that are not UTF-8 on purpose.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class PathList(list[str]):
    """A command's sources: paths, or a recipe's name, and never texts whatever they look like."""


@dataclass(frozen=True)
class Recipe:
    """Where a dataset's files are, and how it is read, named and split."""

    folder: str  # how the default output folder begins, with {version} where there are several
    name: str  # how the shards' names begin
    files: Callable[[str], list["InputFile"]]  # given the version
    options: dict[str, Any] = field(default_factory=dict)  # for the readers
    val_fraction: float | None = None
    val_tokens: int | None = None
    val_is_first_shard: bool = False


def _fineweb(repo: str) -> Callable[[str], list["InputFile"]]:
    return lambda version: _on_hub(repo, f"sample/{version}T/*.parquet")


def _on_hub(repo: str, pattern: str) -> list["InputFile"]:
    from shardmill.readers import hub_inputs

    return hub_inputs(repo, pattern)


def _at(source: str) -> list["InputFile"]:
    from shardmill.readers import find_inputs

    return find_inputs([source])


def _standard_library() -> list["InputFile"]:
    from shardmill.readers import InputFile

    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_THE_LIBRARY)
        for name in sorted(names):
            if name.endswith(".py") and os.path.isfile(path := os.path.join(folder, name)):
                status = os.stat(path)
                files.append(InputFile(path, status.st_size, str(status.st_mtime_ns)))
    return files


RECIPES = {
    "fineweb": Recipe(
        "fineweb{version}", "fineweb", _fineweb("HuggingFaceFW/fineweb"), val_is_first_shard=True
    ),
    "fineweb-edu": Recipe(
        "edu_fineweb{version}",
        "edu_fineweb",
        _fineweb("HuggingFaceFW/fineweb-edu"),
        val_is_first_shard=True,
    ),
    "tinystories": Recipe(
        "tinystories",
        "tinystories",
        lambda _: _on_hub("roneneldan/TinyStories", "data/train-*.parquet"),
    ),
    "tinyshakespeare": Recipe(
        "tinyshakespeare",
        "tinyshakespeare",
        lambda _: _at(_TINY_SHAKESPEARE),
        {"separator": r"\n\n", "keep_separator": True, "plain_text": True},
        val_tokens=32_768,
    ),
    # With so few documents, one in a hundred would be a handful.
    "stdlib": Recipe(
        "stdlib", "stdlib", lambda _: _standard_library(), {"plain_text": True}, val_fraction=0.05
    ),
}
