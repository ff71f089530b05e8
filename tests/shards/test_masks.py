"""`convert` keeps a loss mask where the format has one, and else refuses."""

import random
import shutil

import numpy as np
import pytest

import shardmill
from tests.commands import contents, refused, run
from tests.datasets import make_dataset
from tests.shards.layouts import write_datatrove

pytestmark = pytest.mark.usefixtures("inline_workers")

_RNG = random.Random(0)
DOCUMENTS = [_RNG.choices(range(97, 123), k=_RNG.randint(1, 30)) for _ in range(40)]
MASKS = [[_RNG.randint(0, 1) for _ in tokens] for tokens in DOCUMENTS]


@pytest.fixture(autouse=True)
def chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardmill.shards.documents.BATCH_TOKENS", 50)
    return make_dataset(tmp_path / "chat", DOCUMENTS, masks=MASKS, shard_size=100)


def convert(*arguments):
    return run("shardmill", "convert", *arguments)


def targets(path, **keywords):
    data = shardmill.open(path, **keywords)
    size = {"seq_len": data.num_tokens - 1, "batch_size": 1}
    (batch,) = shardmill.Loader(data, packing="concat", epochs=1, **size)
    return batch.y[batch.y >= 0].tolist()


def test_to_datatrove_and_back(chat, tmp_path):
    convert("chat", "there", "--to", "datatrove")
    files = sorted(tmp_path.glob("there/*.ds.loss"))
    assert b"".join(file.read_bytes() for file in files) == b"".join(bytes([*m, 0]) for m in MASKS)
    convert("there", "back", "--to", "llmc")
    for pattern in ("*.bin", "index/*.mask"):
        assert contents(tmp_path / "back", pattern) == contents(chat, pattern) != {}
    files[0].write_bytes(bytes(len(files[0].read_bytes())))
    assert files[0].name in refused("shardmill", "verify", "there")
    convert("chat", "there", "--to", "datatrove", "--drop-mask", "--overwrite")
    assert not list(tmp_path.glob("there/**/*.loss"))


@pytest.mark.slow
def test_datatroves_merger_reads_the_mask(tmp_path):
    from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger

    convert("chat", "there", "--to", "datatrove")
    DocumentTokenizerMerger("there", "merged", "all", shuffle=False, save_loss_metadata=True).run()
    (tokens,), (mask,) = (tmp_path.glob(f"merged/*{ending}") for ending in (".ds", ".ds.loss"))
    trained = np.fromfile(tokens, "<u2")[np.fromfile(mask, bool)]
    assert trained.tolist() == targets("chat")


def test_a_delimiter_that_changes_sides_is_trained_where_it_was(chat, tmp_path):
    write_datatrove(tmp_path / "in/a.ds", [[*tokens, 256] for tokens in DOCUMENTS])
    mask = np.concatenate([[0, *flags[1:], flags[0]] for flags in MASKS]).astype(bool)
    mask[-1] = False  # nothing follows the last document, so its delimiter goes
    mask.tofile("in/a.ds.loss")
    arguments = ["in", "out", "--to", "llmc", "--tokenizer", "chat"]
    convert(*arguments)
    assert targets("out") == targets("in", tokenizer="chat") and 256 in targets("out")
    (~mask).tofile("in/a.ds.loss")
    assert "a.ds.loss has changed" in refused("shardmill", "convert", *arguments)


def test_one_shard_keeps_the_mask_of_its_fragments(chat):
    name = "data_train_000002.bin"
    convert(chat / name, "a.bin", "--to", "llmc")
    assert targets("a.bin") == targets(chat / name)


@pytest.mark.parametrize("to", ["raw", "npy", "megatron", "jsonl"])
def test_a_format_with_no_mask_needs_the_flag(tmp_path, to):
    assert "--drop-mask" in refused("shardmill", "convert", "chat", "out", "--to", to)
    assert not (tmp_path / "out").exists()
    convert("chat", "out", "--to", to, "--drop-mask")
    make_dataset(tmp_path / "plain", DOCUMENTS, shard_size=100)
    shutil.move("out", "dropped")
    convert("plain", "out", "--to", to)
    assert contents(tmp_path / "dropped", "[dt]*") == contents(tmp_path / "out", "[dt]*") != {}
