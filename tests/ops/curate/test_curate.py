"""Filters, the account of what went, dry runs, and resuming."""

import ast
import os
import random
import re
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.jobs import journal
from tests.commands import attempt, contents, manifest, refused, run, stop_after, write_jsonl
from tests.curating import dataset, messy, removed, texts

FLAGS = "--dedup near --decontaminate test.jsonl --min-doc-tokens 200 --max-doc-tokens 750"
COMMAND = f"shardmill curate in --out out {FLAGS} --shuffle --max-tokens 200k".split()


@pytest.fixture
def documents():
    found, items = messy(800)
    dataset("in", found[20:], found[:20]), write_jsonl(Path("test.jsonl"), items)
    return found[20:]


def test_a_terminal_is_told_of_the_first_runs_compiling(monkeypatch, capsys, tmp_path):
    def is_told(**flags):
        shardmill.curate("in", dry_run=True, **flags)
        return "compiling" in capsys.readouterr().err

    dataset("in", ["a page that has more than five words"])
    assert not is_told(dedup="near")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert not is_told(dedup="near")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert is_told(dedup="near") and not is_told(dedup="exact")


def test_lengths_count_the_delimiter_and_a_function_gets_the_text():
    dataset("in", ["a", "bb", "é!", "ccc", "dddd"], ["v"])
    shardmill.curate("in", "out", min_doc_tokens=3, max_doc_tokens=4, filter=lambda t: t != "é!")
    assert (texts("out"), texts("out", "val")) == (["bb", "ccc"], ["v"])
    assert [line["reason"] for line in removed("out")] == ["too short", "filtered", "too long"]


def test_a_filter_that_fails_varies_or_changes_is_named():
    dataset("in", ["a"] * 30 + ["1"])
    with pytest.raises(ShardmillError, match=r"in, document 30: the filter raised ZeroDivision"):
        shardmill.curate("in", "out", filter=lambda text: 1 / (text != "1"))
    with pytest.raises(ShardmillError, match="filter gave two answers"):
        shardmill.curate("in", "out", filter=lambda text, seen=[]: seen.append(0) or len(seen) % 2)
    with pytest.raises(ShardmillError, match=r"no train document would be left \(31 filtered\)"):
        shardmill.curate("in", "out", filter=lambda text: False)
    shardmill.curate("in", "out", filter=lambda text: text == "a")
    with pytest.raises(ShardmillError, match="filter has changed"):
        shardmill.curate("in", "out", filter=lambda text: text == "1")


def test_every_document_and_token_is_accounted_for(documents):
    ended = run("shardmill", "curate", "in", "--out", "out", *FLAGS.split())
    counts, lines = manifest(Path("out"))["counts"], removed("out")
    gone = {line["document"] for line in lines}
    assert texts("out") == [text for number, text in enumerate(documents) if number not in gone]
    assert len(counts["removed"]) == 5
    for reason, count in counts["removed"].items():
        own = [line for line in lines if line["reason"] == reason]
        sizes = [len(documents[line["document"]].encode()) + 1 for line in own]
        assert [line["tokens"] for line in own] == sizes
        assert (count, counts["removed_tokens"][reason]) == (len(own), sum(sizes))
        assert f"removed {count} {reason}" in ended.out
    assert counts["source_documents"] == len(documents) + 20 == counts["documents"] + len(lines)
    assert counts["source_tokens"] == counts["tokens"] + sum(counts["removed_tokens"].values())
    assert "exact duplicate" in run("shardmill", "info", "out").out
    run("shardmill", "curate", "in", "--out", "out", "--overwrite")
    assert not Path("out/removed.jsonl").exists()


def test_a_dry_run_gives_the_real_counts_and_examples_and_writes_nothing(documents):
    before = sorted(Path().rglob("*"))
    dry = run(*COMMAND, "--dry-run").out
    assert run(*(word for word in COMMAND if word not in ("out", "--out")), "--dry-run").out == dry
    assert sorted(Path().rglob("*")) == before
    real, written = run(*COMMAND).out, contents(Path("out"))
    counted = re.compile(r"^  (?:read|removed|left out|test).*", re.M)
    assert counted.findall(dry) == counted.findall(real) and len(counted.findall(dry)) == 8
    assert f"{shardmill.open('out').num_tokens:,} tokens" in dry.splitlines()[0]
    pairs = re.findall(r"near duplicate, .*\n.*document (\d+): (.*)\n  matches .* (\d+):", dry)
    matches = {line["document"]: line.get("match", {}).get("document") for line in removed("out")}
    assert len(pairs) == 3
    for number, quoted, other in pairs:
        assert matches[int(number)] == int(other)
        assert ast.literal_eval(quoted.strip(".")) in documents[int(number)]
    assert shardmill.curate("in", "out", dedup="exact", dry_run=True).removed["exact duplicate"]
    assert contents(Path("out")) == written and not Path("out/.shardmill").exists()


def test_a_users_own_removed_jsonl_stops_only_curate(fitted):
    dataset("in", ["a", "a"])
    own = write_jsonl(Path("out/removed.jsonl"), ["mine"]).read_bytes()
    assert "is in the way" in refused("shardmill", "curate", "in", "--out", "out", "--dedup=exact")
    for text in ("one", "two"):
        shardmill.prepare([{"text": text}], "out", fitted, val_fraction=0, overwrite=True)
    assert Path("out/removed.jsonl").read_bytes() == own


def stop_in_passes(monkeypatch, results):
    real, left = journal.Journal.add, iter(range(results))

    def add(self, record):
        real(self, record)
        if next(left, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add", add)
        assert attempt(*COMMAND).status == 130


def reference_result():
    run(*COMMAND)
    result = contents(Path("out"))
    shutil.rmtree("out")
    return result


def test_stopped_again_and_again_it_gets_there_and_does_nothing_twice(documents, monkeypatch):
    result, real, done = reference_result(), journal.Journal.add, []
    monkeypatch.setattr(journal.Journal, "add", lambda j, r: (real(j, r), done.append(r))[0])
    for _ in range(25):
        stop_in_passes(monkeypatch, 6)
    assert "resuming" in run(*COMMAND).err
    assert contents(Path("out")) == result
    tasks = [(r.name, r.task) for r in done if isinstance(r, journal.PassResult)]
    assert len(tasks) == len(set(tasks)) > 150
    assert "nothing to do" in run(*COMMAND).out


@pytest.mark.parametrize("seed", range(8))
def test_scratch_files_that_a_power_cut_damaged_are_made_again(documents, monkeypatch, seed):
    result, rng = reference_result(), random.Random(seed)
    stop_in_passes(monkeypatch, 22 * seed + 20) if seed < 7 else stop_after(2, *COMMAND)
    files = sorted(path for path in Path("out/.shardmill/passes").rglob("*") if path.is_file())
    for path in rng.sample(files, len(files) // 2):
        size = path.stat().st_size
        kept = path.read_bytes()[: rng.choice([0, size // 2])]
        path.write_bytes(kept.ljust(size * (seed % 2), b"\0"))
    run(*COMMAND)
    assert contents(Path("out")) == result


def test_other_settings_or_sources_are_refused_by_name(documents, monkeypatch):
    stop_in_passes(monkeypatch, 5)
    assert "--seed was 0, not 1" in refused(*COMMAND, "--seed", 1)
    assert "--similarity was 0.8, not 0.9" in refused(*COMMAND, "--similarity", 0.9)
    assert "weights was unset" in refused(
        *(word.replace("in", "in:1") if word == "in" else word for word in COMMAND)
    )
    shutil.rmtree("in")
    found, _ = messy(800)
    dataset("in", [*found[20:-1], found[-1].swapcase()], found[:20])
    assert re.search(r"in/data_train_\d+.bin has changed", refused(*COMMAND))
    run(*COMMAND, "--overwrite")


@pytest.mark.parametrize("flags", ["--dedup near", "--decontaminate test.jsonl", "--shuffle"])
def test_a_result_of_older_rules_opens_but_is_not_handed_back(documents, flags):
    command = ["shardmill", "curate", "in", "--out", "out", *flags.split()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.ops.curate.curate.RULES_VERSION", None)  # as in version 0.1
        run(*command)
    assert re.search("rules.*--overwrite", refused(*command))
    assert len(shardmill.open("out")) > 0


def test_a_source_may_move_while_the_job_waits(documents):
    stop_after(2, *COMMAND)
    os.rename("in", "moved")
    command = ["moved" if word == "in" else word for word in COMMAND]
    assert "resuming" in run(*command).err
    result = contents(Path("out"))
    run(*command, "--overwrite")
    assert contents(Path("out")) == result


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dedup": "fuzzy"}, "dedup: 'fuzzy' is not one of exact, near"),
        ({"dedup": True}, "dedup: True is not one of"),
        ({"similarity": 0.9}, 'similarity goes with dedup="near"'),
        (
            {"dedup": "near", "similarity": 80},
            "similarity: 80 is not a number above 0 and at most 1",
        ),
        ({"min_doc_tokens": 9, "max_doc_tokens": 3}, "min_doc_tokens is above max_doc_tokens"),
        ({"seed": -1}, "seed: -1 is not a count"),
        ({"seed": 0.5}, "seed: 0.5 is not a count"),
        ({"shuffle": "no"}, "shuffle: 'no' is not True or False"),
        ({"filter": "len(text) > 3"}, "is not a function"),
        ({"decontaminate": []}, "decontaminate is empty"),
        ({"out": None}, "give out a folder"),
        ({"sources": []}, "give a source"),
        ({"sources": [3]}, "sources: 3 is not a dataset's path"),
        ({"sources": {"in": "much"}}, "the weight of in is 'much'"),
    ],
)
def test_wrong_keywords_are_named(keywords, message):
    dataset("in", ["a"])
    with pytest.raises(ShardmillError, match=re.escape(message)):
        shardmill.curate(**{"sources": "in", "out": "out"} | keywords)
