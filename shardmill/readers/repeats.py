"""Files that would go into the data twice, or that were meant to stay out of it."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from shardmill.io.console import plural, say
from shardmill.io.files import InputFile
from shardmill.readers.content import COMPRESSED_SUFFIXES
from shardmill.readers.formats import format_by_name

_NAMES_SHOWN = 5
_HELD_OUT = re.compile(
    r"(?<![a-z])(val|valid|validation|dev|eval|test|(held|hold)[-_]?out)(?![a-z])"
)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")


def without_repeats(files: Sequence[InputFile]) -> list[InputFile]:
    """Each file once, however often it is named or linked to, where it first stands."""
    unique: dict[Hashable, InputFile] = {}
    for file in files:
        first = unique.setdefault(key := _identity(file), file)
        if format_by_name(file.path) and not format_by_name(first.path):
            unique[key] = file  # the name that tells the format
    if repeats := len(files) - len(unique):
        say(f"left out {plural(repeats, 'repeat')} of files named or linked to more than once")
    return list(unique.values())


def remark_on(files: Sequence[InputFile]) -> None:
    """Say what the names suggest. Only the user knows, so all the files are still read."""
    shared = os.path.commonprefix([file.path for file in files])  # noqa: RUF071  # some are URLs
    root = shared[: shared.rfind("/") + 1]
    place = f"in {root}, " if root else ""
    names = [file.path.removeprefix(root) for file in files]
    forms: dict[str, list[str]] = defaultdict(list)
    for name in names:
        forms[_without_form(name)].append(name)
    if twins := [" and ".join(group) for group in forms.values() if len(group) > 1]:
        say(
            f"{place}{listed(twins)} may hold the same documents, which are then read twice. "
            "To read only one form, give its name or a glob as the source"
        )
    # Among pages and source code, `test` is an ordinary word.
    has_train = any(_TRAIN.search(name.lower()) and format_by_name(name) for name in names)
    held_out = [
        name
        for name in names
        if _HELD_OUT.search(name.lower()) and (has_train or _holds_records(name))
    ]
    if held_out and (others := set(names).difference(held_out)):
        say(
            f"{place}{listed(held_out)} may be held-out data, but will go into train like the "
            f"rest. To leave that out, give only the other files as sources, such as {min(others)}"
        )


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {plural(more, 'other')}" if more > 0 else "")


def _identity(file: InputFile) -> Hashable:
    if file.is_remote:
        return file.address
    status = os.stat(file.path)
    if not status.st_ino:  # some mounted file systems number no files
        return os.path.realpath(file.path)
    return status.st_dev, status.st_ino, file.size, file.version


def _holds_records(name: str) -> bool:
    return format_by_name(name) not in (None, "text")


def _without_form(name: str) -> str:
    """What x.jsonl, x.jsonl.gz and x.parquet have in common."""
    stem, suffix = posixpath.splitext(name)
    name = stem if suffix.lower() in COMPRESSED_SUFFIXES else name
    return posixpath.splitext(name)[0] if _holds_records(name) else name
