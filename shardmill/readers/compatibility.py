"""Which inputs are still read as the first release read them, so that its work can carry on."""

import re
from collections.abc import Iterable

from shardmill.io.files import InputFile
from shardmill.readers.formats import POINTER_SIZES, format_by_name
from shardmill.readers.options import ReadOptions

_WEB_ARCHIVE = re.compile(r"\.(warc|wet|wat)(\.\w+)?$", re.I)


def reads_as_first_release(files: Iterable[InputFile], options: ReadOptions) -> bool:
    """Whether these files give the documents and batches that they gave then. False in doubt.

    It goes by names and sizes, and opens no file.
    """
    if options.chat or options.template is not None:  # a template printed NaN, which is now null
        return False
    return all(map(_is_unchanged, files))


def _is_unchanged(file: InputFile) -> bool:
    name = format_by_name(file.path)
    if name in (None, "text"):  # pointers and web archives were taken for text
        return file.size not in POINTER_SIZES and not _WEB_ARCHIVE.search(file.path)
    return name != "csv" and not file.path.lower().endswith(".json")  # it may be pandas' table
