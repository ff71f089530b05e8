"""States that release 0.1 saved still lead to the rows that followed them then.

So these pin the shuffle, the blocks, the packer, the mixer and the buffers of streamed text.
"""

import json
import os
from pathlib import Path

import pytest

from shardmill import Loader
from shardmill.loader.text_loader import TextLoader
from tests.loader.helpers import dataset, joined, take, tokenizer, write_jsonl

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1" / "loader-state"


def over_shards(packing):
    """The first source has three blocks."""
    web = dataset(Path("web"), [[n] * (n % 23 + 1) for n in range(3300)], shard_size=10_000)
    code = dataset(Path("code"), [[4000 + n] * (n % 7 + 1) for n in range(200)])
    return Loader({web: 0.7, code: 0.3}, seq_len=12, batch_size=4, seed=5, packing=packing)


def over_text(packing):
    """Two stretches and several buffers."""
    rows = ({"text": f"{n} " * (n % 400 + 1)} for n in range(12_000))
    path = write_jsonl(Path("web.jsonl"), rows)
    os.utime(path, (0, 0))
    return TextLoader({path: 1}, tokenizer(), seq_len=1024, batch_size=4, seed=5, packing=packing)


def openings(loader):
    """The first tokens of each row of the next three batches."""
    return joined(take(loader, 3), "x")[:, :12].tolist()


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize("kind", ["shards", "text"])
def test_a_saved_state_goes_on_with_the_same_rows(tmp_path, monkeypatch, kind, packing):
    monkeypatch.chdir(tmp_path)
    state = json.loads((FIXTURES / f"{kind}-{packing}.json").read_text())
    following = json.loads((FIXTURES / "next-rows.json").read_text())[f"{kind}-{packing}"]
    with {"shards": over_shards, "text": over_text}[kind](packing) as loader:
        loader.load_state_dict(state)
        assert openings(loader) == following
