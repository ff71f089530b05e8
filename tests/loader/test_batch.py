"""A batch's sequences for variable-length attention, and its copies."""

import itertools
import pickle

import pytest
import torch

from shardmill import Loader, stream
from tests.loader.helpers import contents, dataset, numbered


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("data"), numbered([3, 40, 9, 1, 15] * 5))


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_the_sequences_are_the_documents_and_the_padding_of_each_row(data, packing):
    batches = list(Loader(data, seq_len=16, batch_size=9, packing=packing, epochs=1))
    assert batches[-1].row_id[-1] == -1  # an empty row
    for batch in batches:
        rows = batch.document.tolist()
        lengths = [len(list(run)) for row in rows for _, run in itertools.groupby(row)]
        assert batch.cu_seqlens.tolist() == [0, *itertools.accumulate(lengths)]
        assert batch.cu_seqlens.dtype == torch.int32
        assert batch.max_seqlen == max(lengths) and type(batch.max_seqlen) is int


def test_the_longest_sequence_may_be_padding():
    example = stream.Example(*torch.ones(2, 3, dtype=torch.int64).numpy())
    (batch,) = stream.collate([stream.Row([example], 8)], batch_size=1)
    assert (batch.cu_seqlens.tolist(), batch.max_seqlen) == ([0, 3, 8], 5)


def test_a_pickled_batch_has_its_fields_and_not_its_dataset(data):
    batch = next(Loader(data, seq_len=16, batch_size=4))
    sent = pickle.dumps(batch)
    assert str(data).encode() not in sent
    assert contents([pickle.loads(sent)]) == contents([batch])
