"""From the sources that a user names to batches of documents.

`list_inputs` lists the files and says which are held out. `plan_ranges` cuts them into units of
work, and `read_documents` reads one `FileRange`, in whichever process it was sent to. On the way,
content.py undoes compression and encoding, a module of formats/ parses rows, and fields.py takes
the text from each.
"""

from shardmill.readers.content import COMPRESSED_SUFFIXES, FileRange
from shardmill.readers.fields.selector import canonical_conversation
from shardmill.readers.finding.listing import Listing, find_inputs, list_inputs
from shardmill.readers.finding.locations import hub_inputs, names_hub_subset, split_weight
from shardmill.readers.options import ReadOptions, unescape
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
from shardmill.urls import without_secrets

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
    "hub_inputs",
    "list_inputs",
    "names_hub_subset",
    "out_of_memory_error",
    "plan_ranges",
    "read_documents",
    "read_records",
    "split_weight",
    "unescape",
    "without_secrets",
]
