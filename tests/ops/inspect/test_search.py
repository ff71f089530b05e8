import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

import shardmill
from shardmill.ops.inspect import phrase as searching
from shardmill.shards.open import open_shards
from tests.commands import refused, run, write_bare, write_jsonl
from tests.conftest import InlinePool
from tests.curating import dataset, sentences
from tests.references import expected, prose
from tests.training.runs import train

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

TEXTS = prose(300)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(searching, "_TASK_TOKENS", 1000)


def search(path, phrase, *flags):
    ended = run("shardmill", "search", "--json", *flags, "--", path, phrase)
    return list(map(json.loads, ended.out.splitlines()))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("spec", ["gpt2", "llama", "sentencepiece"])
def test_a_phrase_is_found_wherever_token_boundaries_fall(styles, monkeypatch, spec, is_large):
    if is_large:
        monkeypatch.setattr(searching, "_TOKENS_WORTH_A_WORKER", 1)
    dataset("in", TEXTS[30:], TEXTS[:30], styles.get(spec, spec), shard_size=777)
    data, rng = {split: shardmill.open("in", split) for split in ("val", "train")}, random.Random(0)
    phrases = ["No. 1", "<|endoftext|>", "語の", TEXTS[40][-3:] + TEXTS[41][:3], TEXTS[50]]
    phrases += [text[(at := rng.randrange(len(text))) : at + 12] for text in rng.sample(TEXTS, 5)]
    for phrase in phrases:
        wanted = [
            ("val" if n < 30 else "train", n - 30 * (n >= 30), text[max(a - 40, 0) : b + 40])
            for n, text in enumerate(TEXTS)
            for a, b in (match.span() for match in re.finditer(re.escape(phrase), text))
        ]
        hits = search("in", phrase, "--workers", 1)
        assert [(hit["split"], hit["document"], hit["context"]) for hit in hits] == wanted
        for hit in hits[:20]:
            own, at = data[hit["split"]], hit["position"]
            assert f"{hit['file']}, row {hit['row']}" == own.origin(hit["document"])
            tokens = own.tokens.read(at, min(at + 4 * len(phrase), own.num_tokens)).tolist()
            spelled = list(map(own.tokenizer.token_bytes, tokens))
            assert 0 <= b"".join(spelled).find(phrase.encode()) < len(spelled[0])


def test_workers_give_the_same_lines():
    dataset("in", TEXTS)
    assert search("in", "river", "--workers", 2) == search("in", "river", "--workers", 1) != []


def test_a_worker_hands_back_a_task_with_too_many_hits(monkeypatch):
    dataset("in", [*TEXTS[:20], "river " * 30, *TEXTS[20:40]])
    wanted = search("in", "river", "--workers", 1)
    monkeypatch.setattr(searching, "MOST_HITS_HELD", 25)
    monkeypatch.setattr(searching, "LocalPool", InlinePool)
    assert search("in", "river", "--workers", 2) == wanted


def test_the_hits_of_one_document_are_not_held_together():
    dataset("in", ["a mill, " * 5_000])
    reader, identity = open_shards("in")

    def hits_and_peak(phrase):
        tracemalloc.start()
        try:
            count = sum(1 for _ in searching.find_phrase(reader, identity.tokenizer, phrase))
            return count, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    hits_and_peak("a mill, " * 5_000)  # loads the vocabulary
    (one, least), (many, peak) = hits_and_peak("a mill, " * 4_000), hits_and_peak("mill")
    assert (one, many) == (1, 5_000) and peak < least + 200_000


def test_it_names_a_val_shard_and_never_searches_just_one_of_several_datasets():
    dataset("all/a", ["x"], ["needle"]), dataset("all/b", ["x"])
    assert search("all/a/data_val_000000.bin", "needle")[0]["split"] == "val"
    assert "a folder of datasets" in refused("shardmill", "search", "all", "needle")


def test_ignore_case_knows_more_than_ascii():
    dataset("in", ["The ÉCOLE", "l'école", "ecole", "ΟΔΟΣ", "οδος", "STRASSE Straße", "A.B a+b"])
    for phrase, documents in {
        "École": [0, 1],
        "οδοσ": [3, 4],
        "straße": [5, 5],
        "a+B": [6],
    }.items():
        assert [hit["document"] for hit in search("in", phrase, "--ignore-case")] == documents
    assert "unless you add --ignore-case" in run("shardmill", "search", "in", "the école").err


def test_a_hit_is_one_line_that_cannot_act_on_the_terminal(fitted, inline_workers):
    write_jsonl(Path("a.jsonl"), ["nothing", "one\nneedle\x1b[2J\r\u2028 two"])
    run("prep", "a.jsonl", "--out", "in", "--tokenizer", fitted, "--val-fraction", 0)
    ended = run("shardmill", "search", "in", "needle")
    assert (
        ended.out == "train document 1 (a.jsonl, line 2): one\\n[[needle]]\\x1b[2J\\r\\u2028 two\n"
    )
    assert ended.err == "1 hit in 1 document\n"
    assert "TEXT is empty" in refused("shardmill", "search", "in", "")


def test_other_programs_shards_with_a_fragment_or_with_no_documents():
    tokens = expected("gpt2", TEXTS)
    write_bare(Path("cut/train.bin"), tokens[2:])
    hits = search("cut", "mill", "--tokenizer", "gpt2")
    data = shardmill.open("cut", tokenizer="gpt2")
    for hit in hits:
        assert hit["document"] is None or hit["context"] in data.text(hit["document"])
    write_bare(Path("stream/train.bin"), [token for token in tokens if token != 50256])
    for phrase in ("mill", "of the"):
        found = search("stream", phrase, "--tokenizer", "gpt2", "--delimiter", "none")
        assert len(found) == "".join(TEXTS).count(phrase)
    assert len(hits) == "".join(TEXTS).count("mill")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--packing concat", "--packing best-fit", "--curriculum lfr"])
def test_the_steps_are_those_whose_trace_has_the_phrase(flags, monkeypatch):
    if "concat" in flags:  # too many hits to hold, so they are found twice
        monkeypatch.setattr("shardmill.ops.inspect.search.MOST_HITS_HELD", 2)
    monkeypatch.setattr("shardmill.training.callbacks.plot.LossPlot.close", lambda self: None)
    # No other text has these letters, so any part of one in a row shows.
    documents, marks = sentences(60, lengths=(3, 12)), "QRSTUVWXYZ"
    for number, mark in enumerate(marks):
        documents[5 * number] += f" #{mark * 3}"
    (
        dataset("in", documents, ["#AAA and more text, to validate on"]),
        dataset("other", sentences(9, 1)),
    )
    train(Path("run"), f"--shards {'in' if 'lfr' in flags else 'other:3 in:1'} --steps 12 {flags}")
    if "lfr" not in flags:
        train(Path("run"), "--shards other:1 in:2 --steps 17")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"]
    traces = {}
    for step in range(1, last + 1):
        segments = run("shardmill", "trace", "run", "--step", step, "--json").out.splitlines()
        traces[step] = "".join(json.loads(segment)["text"] for segment in segments)
    found = {mark: search("in", mark * 3, "--run", "run")[0]["steps"] for mark in "A" + marks}
    assert found == {mark: [s for s, text in traces.items() if mark in text] for mark in found}
    assert sum(map(len, found.values())) > 3
    lines = run("shardmill", "search", "in", "#", "--run", "run").out.splitlines()
    assert "not trained on" in lines[0] and any(", step" in line for line in lines)
    dataset("unused", ["#"])
    assert "run was not trained on unused" in refused(
        "shardmill", "search", "unused", "#", "--run", "run"
    )
    assert "is not a run" in refused("shardmill", "search", "in", "#", "--run", "in")


def shown(*flags):
    return re.findall(r"^document (\d+) of", run("shardmill", "show", "in", *flags).out, re.M)


def test_show_takes_a_range_or_a_sample():
    documents = sentences(50)
    dataset("in", documents)
    for spec, numbers in {"3:6": "3 4 5", ":2": "0 1", "48:99": "48 49", "-2:": "48 49"}.items():
        assert shown("--doc", spec) == numbers.split()
    assert all(text in run("shardmill", "show", "in", "--doc", ":").out for text in documents)
    samples = [shown("--sample", 5, "--seed", seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2] and len(set(samples[0])) == 5
    assert shown("--sample", 5) != shown("--sample", 5)
    assert shown("--sample", 99, "--doc", "10:13") == ["10", "11", "12"]
    for flags, message in {
        "--doc=50:": "no document 50:",
        "--doc=-51": "no document -51",
        "--doc=3-6": "such as '10:20'",
        "--seed=1": "goes with --sample",
    }.items():
        assert message in refused("shardmill", "show", "in", flags)
