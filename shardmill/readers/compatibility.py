"""Which inputs are still read as the first release read them, so that its work can carry on."""

import itertools
import re
from collections.abc import Iterable

from shardmill.errors import ShardmillError
from shardmill.io.files import InputFile
from shardmill.readers.content import FileRange
from shardmill.readers.formats import POINTER_SIZES, format_by_name
from shardmill.readers.options import ReadOptions
from shardmill.readers.reading import read_rows

_WEB_ARCHIVE = re.compile(r"\.(warc|wet|wat)(\.\w+)?$", re.I)


def reads_as_first_release(files: Iterable[InputFile], options: ReadOptions) -> bool:
    """Whether these files give the documents and batches that they gave then. False in doubt.

    It goes by names and sizes, and opens no file.
    """
    if options.chat or options.template is not None:  # a template printed NaN, which is now null
        return False
    return all(map(_is_unchanged, files))


def is_refused(files: Iterable[InputFile], options: ReadOptions) -> bool:
    """Whether the first local file is now refused, as one with a label beside token ids is."""
    local = (FileRange(0, file, file.size) for file in files if not file.is_remote)
    try:
        for whole_file in itertools.islice(local, 1):
            next(read_rows(whole_file, options, all_fields=False), None)
    except ShardmillError:
        return True
    return False


def _is_unchanged(file: InputFile) -> bool:
    name = format_by_name(file.path)
    if name in (None, "text"):  # pointers and web archives were taken for text
        return file.size not in POINTER_SIZES and not _WEB_ARCHIVE.search(file.path)
    return name != "csv" and not file.path.lower().endswith(".json")  # it may be pandas' table
