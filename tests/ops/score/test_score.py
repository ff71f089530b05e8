"""Adding columns in place: what is refused, what resumes, and what stays as it was."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import locked
from tests.commands import (
    ROOT,
    contents,
    manifest,
    refused,
    run,
    states_during,
    write_jsonl,
    write_llmc,
)
from tests.curating import dataset, sentences, texts
from tests.datasets import make_dataset
from tests.marks import soak
from tests.servers import s3_server

TEXTS = sentences(600)
TRAIN, VAL = [*TEXTS[:300], "", "long " * 25_000, "é😀", *TEXTS[300:550]], TEXTS[550:]


def lengths(batch):
    """Notes each text in the file "seen", and fails at the text that the file "stop" holds."""
    if os.path.exists("stop") and Path("stop").read_text() in batch:
        raise RuntimeError("stopped")
    with open("seen", "a") as file:
        file.write("." * len(batch))
    return list(map(len, batch))


def scored_since():
    count = len(Path("seen").read_text()) if os.path.exists("seen") else 0
    Path("seen").unlink(missing_ok=True)
    return count


def column(path, name, split="train"):
    return shardmill.open(path, split).columns(name)[0].to_pylist()


def stop_midway(path, scorers, at=TRAIN[-1]):
    Path("stop").write_text(at)
    with pytest.raises(ShardmillError, match="stopped"):
        shardmill.score(path, scorers, workers=1)
    os.remove("stop")


def test_every_document_gets_its_value_and_nothing_else_changes():
    urls = [f"u{n}" for n in range(len(TRAIN) + len(VAL))]
    web = shardmill.open(dataset("web", TRAIN, VAL, columns={"url": urls}))
    assert 0 in [shard["documents"] for shard in manifest(Path("web"))["shards"]]
    before = contents(Path("web"), "**/*.bin*")
    loader = shardmill.Loader(web, seq_len=16, batch_size=2)
    next(batches := iter(loader))
    state = loader.state_dict()

    facts = shardmill.score(web, {"size": lengths, "head": lambda batch: [t[:1] for t in batch]})
    expected = [{"url": urls[n], "size": len(t), "head": t[:1]} for n, t in enumerate(TRAIN)]
    assert web.columns().to_pylist() == expected
    assert column("web", "size", "val") == list(map(len, VAL))
    assert pq.read_table("web/columns").num_rows == facts.documents == len(urls)
    median = facts.columns["size"].percentiles["50"]
    assert median == np.median(list(map(len, TRAIN + VAL)))
    assert json.loads(json.dumps(facts))["columns"]["head"]["labels"]["a"] > 0

    after = contents(Path("web"), "**/*.bin*")
    assert all(after[name] == before[name] for name in before if "columns" not in str(name))
    assert shardmill.verify("web") and not os.path.exists("web/.shardmill")
    resumed = shardmill.Loader("web", seq_len=16, batch_size=2)
    resumed.load_state_dict(state)
    assert next(iter(resumed)).x.tolist() == next(batches).x.tolist()


def test_values_and_bytes_are_the_same_for_any_workers_and_vocabulary(fitted):
    for name, workers, tokenizer in (("a", 1, None), ("b", 3, None), ("c", 2, fitted)):
        shardmill.score(dataset(name, TRAIN, VAL, tokenizer), {"size": lengths}, workers=workers)
    assert contents(Path("a")) == contents(Path("b"))
    assert column("a", "size") == column("c", "size")


def test_a_column_is_scored_once_and_replaced_only_when_asked():
    dataset("web", TEXTS[:9], columns={"url": list("abcdefghi")})
    shardmill.score("web", {"size": lengths})
    assert scored_since() == 9
    facts = shardmill.score("web", {"size": lengths, "one": lambda batch: [1] * len(batch)})
    assert (scored_since(), facts.columns["size"].added) == (0, False)

    with pytest.raises(ShardmillError, match=r"one that was scored by <lambda>, which has changed"):
        shardmill.score("web", {"one": lambda batch: [2] * len(batch)})
    assert "url that was kept" in refused("shardmill", "score", "web", "url=language")
    assert "from url only in case" in refused("shardmill", "score", "web", "URL=language")
    shardmill.score("web", {"url": lengths, "size": lengths}, overwrite=True)
    assert scored_since() == 18
    assert shardmill.open("web").columns().column_names == ["url", "size", "one"]
    assert column("web", "url") == column("web", "size")
    assert shardmill.open("web").columns(["one", "url"]).column_names == ["one", "url"]


def test_a_column_is_scored_again_once_curate_has_edited_texts():
    passage = " ".join(TEXTS[:3])
    dataset("web", [f"{TEXTS[3]} {passage}", f"{' '.join(TEXTS[4:12])} {passage}"])
    shardmill.score("web", {"size": lengths})
    shardmill.curate("web", "cut", dedup_spans=50)
    assert column("cut", "size") != list(map(len, texts("cut")))
    shardmill.score("cut", {"size": lengths})
    assert column("cut", "size") == list(map(len, texts("cut")))


@pytest.mark.parametrize("job", [("curate", "--out", "copy"), ("convert", "copy", "--to", "npy")])
def test_a_copy_from_before_the_score_says_that_only_the_columns_differ(job):
    command = ["shardmill", job[0], dataset("web", TEXTS[:8], shard_size=1000), *job[1:]]
    run(*command)
    shardmill.score("web", {"size": lengths})
    message = refused(*command)
    assert message.count("changed") == 1 and "the columns of " in message


def test_a_kill_at_any_change_leaves_a_whole_dataset_and_no_work_is_done_twice():
    dataset("web", TEXTS[:8], shard_size=1000, columns={"url": list("abcdefgh")})
    states = states_during(lambda: shardmill.score("web", {"size": lengths}), Path("web"))
    assert scored_since() == 8 and len(states) > 8
    for state in states:
        assert shardmill.verify(state)
        assert shardmill.open(state).columns().column_names in (["url"], ["url", "size"])
        had_begun = any(state.glob(".shardmill/score/column-*"))
        is_done = "size" in manifest(state)["columns"]
        shardmill.score(state, {"size": lengths})
        assert scored_since() == (0 if had_begun or is_done else 8)
        assert contents(state) == contents(Path("web"))


def test_a_full_disk_leaves_the_old_columns(monkeypatch):
    dataset("web", TEXTS[:8], shard_size=1000, columns={"url": list("abcdefgh")})
    before = contents(Path("web/columns"))

    def full(descriptor):
        if os.path.exists("seen"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full)
        shardmill.score("web", {"size": lengths})
    assert contents(Path("web/columns")) == before and scored_since() == 8
    shardmill.score("web", {"size": lengths})
    assert scored_since() == 0


def test_progress_outlasts_other_commands_and_a_lost_file_costs_one_block(fitted):
    prep = ["prep", write_jsonl(Path("a.jsonl"), TEXTS * 2), "--out", "web", "--tokenizer", fitted]
    run(*prep, "--val-fraction", 0)
    other = {"one": lambda batch: [1] * len(batch)}
    shardmill.score("web", other)
    stop_midway("web", {"size": lengths}, at=TEXTS[-1])
    done = scored_since()

    assert "already finished" in run(*prep, "--val-fraction", 0).out
    shardmill.score("web", other)
    first = next(Path("web").glob(".shardmill/score/*/*/train-0"))
    first.write_bytes(first.read_bytes()[:-9])
    shardmill.score("web", {"size": lengths})
    assert 1200 - done < scored_since() < 1200
    assert column("web", "size") == list(map(len, TEXTS * 2))


def test_overwriting_a_dataset_leaves_nothing_of_a_killed_score(fitted):
    prep = ["prep", write_jsonl(Path("a.jsonl"), TEXTS[:20]), "--tokenizer", fitted, "--out"]
    run(*prep, "plain")
    web = shutil.copytree("plain", Path("web"))
    states = states_during(lambda: shardmill.score(web, {"size": lengths}), web)
    for state in [next(each for each in states if any(each.glob("columns/*"))), web]:
        run(*prep, state, "--overwrite")
        assert contents(state) == contents(Path("plain"))


def test_it_takes_the_lock_and_leaves_an_unfinished_job_alone():
    work = dataset("web", TEXTS[:3]) / ".shardmill"
    with locked(folder_at(work), "web"), pytest.raises(ShardmillError, match="another job"):
        shardmill.score("web", {"size": lengths})
    for name in ("job.json", "replacing"):
        (work / name).write_text("{}")
    shardmill.score("web", {"size": lengths})
    assert {"job.json", "replacing"} == set(os.listdir(work)) - {"lock"}


STORED = sorted(path.parent for path in (ROOT / "tests/fixtures").rglob("manifest.json"))


@pytest.mark.parametrize("step", [5, soak(1)])
def test_datasets_of_earlier_formats_can_be_scored(step):
    for number, folder in enumerate(STORED[::step]):
        copy = shutil.copytree(folder.parent, Path(str(number))) / folder.name
        data = shardmill.open(path := str(copy).removesuffix(".shardmill"))
        shardmill.score(data, {"text": lambda batch: batch})
        assert column(path, "text") == texts(path)
        assert shardmill.verify(path)


def test_what_cannot_be_scored_is_told_the_way_out(monkeypatch):
    write_llmc(Path("bare.bin"), [50256, 1, 2, 50256, 3])
    assert "shardmill convert" in refused("shardmill", "score", "bare.bin", "language")
    make_dataset("web", [[1] * 900, [2] * 900])
    shard = next(Path("web").glob("*.bin"))
    assert "Score its folder" in refused("shardmill", "score", shard, "language")
    for word in ("2x=language", "a-b=language", "Not=language", "=language", "q=", "q.model"):
        assert "NAME=SCORER: " in refused("shardmill", "score", "web", word)
    assert "twice" in refused("shardmill", "score", "web", "language", "language")
    assert "no such file" in refused("shardmill", "score", "web", "lang=langauge")

    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("shardmill.storage.lock.file_lock", read_only)
    assert "is read-only" in refused("shardmill", "score", "web", "language")


@pytest.mark.slow
def test_a_dataset_in_s3_that_was_opened_earlier_gets_the_column(monkeypatch):
    with s3_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        s3.fs.mkdir("bucket")
        local = dataset("web", TEXTS[:5], columns={"url": list("abcde")})
        s3.fs.put(str(local), "bucket/web", recursive=True)
        web = shardmill.open("s3://bucket/web")
        assert web.columns().column_names == ["url"]
        for data in (web, local):
            shardmill.score(data, {"size": lengths})
        assert web.columns() == shardmill.open(local).columns()
        assert web.text(4) == TEXTS[4]
        stored = {name.removeprefix("bucket/web/") for name in s3.fs.find("bucket/web")}
        assert stored == contents(local).keys()


def test_a_leading_fragment_gets_no_row():
    dataset("web", ["a" * 15, "bb", "c"], shard_size=10)
    shardmill.convert(sorted(Path("web").glob("*.bin"))[1], "part.bin", to="llmc")
    shardmill.score("part.bin", {"text": lambda batch: batch})
    assert column("part.bin", "text") == texts("part.bin") == ["bb", ""]
