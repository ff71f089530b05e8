"""Reads the documents in the files that a user names. That takes three calls:

1. `list_inputs` finds the files, and says which of them are held out (finding/, splits.py).
2. `plan_ranges` cuts the files into *ranges*, which workers can read independently.
3. `read_documents` reads one `FileRange`, in whichever process it was sent to.

To read a range, content.py decompresses and decodes its bytes, a module of formats/ parses them
into *rows*, and fields/ takes the text out of each row. A row with named fields is a *record*.
A row that gives no document becomes a `Skip` with a reason, so that every row is counted.
"""

from shardmill.readers.compression import COMPRESSED_SUFFIXES
from shardmill.readers.content import FileRange
from shardmill.readers.fields.conversations import canonical_conversation
from shardmill.readers.finding.listing import Listing, find_inputs, list_inputs
from shardmill.readers.finding.locations import names_hub_subset
from shardmill.readers.options import ReadOptions
from shardmill.readers.reading import (
    bad_row_error,
    out_of_memory_error,
    plan_ranges,
    read_documents,
    read_records,
)
from shardmill.readers.rows import DocumentBatch
from shardmill.readers.splits import are_validation
from shardmill.storage.files import InputFile

__all__ = [
    "COMPRESSED_SUFFIXES",
    "DocumentBatch",
    "FileRange",
    "InputFile",
    "Listing",
    "ReadOptions",
    "are_validation",
    "bad_row_error",
    "canonical_conversation",
    "find_inputs",
    "list_inputs",
    "names_hub_subset",
    "out_of_memory_error",
    "plan_ranges",
    "read_documents",
    "read_records",
]
