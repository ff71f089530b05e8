"""What the user held out stays held out, in everything that reads text."""

import json
from pathlib import Path

import pandas as pd
import pytest

import shardmill
from shardmill.loader.text_loader import TextLoader
from tests.commands import contents, manifest, refused, run, write_jsonl
from tests.servers import http_server

TEXTS = {
    split: [f"The {split} story number {n}." for n in range(count)]
    for split, count in {"train": 400, "val": 7, "test": 5}.items()
}
ROWS = [
    {"text": text, "split": {"val": "Validation"}.get(split, split)}
    for split, texts in TEXTS.items()
    for text in texts
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, inline_workers):
    monkeypatch.chdir(tmp_path)
    for name, texts in zip(("train", "validation", "test"), TEXTS.values(), strict=True):
        write_jsonl(Path(f"files/{name}.jsonl"), texts)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


@pytest.fixture
def prep(fitted):
    return lambda *arguments: run("prep", *arguments, "--out", "out", "--tokenizer", fitted).out


def written(folder="out"):
    train = shardmill.open(folder)
    splits = {split: shardmill.open(folder, split=split) for split in train.splits}
    return {split: [data.text(n) for n in range(len(data))] for split, data in splits.items()}


def test_val_files_are_val_and_test_files_stay_out(prep):
    summary = prep("files")
    assert written() == {"train": TEXTS["train"], "val": TEXTS["val"]}
    assert "val is validation.jsonl" in summary
    assert "left out test.jsonl" in summary
    assert shardmill.open("out", split="val").origin(0).endswith("validation.jsonl, line 1")


def test_a_remote_folder_has_the_same_splits(prep, tmp_path):
    with http_server(tmp_path) as server:
        prep(f"{server.url}/files/")
    assert written() == {"train": TEXTS["train"], "val": TEXTS["val"]}


@pytest.mark.slow
def test_a_saved_dataset_dict(prep):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in TEXTS.items()}
    datasets.DatasetDict(splits).save_to_disk("saved")
    prep("saved")
    assert written() == {"train": TEXTS["train"], "val": TEXTS["val"]}


def test_max_tokens_reaches_the_val_files(prep):
    prep("files", "--max-tokens", 1000)
    assert written()["val"] == TEXTS["val"]


@pytest.mark.parametrize("source", ["rows.jsonl", "rows.parquet", "rows.csv", "rows.json", ROWS])
@pytest.mark.parametrize("where", [None, '"story" in text'])
def test_rows_keep_the_split_that_they_name(fitted, source, where):
    frame = pd.DataFrame(ROWS)
    frame.to_parquet("rows.parquet")
    frame.rename(columns=str.title).to_csv("rows.csv")
    frame.to_json("rows.json")
    shardmill.prepare(source, "out", fitted, where=where)
    assert written() == {"train": TEXTS["train"], "val": TEXTS["val"]}
    assert manifest(Path("out"))["counts"]["skipped"] == {"in the test split": 5}


def test_a_split_field_counts_though_no_early_row_has_it(prep):
    rows = [{"text": f"Early {n}"} for n in range(1200)] + ROWS[-12:]
    Path("late.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prep("late.jsonl", "--val-fraction", 0)
    assert written()["val"] == TEXTS["val"]
    assert len(written()["train"]) == 1200


@pytest.mark.parametrize("text", ["text", "text.jsonl"])
def test_text_from_convert_gives_the_same_splits(prep, fitted, text):
    shardmill.prepare("files/train.jsonl", "first", fitted, val_fraction=0.2)
    run("shardmill", "convert", "first", text, "--to", "jsonl")
    prep(text)
    assert written() == written("first")


@pytest.mark.parametrize("source", ["files", "rows.jsonl"])
def test_a_share_that_is_asked_for_is_held_out_as_well(prep, source):
    prep(source, "--val-fraction", 0.25)
    assert sorted(written()["val"] + written()["train"]) == sorted(TEXTS["train"] + TEXTS["val"])
    assert set(TEXTS["val"]) < set(written()["val"])


@pytest.mark.parametrize("source", ["files", "rows.jsonl"])
def test_ignore_splits_reads_everything(fitted, source):
    assert len(shardmill.prepare(source, "out", fitted, val_fraction=0, ignore_splits=True)) == 412


def test_a_test_file_by_itself_is_read_whatever_its_rows_say(prep, fitted):
    for name in ("test.jsonl", "quiz.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in ROWS[-5:]))
    assert "--ignore-splits" in refused("prep", "quiz.jsonl", "--tokenizer", fitted)
    prep("test.jsonl")
    assert written()["train"] == TEXTS["test"]


def test_rows_of_several_splits_keep_them_whatever_their_file_is_called(prep):
    prep(Path("rows.jsonl").rename("test.jsonl"))
    assert written() == {"train": TEXTS["train"], "val": TEXTS["val"]}


def test_the_summary_names_a_share_that_is_taken_from_train_rows(prep):
    summary = prep("rows.jsonl", "--val-fraction", 0.1)
    assert "split field says so, and 10% of the other documents" in summary
    assert set(written()["val"]) > set(TEXTS["val"])


def test_the_summary_says_when_there_is_no_val(prep):
    assert "there is no val split" in prep(write_jsonl(Path("few.jsonl"), TEXTS["train"][:3]))
    assert list(written()) == ["train"]


@pytest.mark.parametrize("source", ["files", "rows.jsonl"])
def test_streamed_text(fitted, source):
    tokenizer = shardmill.load_tokenizer(fitted)
    for split in ("train", "val"):
        shape = {"seq_len": 64, "batch_size": 4, "epochs": 1, "packing": "best-fit"}
        with TextLoader({source: 1}, tokenizer, split=split, val_fraction=0, **shape) as loader:
            text = "".join(tokenizer.decode(batch.x.flatten().tolist()) for batch in loader)
        assert {name: text.count(f"The {name} story") for name in TEXTS} == {
            name: len(texts) if name == split else 0 for name, texts in TEXTS.items()
        }
    assert [row["text"] for row in shardmill.stream.read(source)] == TEXTS["train"]
    assert len(list(shardmill.stream.read(source, ignore_splits=True))) == 412


def test_streamed_text_skips_copies_of_its_val_files(fitted):
    write_jsonl(Path("files/more.jsonl"), [*TEXTS["val"], "One more."])
    tokenizer = shardmill.load_tokenizer(fitted)
    with TextLoader({"files": 1}, tokenizer, epochs=1, packing="best-fit") as loader:
        text = "".join(tokenizer.decode(batch.x.flatten().tolist()) for batch in loader)
    assert "One more." in text and "The val story" not in text


def test_streamed_sources_from_the_shells_star_are_refused(fitted):
    sources = {"files/train.jsonl": 1, "files/validation.jsonl": 1}
    with pytest.raises(shardmill.ShardmillError, match="ignore_splits=True"):
        TextLoader(sources, shardmill.load_tokenizer(fitted))


def test_a_vocabulary_is_fitted_to_train_alone():
    for number, source in enumerate(["files/train.jsonl", "files", "rows.jsonl"]):
        run("shardmill", "fit-tokenizer", source, "--vocab-size", 300, "--out", f"v/{number}.json")
    assert len(set(contents(Path("v")).values())) == 1
