"""Each published layout and format gives its prompts, and an unclear file is refused."""

import csv
import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.evals.tasks import absolute_task, read_tasks
from tests.commands import attempt, refused
from tests.loader.helpers import write_jsonl

QUIZ = {"question": "Le café est", "choices": ["noir", "🙂"], "answer": 1}
PLAIN = [("Le café est", " noir"), ("Le café est", " 🙂")]
ASKED = [("Question: Why?\nAnswer:", " Rain"), ("Question: Why?\nAnswer:", " Sun")]
YES_NO = [("It is wet.\nQuestion: did it rain?\nAnswer:", ending) for ending in (" no", " yes")]
SCHEMA = [("Al met Bo as Al", " was in."), ("Al met Bo as Bo", " was in.")]
LABELLED = {"text": ["Rain", "Sun"], "label": ["1", "2"]}
LISTED = [{"text": "Rain", "label": "A"}, {"text": "Sun", "label": "B"}]
SWAG = {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "then Bo",
        "endings": ["[step] sips.", "naps."], "label": "1"}  # fmt: skip
PIQA = {"goal": "Why?", "sol1": "Rain", "sol2": "Sun", "label": 1}
# A row whose last alternative is the right one, and the texts that it stands for.
LAYOUTS = [
    (QUIZ, PLAIN),
    *((QUIZ | {"answer": answer}, PLAIN) for answer in ("1", 1.0, "B", "b", "🙂")),
    ({"Question": "Le café est ", "Choices": [" noir", "🙂"], "Answer": 1}, PLAIN),
    ({"question": "Le café est", "A": "noir", "B": "🙂", "C": "", "answer": "B"}, PLAIN),
    ({"query": "Le café est", "choices": ["noir", "🙂"], "gold": 1}, PLAIN),
    ({"context": "Le café est", "continuation": "🙂"}, PLAIN[1:]),
    ({"text": "Le café est 🙂", "domain": None}, PLAIN[1:]),
    ({"question": "Why?", "choices": LABELLED, "answerKey": "2"}, ASKED),
    ({"question": {"stem": "Why?", "choices": LISTED}, "answerKey": "B"}, ASKED),
    ({"question_stem": "A", "choices": LISTED, "answerKey": "B"}, [("A", " Rain"), ("A", " Sun")]),
    (PIQA, ASKED),
    ({"passage": "It is wet.", "question": "did it rain", "label": 1}, YES_NO),
    ({"passage": "It is wet.", "question": "did it rain", "answer": True}, YES_NO),
    ({"sentence": "Al met Bo as _ was in.", "option1": "Al", "option2": "Bo", "answer": "2"},
     SCHEMA),
    ({"context_options": [c for c, _ in SCHEMA], "continuation": "was in.", "gold": 1}, SCHEMA),
    (SWAG, [("Tea: Boil. Pour. Then bo", "  sips."), ("Tea: Boil. Pour. Then bo", " naps.")]),
]  # fmt: skip


def read(path, limit=None):
    return read_tasks({}, [str(path)], limit)["quiz"]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(
                json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()
            )


FORMATS = {
    "quiz.jsonl": write_jsonl,
    "quiz.txt": write_jsonl,
    "quiz.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2), "utf-16"),
    "quiz.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress("\r\n".join(map(json.dumps, rows)).encode())
    ),
    "quiz.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "quiz.csv": write_csv,
}


@pytest.mark.parametrize(("row", "pairs"), LAYOUTS)
def test_a_layout_gives_its_prompts_in_every_format(tmp_path, row, pairs):
    for name, write in FORMATS.items():
        if name == "quiz.csv" and isinstance(row.get("question"), dict):
            continue  # AI2's own layout exists only as JSON
        write(tmp_path / name, [row, row])
        task = read(tmp_path / name)
        assert (task.pairs(1), task.texts()) == (pairs, ["".join(pairs[-1])] * 2), name


def test_a_question_with_a_subject_is_mmlus_only_in_its_exact_shape(tmp_path):
    row = {"question": "Why?", "subject": "us_law", "choices": list("wxyz"), "answer": 3}
    [(prompt, ending), *_] = read(write_jsonl(tmp_path / "quiz.jsonl", [row])).pairs(0)
    assert prompt.endswith("about us law.\n\nWhy?\nA. w\nB. x\nC. y\nD. z\nAnswer:")
    assert ending == " A"
    for change in ({"id": 7}, {"choices": list("vwxzy")}, {"answer": "z"}):
        assert read(write_jsonl(tmp_path / "quiz.jsonl", [row | change])).texts() == ["Why? z"]


def test_the_whole_file_shows_what_its_answers_mean(tmp_path):
    sums = [{"question": "?", "choices": ["1", "0", "7"], "answer": each} for each in "07"]
    assert read(write_jsonl(tmp_path / "quiz.jsonl", sums), limit=1).texts() == ["? 0"]


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--task", b"", "is empty"),
        ("--lambada", b'{"text": "a b"}\n{"text": "\xff"}', "line 2: invalid UTF-8"),
        ("--lambada", b'{"text": "a b"}\nplain', "line 2: .*JSON"),
        ("--lambada", [SWAG], "line 1 is in no layout.*nearest layout has 'text'"),
        ("--task", [{"text": "So good", "label": 1}], "no layout.*'text', 'label'"),
        ("--task", [QUIZ, {"question": "Why?", "answer": 0}], "line 2: its 'choices' is missing"),
        (
            "--task",
            [QUIZ, QUIZ | {"answer": 2}],
            "line 2: .*from 0 to 1. If the file counts from 1",
        ),
        ("--task", [QUIZ] * 7, "may count from 0 or from 1"),
        ("--task", [QUIZ | {"choices": ["1", "2"], "answer": "1"}], "text or its place"),
        ("--task", [QUIZ | {"choices": ["B", "A"], "answer": "A"}], "text or its place"),
        ("--task", [QUIZ | {"answer": each} for each in "AC"], 'line 2: .*"C".*from A to B'),
        ("--task", [QUIZ | {"answer": True}], "'answer' is true"),
        ("--task", [QUIZ | {"choices": ["a", " "]}], "none is empty"),
        ("--task", [QUIZ | {"choices": {"text": []}}], "a JSON list"),
        ("--task", [QUIZ | {"passage": "It is hot."}], "would not see its 'passage'"),
        ("--task", [{"question": "?", "choices": LABELLED, "answerKey": "A"}], "labels, 1, 2"),
        ("--task", [PIQA | {"label": -1}], "validation split"),
        ("--hellaswag", [SWAG | {"label": ""}], "validation split"),
        ("--hellaswag", [SWAG | {"endings": 1}], "'endings'"),
    ],
)
def test_a_wrong_file_is_named_before_the_model_is_loaded(tmp_path, flag, content, message):
    path = tmp_path / "task.jsonl"
    path.write_bytes(content) if isinstance(content, bytes) else write_jsonl(path, content)
    said = refused("evaluate", "./no-such-model", flag, path, "--limit", 1)
    assert re.search(rf"task\.jsonl.*{message}", said)
    assert "--" not in said.removeprefix(f"error: {path}")  # evaluate has none of prep's flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task pica", "neither a file nor a task's name. The names are arc_easy"),
        ("--task piqa", "both a task's name and a file here. Give ./piqa"),
        ("--task ./piqa piqa.jsonl", "another result is called piqa"),
        ("--task .", "is a folder"),
        ("--task hf:someone/quiz", "name the split"),
        ("--lambada passages.txt", "has no fields"),
        ("--task bare.csv", "CSV whose first line names the fields"),
        ("--task piqa.jsonl --shots 2", "too few other examples for --shots 2: give at most 1"),
        ("--task piqa.jsonl --shots 2 --scoring core", "give at most 1"),
        ("--core . --shots 2", "--shots needs --task, since CORE's tasks have their own"),
        ("--core . --scoring harness", "--scoring needs --task"),
        ("--shards . --per-example x", "--per-example needs --task"),
        ("--core .", "has none of CORE's tasks"),
    ],
)
def test_an_unclear_request_is_refused(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in ("piqa", "piqa.jsonl"):
        write_jsonl(tmp_path / name, [PIQA, PIQA | {"label": 0}])
    (tmp_path / "passages.txt").write_text("One passage\nAnother passage\n")
    (tmp_path / "bare.csv").write_text(
        "Why is it so?,rain,sun,A\nHow is it so?,by day,by night,B\n"
    )
    ended = attempt("evaluate", "./no-such-model", *flags.split())
    assert ended.status in (1, 2) and message in ended.err


@pytest.mark.parametrize("scoring", ["harness", "core"])
def test_no_example_of_a_file_is_its_own_shot_whatever_the_limit(tmp_path, scoring):
    path = write_jsonl(tmp_path / "a.jsonl", [{"context": c, "continuation": "."} for c in "abcd"])
    task = read_tasks({}, [str(path)], 3, 3, scoring)["a"]
    for index, own in enumerate("abc"):
        [(prompt, _)] = task.pairs(index)
        assert sorted(prompt.split(" .\n\n")) == list("abcd") and prompt[-1] == own


def test_a_run_stores_a_files_whole_path_and_a_name_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = ["quiz.jsonl", "./piqa", "piqa", "ARC", "hf:someone/quiz:main:test"]
    files = [str(tmp_path / "quiz.jsonl"), str(tmp_path / "piqa")]
    assert list(map(absolute_task, typed)) == [*files, *typed[2:]]
