"""What the tests of the readers share."""

import json
import pickle
import random
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import Spelling, call_spelling
from shardmill.readers import ReadOptions, list_inputs, plan_ranges, read_documents

# What a reader is most likely to alter: line ends, edges, quotes, escapes, and rare characters.
TEXTS = [
    "A plain one.",
    "Windows\r\nUnix\nMac\rend\n",
    '  "quoted", with; every\tdelimiter | and a \\n backslash ',
    "naïve 日本語 😀 \u2028 \x85 \x0c \ufeff",
    "null",
    "007",
    '{"text": "not a record"}',
    "<|endoftext|>",
]


@dataclass
class Result:
    texts: list = field(default_factory=list)
    rows: list = field(default_factory=list)  # of each text, from 1 in its file
    skipped: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    repaired: int = 0
    ranges: int = 0


@call_spelling(Spelling(as_flags=True))
def read(*sources, range_bytes=16 << 20, **options):
    """Read as a command's job does: each range is pickled, and errors name flags."""
    options, result, used = ReadOptions(**options), Result(), Counter()
    for file_range in plan_ranges(list_inputs(sources, options).files, options, range_bytes):
        result.ranges += 1
        first = used[file_range.input] + 1
        for batch in read_documents(pickle.loads(pickle.dumps(file_range)), options):
            result.texts += batch.texts
            result.rows += (batch.rows + first).tolist()
            result.skipped.update(batch.skipped)
            result.problems += [(row + first, problem) for row, problem in batch.problems]
            result.repaired += batch.repaired
            used[file_range.input] += batch.row_span
            if batch.utf8:
                data, offsets = batch.utf8
                assert bytes(data) == "".join(batch.texts).encode()
                assert offsets[0] == 0 and len(offsets) == len(batch.texts) + 1
    return result


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def jsonl(texts, field="text"):
    return lines({"id": n, field: text} for n, text in enumerate(texts))


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(columns, **settings):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **settings)
    return sink.getvalue().to_pybytes()


def arrow(columns, new=pa.ipc.new_stream, rows=3):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue().to_pybytes()


def noise(count, size=1000, seed=0):
    """Texts that hardly compress, so that a file's size follows from their number."""
    rng = random.Random(seed)
    return [rng.randbytes(size // 2).hex() for _ in range(count)]
