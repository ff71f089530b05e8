"""The states in tests/fixtures still lead to the rows that followed them then.

So these pin the shuffle, the blocks, the packer, the mixer and the buffers of streamed text.
"""

import json
import os
from pathlib import Path

import pytest

from shardmill import Loader
from shardmill.loader.text_loader import TextLoader
from tests.datasets import FIXTURES
from tests.loader.helpers import dataset, joined, take, tokenizer, write_jsonl


def over_shards(packing, **more):
    """The first source has three blocks."""
    web = dataset(Path("web"), [[n] * (n % 23 + 1) for n in range(3300)], shard_size=10_000)
    code = dataset(Path("code"), [[4000 + n] * (n % 7 + 1) for n in range(200)])
    return Loader({web: 0.7, code: 0.3}, seq_len=12, batch_size=4, seed=5, packing=packing, **more)


def with_a_schedule(packing):
    """The state is from the middle of the ramp."""
    return over_shards(packing, mix_schedule={"20K..50K": [1, 3]})


def over_text(packing):
    """Two stretches and several buffers."""
    rows = ({"text": f"{n} " * (n % 400 + 1)} for n in range(12_000))
    path = write_jsonl(Path("web.jsonl"), rows)
    os.utime(path, (0, 0))
    return TextLoader({path: 1}, tokenizer(), seq_len=1024, batch_size=4, seed=5, packing=packing)


def over_a_table(packing):
    """The fingerprint in its state ends in "-2"."""
    path = Path("web.csv")
    rows = (f'{n},"{n}, {"mill " * (n % 9)}turns"\n' for n in range(900))
    path.write_text("id,text\n" + "".join(rows))
    os.utime(path, (0, 0))
    return TextLoader({path: 1}, tokenizer(), seq_len=64, batch_size=4, seed=5, packing=packing)


def openings(loader):
    """The first tokens of each row of the next three batches."""
    return joined(take(loader, 3), "x")[:, :12].tolist()


LOADERS = {
    ("v1", "shards"): over_shards,
    ("v1", "text"): over_text,
    ("v1-3d4b139", "schedule"): with_a_schedule,
    ("v1-3d4b139", "text"): over_text,
    ("v1-3d4b139", "csv"): over_a_table,
}


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize(("release", "kind"), LOADERS)
def test_a_saved_state_goes_on_with_the_same_rows(tmp_path, monkeypatch, release, kind, packing):
    monkeypatch.chdir(tmp_path)
    folder = FIXTURES / release / "loader-state"
    state = json.loads((folder / f"{kind}-{packing}.json").read_text())
    following = json.loads((folder / "next-rows.json").read_text())[f"{kind}-{packing}"]
    with LOADERS[release, kind](packing) as loader:
        loader.load_state_dict(state)
        assert openings(loader) == following
