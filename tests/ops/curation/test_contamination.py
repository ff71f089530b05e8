import csv
import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.jobs import exchange
from shardmill.ops.curation import testsets
from tests.commands import manifest, refused, run, write_jsonl
from tests.curating import dataset, lines, removed, restyled, sentences, texts, words, write_rows

CURATE = ["shardmill", "curate", "in", "--out", "out", "--decontaminate"]


def part(text, start, count):
    return " ".join(text.split()[start : start + count])


def gone():
    return [line["document"] for line in removed("out")]


@pytest.mark.parametrize("tokenizer", [None, "gpt2"])
def test_every_overlap_of_13_words_is_found_and_none_of_12(tokenizer):
    rng, items, documents = random.Random(0), sentences(300, 1, (14, 80)), []
    for number, item in enumerate(items):
        count = 13 - number % 2
        start = rng.choice([0, len(item.split()) - count, rng.randrange(len(item.split()) - 13)])
        before, after = (["zz"] * rng.choice([0, 1, 40]) for _ in range(2))
        documents.append(restyled(rng, " ".join([*before, part(item, start, count), *after])))
    # Nor does a phrase run from one document into the next, or from one item into the next.
    documents += [part(items[1], 0, 7), part(items[1], 7, 7), f"{items[2][-30:]} {items[3][:60]}"]
    dataset("in", documents, items[:2], tokenizer)
    shardmill.curate("in", "out", decontaminate=write_jsonl(Path("test.jsonl"), items))
    assert gone() == list(range(0, 300, 2))
    for line in removed("out"):
        assert line["match"]["line"] == line["document"] + 1
        assert line["match"]["phrase"] in items[line["document"]]
        assert len(line["match"]["phrase"].split()) == 13
    assert texts("out", "val") == items[:2]


def test_a_short_item_counts_whole_down_to_8_words():
    items = [sentences(1, count, (count, count))[0] for count in (7, 8, 12)]
    documents = [f"So: {item.upper()}!" for item in items] + [part(items[2], 0, 11), items[1] + "s"]
    dataset("in", documents)
    ended = run(*CURATE, write_jsonl(Path("test.jsonl"), items))
    assert gone() == [1, 2] and "1 line of 3 cannot be looked for" in ended.err
    assert "no item of few.jsonl has 8 words" in refused(
        *CURATE, write_jsonl(Path("few.jsonl"), items[:1]), "--overwrite"
    )


def test_items_that_begin_alike_are_each_found():
    (opening,) = sentences(1, lengths=(8, 8))
    items = [f"{opening} {ending}" for ending in ("a", "b", "a c d", "e f g h")]
    dataset("in", [opening, f"{opening} c", f"x {opening} e f g", *items])
    run(*CURATE, write_jsonl(Path("test.jsonl"), items))
    assert gone() == [3, 4, 5, 6]


def test_13_characters_count_in_a_script_with_no_spaces():
    item = "".join(map(chr, range(0x4E00, 0x4E28)))
    dataset("in", [f"始め{item[5:11]}，{item[11:18]}終わり", f"始め{item[5:17]}終わり"])
    run(*CURATE, write_jsonl(Path("test.jsonl"), [item]))
    assert gone() == [0] and removed("out")[0]["match"]["phrase"] == item[5:18]


@pytest.mark.parametrize("run_bytes", [exchange.RUN_BYTES, 50])
def test_boilerplate_is_reported_and_not_counted_but_a_whole_item_is(monkeypatch, run_bytes):
    monkeypatch.setattr(exchange, "RUN_BYTES", run_bytes)
    common, rare, copied, whole = sentences(4, 1, (20, 20))
    own = iter(sentences(100, 2, (2000, 2000)))
    groups = [
        [f"{part(common, 2, 13)} zz {next(own)}" for _ in range(11)],
        [f"{part(rare, 2, 13)} zz {next(own)} zz {part(rare, 2, 13)}" for _ in range(10)],
        [restyled(random.Random(n), f"{part(copied, 2, 13)} zz") for n in range(30)],
        [f"{whole} {next(own)}" for _ in range(15)],
    ]
    dataset("in", [text for group in groups for text in group])
    ended = run(*CURATE, write_jsonl(Path("test.jsonl"), [common, rare, copied, whole]))
    assert texts("out") == groups[0]
    listed = {line["phrase"]: line["documents"] for line in lines("out/boilerplate.jsonl")}
    assert listed == {part(common, 2, 13): 11} | {part(whole, n, 13): 15 for n in range(8)}
    assert "hit 55 documents; 9 boilerplate phrases not counted" in ended.out


def test_each_file_gets_its_own_hits():
    a, b, c, clean = sentences(4)
    dataset("in", [a, b, f"{a} {b}", clean])
    files = {"a.jsonl": [a, a], "both.jsonl": [b, a], "none.jsonl": [c]}
    ended = run(*CURATE, *(write_jsonl(Path(name), items) for name, items in files.items()))
    assert [f["documents"] for f in manifest(Path("out"))["counts"]["test_sets"]] == [2, 3, 0]
    assert "both.jsonl (2 rows, by text): hit 3 documents" in ended.out
    assert "none.jsonl (1 row, by text): hit 0 documents" in ended.out


def test_hellaswag_as_it_is_published():
    rng = random.Random(0)
    title, step, last, *endings = (" ".join(words(rng, n)) for n in (5, 5, 2, 9, 9, 9, 9))
    context = f"[header] {title} [title] {step}"
    row = {
        "ind": 4, "activity_label": "Home", "ctx_a": context, "ctx_b": last,
        "ctx": f"{context} {last}", "split": "val", "split_type": "indomain", "label": 1,
        "endings": endings, "source_id": "wikihow~1",
    }  # fmt: skip
    crossing = f"{step} {last} {part(endings[1], 0, 6)}"
    dataset("in", [f"{title}\n\n{step}. {last}", crossing, f"zz {endings[0]}", "Home"])
    run(*CURATE, write_rows("hellaswag_val.jsonl", [row]))
    assert gone() == [0, 1]


def _csv(path, items):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("id", "question"), *enumerate(items)])


FORMS = {
    "a.jsonl.gz": lambda path, items: Path(path).write_bytes(
        gzip.compress("\n".join(json.dumps({"text": item}) for item in items).encode())
    ),
    "a.json": lambda path, items: Path(path).write_text(json.dumps(items)),
    "a.parquet": lambda path, items: pq.write_table(
        pa.table({"question": ["Why?"] * 2, "choices": [{"text": [item, "no"]} for item in items]}),
        path,
    ),
    "a.csv": _csv,
    "chat.jsonl": lambda path, items: write_rows(
        path, [{"messages": [{"role": "user", "content": item}]} for item in items]
    ),
    "a.txt": lambda path, items: Path(path).write_text("\r\n".join(items), "utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_that_prep_reads(name):
    *items, clean = sentences(3)
    FORMS[name](name, items)
    dataset("in", [part(items[0], 1, 13), clean, part(items[1], 1, 13)])
    ended = run(*CURATE, name)
    assert gone() == [0, 2]
    assert ("If each line is one, add --separator" in ended.err) == (name == "a.txt")


def test_fields_can_be_chosen_and_an_id_is_never_an_item():
    url, question, answer = sentences(3, lengths=(9, 9))
    dataset("in", [url, question, answer, f"{question} {answer}"])
    write_rows("a.jsonl", [{"url": url.replace(" ", "/"), "question": question, "answer": answer}])
    Path("lines.txt").write_text(f"{question}\n{answer}\n")
    for flags, expected in {
        "a.jsonl": [1, 2, 3],
        "a.jsonl --text-field answer": [2, 3],
        "a.jsonl --template {question}:{answer}": [3],
        "lines.txt --separator \\n": [1, 2, 3],
    }.items():
        run(*CURATE, *flags.split(), "--overwrite")
        assert gone() == expected


def test_an_option_or_a_few_characters_say_too_little_to_remove_a_document():
    question, option, key, long_option = (sentences(1, n, (n, n))[0] for n in (8, 12, 14, 15))
    rows = [
        {"natural_language": question, "choices": [option, long_option], "scores": {key: 1}},
        {"question": "中华人民共和国成立", "answer": "中华人民共和国于一九四九年成立"},
    ]
    dataset("in", [question, option, long_option, key, *rows[1].values()])
    Path("sets").mkdir()
    write_rows("sets/test.jsonl", rows[:1]), write_rows("sets/train.jsonl", rows[1:])
    assert "held-out" not in run(*CURATE, "sets").err
    assert gone() == [0, 2, 3, 5]


def test_test_sets_that_cannot_serve_are_refused_by_name(monkeypatch):
    (item,) = sentences(1)
    dataset("in", [item, "other"])
    assert "missing.jsonl" in refused(*CURATE, "missing.jsonl")
    assert "n.jsonl has no text" in refused(*CURATE, write_rows("n.jsonl", [{"a": 1}]))
    Path("bad.jsonl").write_text(json.dumps({"text": item}) + "\n{broken\n")
    assert "bad.jsonl, line 2" in refused(*CURATE, "bad.jsonl")
    assert "--text-field says how" in refused(*CURATE[:-1], "--text-field", "a")
    assert not Path("out").exists()
    assert "1 bad row skipped" in run(*CURATE, "bad.jsonl", "--on-error", "skip").out
    write_jsonl(Path("bad.jsonl"), [item[1:]])
    assert "--decontaminate has changed" in refused(*CURATE, "bad.jsonl")
    monkeypatch.setattr(testsets, "MOST_BYTES", 10)
    assert "bad.jsonl goes past that" in refused(*CURATE, "bad.jsonl")
