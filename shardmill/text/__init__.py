"""From a SOURCE on the command line to batches of documents.

`find_inputs` lists the files, `plan_pieces` cuts them into units of work, and `read_documents`
reads one unit, in whichever process it was sent to.
"""

from shardmill.text.documents import Documents
from shardmill.text.files import InputFile, Piece, without_secrets
from shardmill.text.hub import hub_inputs
from shardmill.text.options import ReadOptions
from shardmill.text.reading import plan_pieces, read_documents, read_records
from shardmill.text.sources import find_inputs

__all__ = [
    "Documents",
    "InputFile",
    "Piece",
    "ReadOptions",
    "find_inputs",
    "hub_inputs",
    "plan_pieces",
    "read_documents",
    "read_records",
    "without_secrets",
]
