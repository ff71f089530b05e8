"""Data in which every token is different, so that a token tells where it came from."""

import functools
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.datasets import byte_tokenizer, make_dataset

DELIMITER = 4999
FIELDS = ("x", "y", "document", "source", "position")

tokenizer = functools.cache(byte_tokenizer)


def numbered(lengths, first=0):
    """Documents of these lengths, made of consecutive integers."""
    counter = itertools.count(first)
    return [list(itertools.islice(counter, length)) for length in lengths]


def dataset(folder, documents, **more):
    return make_dataset(folder, documents, tokenizer=tokenizer(DELIMITER + 1), **more)


def take(batches, count):
    return list(itertools.islice(batches, count))


def joined(batches, field):
    return torch.cat([getattr(batch, field) for batch in batches])


def contents(batches):
    """Everything that some batches hold, row by row, in a form that == compares."""
    return {field: joined(batches, field).tolist() for field in FIELDS} if batches else {}


def through_json(state):
    return json.loads(json.dumps(state))


def runs(batches):
    """(source, document, x, y) for each run of tokens from one document."""
    for row in zip(*(joined(batches, field).numpy() for field in FIELDS), strict=True):
        x, y, document, source, position = row
        for start, stop in itertools.pairwise([*np.flatnonzero(position == 0), len(x)]):
            if document[start] >= 0:
                yield source[start], document[start], x[start:stop].tolist(), y[start:stop].tolist()


def write_parquet(path, row_group_size=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def conversation(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
