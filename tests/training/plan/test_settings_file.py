"""`--config` with a run's own settings.toml."""

import shutil

import pytest
import torch

import shardmill
from shardmill.errors import ShardmillError
from tests.commands import run, write_jsonl, write_llmc
from tests.datasets import FIXTURES, RELEASES, byte_tokenizer, make_dataset
from tests.models import make_run, small_model
from tests.training.plan.test_defaults import ROWS, TINY, documents, settings_of
from tests.training.runs import column, train

FLAGS = "--steps 3 --clip 0.5"


@pytest.fixture
def first(tmp_path):
    """A run, in a folder with its data and a model to fine-tune."""
    make_dataset(tmp_path / "data", documents(20), documents(2, 1))
    make_run(tmp_path / "base", small_model(), byte_tokenizer())
    train(tmp_path / "first", f"--shards {tmp_path}/data {FLAGS}", ROWS)
    return tmp_path / "first"


def again(first, flags="", name="again"):
    train(first.with_name(name), f"--config {first}/settings.toml {flags}", size="")
    return settings_of(first.with_name(name))


@pytest.mark.parametrize(
    "flags", ["--init {0}/base", "--model tiny", "--optimizer adamw", "--batch-size 64", "--seed 1"]
)
def test_a_change_gives_the_run_that_the_same_flags_would(tmp_path, first, flags):
    flags = flags.format(tmp_path)
    size = ROWS.partition("--heads 1")[2] if flags.startswith(("--init", "--model")) else ROWS
    train(tmp_path / "fresh", f"--shards {tmp_path}/data {FLAGS} {flags}", size)
    assert again(first, flags) == settings_of(tmp_path / "fresh")


def test_a_default_row_follows_the_new_model(tmp_path, code):
    base = make_run(tmp_path / "base", small_model(), byte_tokenizer())
    train(tmp_path / "first", f"--shards {code} --steps 1", TINY)
    assert settings_of(tmp_path / "first")["seq_len"] == 256
    assert again(tmp_path / "first", f"--init {base}")["seq_len"] == 32


def test_defaults_stay_defaults_through_a_resume_and_a_repeat(tmp_path, first):
    train(first, "--steps 4", size="")
    again(first)
    tuned = again(tmp_path / "again", f"--init {tmp_path}/base", "tuned")
    assert (tuned["optimizer"], tuned["lr"], tuned["clip"]) == ("adamw", 1e-4, 0.5)


def test_an_edited_default_is_the_users(tmp_path, first):
    path, lr = first / "settings.toml", settings_of(first)["lr"]
    path.write_text(path.read_text().replace(f"lr = {lr}", "lr = 0.003"))
    assert again(first, f"--init {tmp_path}/base")["lr"] == 0.003


@pytest.mark.parametrize("release", RELEASES)
def test_a_file_that_lists_no_defaults_gives_a_fine_tune_its_optimizer(tmp_path, release):
    stored = shutil.copytree(FIXTURES / release / "checkpoint", tmp_path / "stored")
    tuned = again(stored / "run", f"--shards {stored}/data --init {stored}/run --steps 1")
    assert (tuned["optimizer"], tuned["lr"]) == ("adamw", 0.02)  # that rate was given


@pytest.mark.parametrize("split", ["train", "val"])
def test_data_with_other_contents_is_refused_until_it_is_named(tmp_path, first, split):
    shutil.rmtree(tmp_path / "data")
    make_dataset(tmp_path / "data", documents(20, 7 * (split == "train")), documents(2, 9))
    with pytest.raises(ShardmillError, match=f"contents of {tmp_path}/data have changed"):
        again(first)
    again(first, f"--shards {tmp_path}/data")
    table = run("shardmill", "compare", first, tmp_path / "again", "--out", tmp_path / "a.png").out
    assert ("data checksum" in table) and "bits per byte" not in table


def test_an_edit_to_shards_with_no_manifest_is_refused(tmp_path):
    tokens = [n % 200 for n in range(9000)]
    path = write_llmc(tmp_path / "data/train.bin", tokens)
    train(tmp_path / "first", f"--shards {path} --vocab-size 257 --delimiter 0 --steps 1", ROWS)
    write_llmc(path, [*tokens[:2000], 7, *tokens[2001:]])
    with pytest.raises(ShardmillError, match="have changed"):
        again(tmp_path / "first")


def test_moved_data_repeats_the_run(tmp_path, first):
    (tmp_path / "data").rename(tmp_path / "moved")
    entries = train(tmp_path / "b", f"--config {first}/settings.toml --shards {tmp_path}/moved", "")
    assert column(entries) == column(shardmill.Run(first).metrics)
    record = settings_of(first)
    assert record["torch_version"] == torch.__version__
    assert record["shardmill_version"] == shardmill.__version__


def test_changed_text_and_weights_are_refused(tmp_path, first):
    texts = [bytes(each).decode() for each in documents(30)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    train(tmp_path / "tuned", f"--text {path} --init {first} --steps 1", "--peak-tflops 1")
    write_jsonl(path, texts[::-1])
    with pytest.raises(ShardmillError, match=f"contents of {path} have changed"):
        again(tmp_path / "tuned")
    write_jsonl(path, texts)
    again(tmp_path / "tuned", name="touched")
    train(first, "--steps 5", size="")
    with pytest.raises(ShardmillError, match=f"weights of {first} have changed"):
        again(tmp_path / "tuned")
