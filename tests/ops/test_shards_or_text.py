"""Commands that take shards or text, given a folder that has some of both."""

import random
import shutil

import pytest

import shardmill
from tests.commands import refused, run, write_jsonl
from tests.references import prose

pytestmark = pytest.mark.usefixtures("inline_workers")

TEXTS = [text for text in prose(60) if len(text.split()) > 30]


@pytest.fixture
def data(tmp_path):
    source = write_jsonl(tmp_path / "text.jsonl", TEXTS)
    shardmill.prepare(source, tmp_path / "data", val_fraction=0)
    return tmp_path / "data"


def fitted_to(source, out):
    run("shardmill", "fit-tokenizer", source, "--vocab-size", 280, "--out", out)
    return out.read_bytes()


def test_shards_with_a_log_beside_them_are_a_test_set(tmp_path, data):
    folder = write_jsonl(tmp_path / "copied" / "log.jsonl", ["step 1"]).parent
    for shard in data.glob("*.bin"):
        shutil.copy(shard, folder)
    others = [" ".join(f"word{row}x{n}" for n in range(40)) for row in range(5)]
    source = write_jsonl(tmp_path / "both.jsonl", TEXTS + others)
    both = shardmill.prepare(source, tmp_path / "both", val_fraction=0)
    clean = shardmill.curate(both, tmp_path / "clean", decontaminate=folder)
    assert [clean.text(number) for number in range(len(clean))] == others


@pytest.mark.parametrize("name", ["training_args.bin", "pretrained.npy", "model.bin"])
def test_a_models_file_among_rows_is_not_a_shard(tmp_path, name):
    source = write_jsonl(tmp_path / "rows" / "text.jsonl", TEXTS)
    (source.parent / name).write_bytes(random.Random(0).randbytes(4000))
    assert fitted_to(source.parent, tmp_path / "a.json") == fitted_to(source, tmp_path / "b.json")


@pytest.mark.parametrize("name", ["train.bin", "wiki_val.bin", "Test-0.npy"])
def test_a_folder_of_both_shards_and_rows_is_refused(tmp_path, data, name):
    folder = write_jsonl(tmp_path / "both" / "samples.jsonl", ["a sample"]).parent
    shutil.copy(next(data.glob("*.bin")), folder / name)
    for command in (
        ["fit-tokenizer", folder, "--vocab-size", 280],
        ["curate", data, "--decontaminate", folder],
    ):
        message = refused("shardmill", *command, "--out", tmp_path / "out")
        assert f"both shards ({name}) and rows of text (samples.jsonl)" in message
