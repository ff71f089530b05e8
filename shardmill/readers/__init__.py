"""From a SOURCE on the command line to batches of documents.

`find_inputs` lists the files, `plan_pieces` cuts them into units of work, and `read_documents`
reads one unit, in whichever process it was sent to.
"""

from shardmill.io.files import FileRange, InputFile, without_secrets
from shardmill.io.hub import hub_inputs
from shardmill.readers.documents import Documents
from shardmill.readers.options import ReadOptions
from shardmill.readers.reading import plan_pieces, read_documents, read_records
from shardmill.readers.sources import find_inputs

__all__ = [
    "Documents",
    "FileRange",
    "InputFile",
    "ReadOptions",
    "find_inputs",
    "hub_inputs",
    "plan_pieces",
    "read_documents",
    "read_records",
    "without_secrets",
]
