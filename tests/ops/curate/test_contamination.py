import csv
import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.jobs.passes import exchange
from shardmill.ops.curate.matching import testsets
from tests.commands import ROOT, manifest, refused, run, write_jsonl
from tests.curating import dataset, lines, removed, restyled, sentences, texts, words, write_rows

CURATE = ["shardmill", "curate", "in", "--out", "out", "--decontaminate"]


def part(text, start, count):
    return " ".join(text.split()[start : start + count])


def gone():
    return [line["document"] for line in removed("out")]


def phrases(*lengths, seed=0):
    rng = random.Random(seed)
    return [" ".join(words(rng, length)) for length in lengths]


def leaks(rows, pages, *flags):
    """The numbers of the pages that go."""
    dataset("in", [*pages, "clean"])
    run(*CURATE, write_rows("test.jsonl", rows), *flags)
    return gone()


def test_a_page_goes_if_it_has_most_of_an_item_and_stays_if_it_has_less():
    rng, items, pages = random.Random(0), sentences(200, 1, (20, 80)), []
    for number, item in enumerate(items):
        size = len(item.split())
        count = size // 2 + 1 - number % 2
        start = rng.choice([0, size - count, rng.randrange(size - count)])
        before, after = (["zz"] * rng.choice([0, 1, 40]) for _ in range(2))
        pages.append(restyled(rng, " ".join([*before, part(item, start, count), *after])))
    # Nor does a quotation run from one page into the next, or add up over a long page.
    (item,) = phrases(30, seed=2)
    thirds = [part(item, start, 10) for start in (0, 10, 20)]
    pages += [*thirds, (" zz" * 300 + " ").join(thirds)]
    dataset("in", pages, items[:2])
    shardmill.curate("in", "out", decontaminate=write_jsonl(Path("test.jsonl"), [*items, item]))
    assert gone() == list(range(0, 200, 2))
    for line in removed("out"):
        number, phrase = line["document"], line["match"]["phrase"].removesuffix("...")
        assert line["match"]["line"] == number + 1 and phrase in items[number]
        assert phrase.split()[0] in pages[number].lower()
    assert texts("out", "val") == items[:2]


def test_a_short_item_counts_whole_down_to_8_words():
    items = phrases(7, 8, 9)
    dataset(
        "in", [*(f"So: {item.upper()}!" for item in items), part(items[2], 0, 8), items[1] + "s"]
    )
    ended = run(*CURATE, write_jsonl(Path("test.jsonl"), items))
    assert gone() == [1, 2] and "1 too short" in ended.out
    assert "no item of few.jsonl has 8 words" in refused(
        *CURATE, write_jsonl(Path("few.jsonl"), items[:1]), "--overwrite"
    )


def test_items_that_begin_alike_are_each_found():
    (opening,) = sentences(1, lengths=(8, 8))
    items = [f"{opening} {ending}" for ending in ("a", "b", "a c d", "e f g h")]
    dataset("in", [opening, f"{opening} c", f"x {opening} e f g", *items])
    run(*CURATE, write_jsonl(Path("test.jsonl"), items))
    assert gone() == [3, 4, 5, 6]


def test_a_question_is_a_leak_without_its_answer_and_in_any_dress():
    question, answer, *options = phrases(12, 90, 3, 1, 5, 2)
    other, filler = phrases(25, 400, seed=1)
    lettered = "".join(f"\n{a}) {b}" for a, b in zip("ABCD", options[::-1], strict=True))
    rows = [
        {"answer": answer, "question": question},
        {"choices": options, "query": f"Question: {part(other, 0, 6)}\nAnswer:", "gold": 1},
        {"question": part(other, 5, 20), "answer": phrases(90, seed=2)[0]},
    ]
    pages = [
        f"{filler} **{question}** {filler}",
        answer,
        f"1. {part(other, 0, 6)}{lettered}",
        f"{part(other, 5, 20)} {filler}",
        lettered,
        part(question, 0, 9),
    ]
    assert leaks(rows, pages) == [0, 1, 2, 3]


def test_options_that_are_written_into_the_question_may_be_reordered():
    question, *options = phrases(7, 2, 3, 1, 2)
    listed = "".join(f"{a}. {b}\n" for a, b in zip("ABCD", options, strict=True))
    row = {"query": f"Question: {question}\nChoices:\n{listed}Answer:", "choices": list("ABCD")}
    assert leaks([row], [f"{question} {' or '.join(options[::-1])}", question]) == [0]


def test_a_page_that_only_names_the_answer_stays():
    question, answer, *aliases = phrases(8, 4, 5, 5, 4, 3)
    row = {"question": question, "answer": answer, "aliases": aliases}
    assert leaks([row], [", or ".join([answer, *aliases]), f"{question} {aliases[0]}"]) == [1]


def test_all_fields_count_and_short_ones_count_together():
    task, code, question, answer, note = phrases(11, 20, 6, 6, 14)
    tiny = phrases(2, 3, 2, 2, 1, seed=1)
    rows = [
        {"text": task, "code": code},
        {"question": question, "best": answer, "note": note},
        dict(zip("abcde", tiny, strict=True)),
    ]
    pages = [code, f"A: {answer}\nQ: {question}", " and ".join(tiny[::-1]), question, answer]
    assert leaks(rows, pages) == [0, 1, 2]


def test_a_quotation_with_a_few_words_changed_is_a_leak():
    question, answer, short, *options = phrases(40, 100, 14, 6, 6, 6)
    rows = [{"question": question, "answer": answer}, {"question": short, "choices": options}]
    pages = [
        f"{part(question, 0, 9)} Ann {part(question, 10, 15)} 7 {part(question, 26, 14)}",
        f"{part(short, 0, 6)} Ann {part(short, 7, 7)} {' '.join(options)}",
    ]
    assert leaks(rows, pages) == [0, 1]


def test_pages_that_quote_other_items_of_a_templated_set_stay():
    instruction, opening = phrases(60, 9)
    rows = [
        {"instruction": instruction, "question": f"{opening} {subject}", "answer": answer}
        for subject, answer in (phrases(2, 5, seed=seed) for seed in range(1, 81))
    ]
    pages = [" ".join(row.values()) for row in rows] + [instruction, rows[0]["question"]]
    assert leaks(rows[:40], pages) == [*range(40), 81]


def test_a_sister_task_with_the_same_tests_stays():
    rows = [
        {"text": f"Write a function to {task}", "code": code, "tests": [test, test[::-1]]}
        for task, code, test in (phrases(9, 12, 14, seed=seed) for seed in range(5))
    ]
    sister = f"{rows[4]['text']} {rows[0]['code']} {rows[0]['tests'][0]}"
    assert leaks(rows[:4], [sister, rows[0]["code"], rows[0]["tests"][0]]) == [1]


def test_items_of_a_small_alphabet_are_told_apart():
    rng = random.Random(0)
    tables = [" ".join(rng.choices("01", k=64)) for _ in range(80)]
    assert leaks([{"text": table} for table in tables[:40]], tables) == list(range(40))


@pytest.mark.parametrize(("first", "phrase", "item"), [(0x0E01, 16, 60), (0x4E00, 8, 20)])
def test_a_few_characters_of_a_script_with_no_spaces_are_only_a_phrase(first, phrase, item):
    text = "".join(random.Random(0).choices([chr(first + n) for n in range(46)], k=item))
    pages = [f"始め{text[:9]}，{text[9:]}終わり", f"始め{text[3 : 3 + phrase]}終わり"]
    assert leaks([{"question": text, "answer": "48"}], pages) == [0]


@pytest.mark.parametrize("spill_bytes", [exchange.SPILL_BYTES, 50])
def test_only_a_stem_or_a_lesser_passage_can_be_boilerplate(monkeypatch, spill_bytes):
    monkeypatch.setattr(exchange, "SPILL_BYTES", spill_bytes)
    stem, rare, short, long, worked, book, *options = phrases(11, 11, 9, 23, 12, 400, *[5] * 12)
    rows = [
        {"question": question, "choices": options[n::4]}
        for n, question in enumerate((stem, rare, short, long))
    ]
    rows += [{"question": worked, "answer": phrases(80, seed=1)[0]}, {"text": book}]
    stay = [stem] * 11 + [short] + [part(book, 100, 60)] * 11
    go = [rare] * 10 + [long, worked] * 12 + [f"{stem} {' '.join(options[::4])}"] * 12
    go += [part(book, 200, 60)]
    pages = [f"Card {number}: {text}" for number, text in enumerate(stay + go)]
    pages += [restyled(random.Random(n), f"Card {len(stay)}: {rare}") for n in range(5)]
    assert leaks(rows, pages) == list(range(len(stay), len(pages)))
    listed = {line["phrase"][:40]: line["documents"] for line in lines("out/boilerplate.jsonl")}
    assert listed == {stem[:40]: 11, part(book, 100, 60)[:40]: 11}


def test_a_passage_that_several_questions_share_is_a_leak():
    passage, *questions = phrases(80, *[7] * 12)
    rows = [{"context": passage, "question": question} for question in questions]
    assert leaks(rows, [f"Copy {n}: {passage}" for n in range(12)]) == list(range(12))


@pytest.mark.parametrize(("length", "answers"), [(13, 3), (35, 11), (35, 20)])
def test_a_question_with_many_answers_is_a_leak(length, answers):
    questions, solutions = phrases(*[length] * 5), phrases(*[40] * 5 * answers, seed=1)
    rows = [{"question": questions[n % 5], "solution": text} for n, text in enumerate(solutions)]
    assert leaks(rows, [f"Today's puzzle: {text}" for text in questions]) == list(range(5))


def test_shards_and_datasets_are_test_sets():
    a, b, c, clean = sentences(4)
    dataset("in", [f"See {a}", f"See {b}", f"See {c}", clean])
    dataset("tests", [a, b], [c], tokenizer="gpt2")
    data = shardmill.open("tests")
    for given, expected in [
        ("tests", [0, 1, 2]),
        (data, [0, 1, 2]),
        ([data[1:]], [1]),
        (shardmill.open("tests", "val"), [2]),
        ([next(Path("tests").glob("*val*.bin")), write_jsonl(Path("a.jsonl"), [a])], [0, 2]),
    ]:
        shardmill.curate("in", "out", decontaminate=given, overwrite=True)
        assert gone() == expected
    assert "matches  tests, document 1" in run(*CURATE, "tests", "--dry-run").out
    assert "is an input" in refused(*CURATE[:4], "tests", "--decontaminate", "tests", "--overwrite")


def test_the_question_of_a_conversation_in_shards_is_a_leak(fitted):
    question, answer = phrases(14, 90)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    shardmill.prepare([{"messages": turns}], "tests", fitted, chat=True, val_fraction=0)
    dataset("in", ["clean", question])
    run(*CURATE, "tests")
    assert gone() == [1]


def test_a_text_file_of_many_lines_needs_a_flag():
    items = phrases(20, 20, 20)
    dataset("in", [items[0], " ".join(items), "clean"])
    Path("a.txt").write_text("\r\n".join(items))
    assert "--separator '\\n' if each line is one" in refused(*CURATE, "a.txt")
    for flags, expected in {"--separator \\n": [0, 1], "--text-field text": [1]}.items():
        run(*CURATE, "a.txt", *flags.split(), "--overwrite")
        assert gone() == expected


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
    pages = [f"{title}\n\n{step}. {last} {endings[1]}", row["ctx"], f"zz {endings[0]}", "Home"]
    dataset("in", pages)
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
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_that_prep_reads(name):
    *items, clean = sentences(3)
    FORMS[name](name, items)
    dataset("in", [items[0][9:], clean, items[1][9:]])
    run(*CURATE, name)
    assert gone() == [0, 2]


def test_fields_can_be_chosen_and_an_id_is_never_an_item():
    url, question, answer = phrases(10, 10, 10)
    dataset("in", [url, question, answer, f"{question} {answer}"])
    write_rows("a.jsonl", [{"url": url.replace(" ", "/"), "question": question, "answer": answer}])
    for flags, expected in {
        "a.jsonl": [1, 2, 3],
        "a.jsonl --text-field answer": [2, 3],
        "a.jsonl --template {question}:{answer}": [3],
    }.items():
        run(*CURATE, *flags.split(), "--overwrite")
        assert gone() == expected


def test_a_folder_gives_all_its_files_and_keys_may_be_answers():
    a, b, question, key = phrases(20, 20, 5, 6)
    dataset("in", [a, b, f"{question} {key}", key])
    Path("sets").mkdir()
    write_rows("sets/test.jsonl", [{"text": a}, {"input": question, "scores": {key: 1}}])
    write_rows("sets/train.jsonl", [{"text": b}])
    run(*CURATE, "sets")
    assert gone() == [0, 1, 2]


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


_MEMORY_OF_INDEX = """
import re, sys
from shardmill.ops.curate.matching.testsets import read_test_sets
from shardmill.readers import ReadOptions

for path in sys.argv[1:]:
    read_test_sets([path], ReadOptions(), None).index
    print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_test_set_of_digits_takes_the_memory_that_the_manual_says(tmp_path):
    rng = random.Random(0)
    rows = [" ".join(rng.choices("0123456789", k=500)) for _ in range(4000)]
    paths = write_jsonl(tmp_path / "few.jsonl", rows[:9]), write_jsonl(tmp_path / "all.jsonl", rows)
    printed = subprocess.check_output([sys.executable, "-c", _MEMORY_OF_INDEX, *paths], cwd=ROOT)
    before, after = map(int, printed.split())
    assert 1024 * (after - before) < 15 * sum(map(len, rows))
