"""`train --text` holds out, scores and exports what a run on prep's shards does."""

import json
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import ReadOptions
from shardmill.training.data import text_copies
from tests.commands import run
from tests.datasets import FIXTURES
from tests.loader.helpers import conversation, runs, take, through_json, write_jsonl
from tests.training.runs import column, main, rewind, train

STORED = FIXTURES / "v2-dff35f4"
TOKENIZER = STORED / "run" / "tokenizer"  # its template's BOS is not its delimiter
ROWS = {"seq_len": 64, "batch_size": 64, "packing": "best-fit", "epochs": 1}
TINY = "--layers 1 --width 8 --heads 1 --seq-len 32 --batch-size 2 --device cpu --peak-tflops 1"
TEXT = f"--text rows.jsonl --chat --tokenizer {TOKENIZER} --steps 1"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, inline_workers):
    monkeypatch.chdir(tmp_path)


def chats(numbers, reply=None, **fields):
    """Rows of conversations. `reply` has more fields for the assistant's message."""
    pairs = (conversation(f"{n}?", f"{n}.") for n in numbers)
    return [{"messages": [ask, answer | (reply or {})], **fields} for ask, answer in pairs]


def inputs(batches):
    return sorted(x for _, _, x, _ in runs(list(batches)))


def streamed(source, **more):
    tokenizer = shardmill.load_tokenizer(TOKENIZER)
    return TextLoader({source: 1}, tokenizer, options=ReadOptions(chat=True), **more)


def prepare(source, **more):
    shardmill.prepare(source, "shards", TOKENIZER, chat=True, workers=1, **more)


def exported_ids(folder):
    """The special ids of a run's export, once its BOS has been compared with its tokenizer's."""
    run("shardmill", "export", folder, f"{folder}-export")
    generation = json.loads(Path(f"{folder}-export/generation_config.json").read_text())
    tokenizer = shardmill.load_tokenizer(f"{folder}-export")
    assert generation["bos_token_id"] == tokenizer.special_tokens[tokenizer.bos_token]
    return generation


@pytest.mark.parametrize(
    ("has_val_file", "val_fraction"), [(False, None), (False, 0.01), (True, 0.2)]
)
def test_it_holds_out_what_prep_does(has_val_file, val_fraction):
    rows = chats(range(300), split="train")
    for reply in ({}, {"id": 7}, {"weight": 1}):
        rows += chats(range(300, 500), reply)
    Path("data").mkdir()
    write_jsonl(Path("data/train.jsonl"), rows)
    if has_val_file:
        write_jsonl(Path("data/val.jsonl"), chats(range(500, 505)))
    prepare("data", val_fraction=val_fraction)
    for split in ("train", "val"):
        expected = inputs(shardmill.Loader("shards", split=split, **ROWS))
        loader = streamed("data", split=split, val_fraction=val_fraction, **ROWS)
        assert inputs(loader) == expected != []


def test_a_copy_of_a_val_files_conversation_is_skipped_whatever_its_id():
    Path("data").mkdir()
    write_jsonl(Path("data/train.jsonl"), chats(range(9), {"id": 7}))
    write_jsonl(Path("data/val.jsonl"), chats(range(5)))
    assert len(inputs(streamed("data", **ROWS))) == 4


def test_a_run_scores_and_exports_what_one_on_shards_does(capsys):
    rows = chats(range(20), {"id": 7}, split="train") + chats(range(15, 23), split="val")
    prepare(write_jsonl(Path("rows.jsonl"), rows))
    expected = column(train("a", "--shards shards --steps 1", TINY), "val_text")
    assert column(train("b", TEXT, TINY), "val_text") == expected
    assert "leaving out 5 val rows that the run also trains on" in capsys.readouterr().err
    assert column(train("c", f"{TEXT} --keep-val-copies", TINY), "val_text") != expected
    assert exported_ids("b") == exported_ids("a")


def test_a_run_in_its_default_folder_still_keeps_val_copies_when_it_resumes(capsys):
    rows = chats(range(20), split="train") + chats(range(15, 23), split="val")
    write_jsonl(Path("rows.jsonl"), rows)
    main([*f"{TEXT} {TINY}".split(), "--keep-val-copies"])
    main(f"{TEXT} {TINY}".split())
    assert "leaving out" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("split", "way_out"), [("val", "--keep-val-copies"), ("train", "--val-fraction 0.01")]
)
def test_a_source_that_is_too_large_to_search_stops_the_run(monkeypatch, split, way_out):
    monkeypatch.setattr(text_copies, "SEARCHED_BYTES", 100)
    write_jsonl(Path("rows.jsonl"), chats(range(300), split="train") + chats([300], split=split))
    with pytest.raises(shardmill.ShardmillError, match=way_out):
        train("run", TEXT, TINY)
    assert column(train("run", f"{TEXT} {way_out}", TINY), "val_loss")


@pytest.mark.parametrize("name", ["train-default", "train", "val"])
def test_a_state_of_version_2_keeps_its_split(name):
    saved = json.loads((STORED / "loader-state" / f"{name}.json").read_text())
    state, shape = saved["state"], {"seq_len": 32, "batch_size": 2, "seed": 5}
    for expected in saved["next_batches"]:  # after the first, from a state of today's format
        with streamed(STORED / "chat.jsonl", **shape, **saved["keywords"]) as loader:
            loader.load_state_dict(state)
            assert [[batch.x.tolist(), batch.y.tolist()] for batch in take(loader, 1)] == [expected]
            state = through_json(loader.state_dict())


def test_a_stored_run_keeps_its_batches_and_validation_and_exports_its_bos():
    expected = json.loads((STORED / "expected.json").read_text())
    shutil.copytree(STORED / "run", "run")
    flags = f"--text {STORED / 'chat.jsonl'} --save-every 1 --val-tokens 8192"
    for _ in range(2):  # the second time from a checkpoint that holds a state of today's format
        rewind("run", 3)
        entries = train("run", flags, size="")
        assert column(entries) == pytest.approx(expected["losses"], abs=1e-3)
        assert column(entries, "val_loss") == pytest.approx(expected["val_losses"], abs=1e-3)
        assert entries[-1]["val_text"] == expected["val_text"]
    exported_ids("run")
