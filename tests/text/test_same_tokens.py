"""prep, `train --text` and `shardmill.stream` turn the same input into the same documents."""

import pytest

import shardmill
from shardmill import Loader, stream
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import ReadOptions
from tests.loader.helpers import conversation, runs, tokenizer, write_jsonl

ROWS = {"seq_len": 256, "batch_size": 8, "packing": "best-fit", "epochs": 1}


def documents(batches):
    """The inputs and the targets of each document, whatever their order."""
    return sorted((x, y) for _, _, x, y in runs(list(batches)))


@pytest.mark.parametrize("chat", [False, True])
def test_all_three_give_the_same_tokens_masks_and_splits(tmp_path, chat):
    field = "messages" if chat else "text"
    items = [conversation(f"{n}?", f"é{n}.") if chat else f"é {n}" for n in range(60)]
    path = write_jsonl(tmp_path / "a.jsonl", [{field: item} for item in items])
    shards = tmp_path / "shards"
    shardmill.prepare(path, shards, tokenizer(), chat=chat, val_fraction=0.3, workers=1)

    prepared = []
    for split in ("train", "val"):
        expected = documents(Loader(shards, split=split, **ROWS))
        reading = {"options": ReadOptions(chat=chat), "split": split, "val_fraction": 0.3}
        assert documents(TextLoader({path: 1}, tokenizer(), **reading, **ROWS)) == expected != []
        prepared += expected

    rows = stream.pack(stream.shift(stream.tokenize(items, tokenizer())), 256, "best-fit")
    assert documents(stream.collate(rows, 8)) == sorted(prepared)
    assert len(prepared) == len(items)
