"""The states in tests/fixtures still lead to the rows that followed them then.

So these pin the shuffle, the blocks, the packer, the mixer and the buffers of streamed text.
"""

import json
import os
from pathlib import Path

import pytest

from shardmill import Loader
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import ReadOptions
from tests.datasets import FIXTURES
from tests.loader.helpers import (
    conversation,
    dataset,
    joined,
    take,
    through_json,
    tokenizer,
    write_jsonl,
)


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


def over_chat_shards(packing):
    """Most conversations are longer than a row."""
    texts = [[n] * (n % 37 + 4) for n in range(300)]
    masks = [[at >= len(text) // 2 for at in range(len(text))] for text in texts]
    chat = dataset(Path("chat"), texts, masks=masks)
    return Loader(chat, seq_len=12, batch_size=4, seed=5, packing=packing)


def over_chat_text(packing):
    rows = (
        {"messages": conversation(f"{n}?" * (n % 9), f"{n}. " * (n % 40))} for n in range(1, 99)
    )
    path = write_jsonl(Path("chat.jsonl"), rows)
    os.utime(path, (0, 0))
    more = {"options": ReadOptions(chat=True), "seed": 5, "packing": packing}
    return TextLoader({path: 1}, tokenizer(), seq_len=96, batch_size=4, **more)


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


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize("make", [over_chat_shards, over_chat_text])
def test_a_state_of_version_1_keeps_its_packing_and_its_long_conversations(
    tmp_path, monkeypatch, capsys, make, packing, is_given
):
    monkeypatch.chdir(tmp_path)
    path = FIXTURES / "v1-3d4b139" / "chat-loader-state" / f"{make.__name__}-{packing}.json"
    saved = json.loads(path.read_text())
    loader = make(packing if is_given else None)
    fresh, state = loader.from_start(), saved["state"]
    for expected in saved["next_batches"]:
        loader = fresh.from_start()
        loader.load_state_dict(state)
        batch = next(loader)
        assert [batch.x[:, :12].tolist(), batch.y[:, :12].tolist()] == expected
        state = through_json(loader.state_dict())  # the next turn resumes from version 3
        assert state["version"] == 3
    assert "leaves out" not in capsys.readouterr().err
