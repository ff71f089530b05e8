"""The examples are made up. Beside each stand the context and the endings it should give."""

import json
import math
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from shardmill.evals.tasks import HellaSwag, MultipleChoice
from shardmill.tokenizer import load_tokenizer
from tests import commands
from tests.commands import refused
from tests.datasets import byte_tokenizer
from tests.models import GPT2, from_transformers, logits_of, make_run, small_model

LAMBADA = [  # the context, and the ending
    ("He was born in the United States of", " America"),
    ("Mr Quillfeather came. We all love Mr Quillfeather. “Hello,” I said to Mr", " Quillfeather"),
    ("Mr Quillfeather came. We all love Mr Quillfeather. “Hello,” I said to Mr", " Quillfoot"),
    ("She shut the door.", "\n Then"),
    ("Nobody expected the", " marmalade"),
]  # fmt: skip
HELLASWAG = [  # the row, then the context and the choices that it stands for
    (
        {"activity_label": "Making tea", "ctx_a": "A man boils water.", "ctx_b": "then Bob",
         "endings": ["sings.", "pours the water into a cup and adds a bag of tea.", "is oak of."],
         "label": 1},
        "Making tea: A man boils water. Then bob",
        ["sings.", "pours the water into a cup and adds a bag of tea.", "is oak of."],
    ),
    (
        {"activity_label": "Home", "ctx_a": "[header] How to wash [title] Get soap. [step] Rub.",
         "ctx_b": "", "endings": [" Rinse. [substeps] Dry them. ", "Purple [title] Eat of the"],
         "label": "0"},
        "Home: How to wash. Get soap. Rub.",
        ["Rinse. Dry them.", "Purple. Eat of the"],
    ),
    (
        {"activity_label": "Running", "ctx_a": "A woman is on a track.", "ctx_b": "she",
         "endings": ["is running.", "lamp the the green of", "🙂🙂"], "label": 0},
        "Running: A woman is on a track. She",
        ["is running.", "lamp the the green of", "🙂🙂"],
    ),
]  # fmt: skip
QUIZ = {"question": "Le café est", "choices": ["noir", "🙂"], "answer": 0}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def scores(tmp_path, model, *flags):
    lambada = jsonl(tmp_path / "l.jsonl", [{"text": "".join(pair)} for pair in LAMBADA])
    hellaswag = jsonl(tmp_path / "h.jsonl", [row for row, _, _ in HELLASWAG])
    tasks = "--lambada", lambada, "--hellaswag", hellaswag
    return json.loads(commands.run("evaluate", model, *tasks, "--json", *flags).out)


def expected_scores(model, encode, max_seq_len):
    def likelihood(context, ending):
        tokens = encode(context + ending)
        first, total, is_greedy = len(encode(context)), 0, True
        for stop in range(len(tokens), first, -max_seq_len):
            targets = torch.tensor(tokens[first:stop][-max_seq_len:])
            logits = logits_of(model, tokens[:stop][-max_seq_len - 1 : -1])[-len(targets) :]
            total += logits.log_softmax(1)[range(len(targets)), targets].sum().item()
            is_greedy &= logits.argmax(1).equal(targets)
        return total, is_greedy

    totals, greedy = zip(*(likelihood(*pair) for pair in LAMBADA), strict=True)
    plain, normed = [], []
    for row, context, choices in HELLASWAG:
        each = np.array([likelihood(context, " " + choice)[0] for choice in choices])
        plain.append(each.argmax() == int(row["label"]))
        normed.append((each / [len(choice) for choice in choices]).argmax() == int(row["label"]))
    perplexity = pytest.approx(math.exp(-np.mean(totals)), rel=1e-3)
    return {
        "lambada": {"accuracy": np.mean(greedy), "perplexity": perplexity, "examples": 5},
        "hellaswag": {"accuracy": np.mean(plain), "accuracy_norm": np.mean(normed), "examples": 3},
    }


@pytest.mark.slow
def test_gpt2_scores_as_it_does_directly_in_transformers(tmp_path):
    encode = AutoTokenizer.from_pretrained(GPT2).encode
    expected = expected_scores(from_transformers(GPT2), encode, 1024)
    assert scores(tmp_path, "gpt2") == expected
    assert 0 < expected["lambada"]["accuracy"] < 1
    assert expected["hellaswag"]["accuracy"] != expected["hellaswag"]["accuracy_norm"]


@pytest.mark.parametrize(
    ("max_seq_len", "batch"), [(128, "2048"), (128, "1"), (16, "40"), (4, "40")]
)
@pytest.mark.parametrize("adds_bos", [False, True])
def test_long_examples_are_cut_and_a_bos_is_added_only_if_the_tokenizer_does(
    tmp_path, max_seq_len, batch, adds_bos
):
    spec = Tokenizer.from_buffer(byte_tokenizer().files()["tokenizer.json"])
    if adds_bos:
        bos = ("<|endoftext|>", 256)
        spec.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    spec.save(str(tmp_path / "tok.json"))
    model = small_model(context=max_seq_len)
    run = make_run(tmp_path / "run", model, load_tokenizer(tmp_path / "tok.json"))
    expected = expected_scores(model, lambda text: spec.encode(text).ids, max_seq_len)
    assert scores(tmp_path, run, "--batch-tokens", batch) == expected


def test_markup_is_taken_out_of_hellaswag(tmp_path):
    task = HellaSwag(tmp_path / jsonl(tmp_path / "h.jsonl", [r for r, _, _ in HELLASWAG]))
    assert task.pairs() == [(text, f" {c}") for _, text, choices in HELLASWAG for c in choices]


def test_any_multiple_choice_file_scores_as_hellaswag_does(tmp_path):
    run = make_run(tmp_path / "run", small_model(context=128), byte_tokenizer())
    rows = [{"question": q, "choices": c, "answer": int(r["label"])} for r, q, c in HELLASWAG]
    found = scores(tmp_path, run, "--task", jsonl(tmp_path / "quiz.jsonl", rows))
    assert found["quiz"] == found["hellaswag"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_task_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    spaced = QUIZ | {"question": "Le café est ", "choices": [" noir", "🙂"], "answer": 0.0}
    lines = [json.dumps(row, ensure_ascii=False) for row in (QUIZ, spaced)]
    (path := tmp_path / "quiz.jsonl").write_text("\n\n".join(lines), encoding, newline=newline)
    assert MultipleChoice(path).pairs() == [("Le café est", " noir"), ("Le café est", " 🙂")] * 2


def test_a_lone_word_follows_the_delimiter_and_limit_stops_the_reading(tmp_path):
    model = small_model()
    run = make_run(tmp_path / "run", model, byte_tokenizer())
    (tmp_path / "l.jsonl").write_text('\n{"text": "a"}\nnot read\n')
    line = commands.run("evaluate", run, "--lambada", tmp_path / "l.jsonl", "--limit", 1).out
    total = logits_of(model, [256, 32]).log_softmax(1)[[0, 1], [32, 97]].sum()
    assert line.startswith("lambada    accuracy 0.00%, perplexity") and "(1 example)" in line
    assert float(line.split()[4].replace(",", "")) == pytest.approx(math.exp(-total), rel=1e-4)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--lambada", b"", "is empty"),
        ("--lambada", b'{"text": "a b"}\n\xff\x00plain', ":2 is not UTF-8"),
        ("--lambada", b'{"text": "a b"}\nplain', ":2 is not a JSON object"),
        ("--task", json.dumps(QUIZ | {"answer": 2}).encode(), "'answer' is 2.*from 0 to 1"),
        ("--task", json.dumps(QUIZ | {"answer": "1"}).encode(), "'answer' is \"1\""),
        ("--task", json.dumps(QUIZ | {"answer": True}).encode(), "'answer' is true"),
        ("--task", json.dumps(QUIZ | {"choices": ["a", " "]}).encode(), "none may be empty"),
        ("--task", json.dumps(QUIZ | {"choices": {"text": []}}).encode(), "not a list"),
        ("--lambada", json.dumps(HELLASWAG[0][0]).encode(), ":1 is not a LAMBADA example.*'text'"),
        ("--hellaswag", b'{"text": "a b"}', "no text in 'activity_label'"),
        ("--hellaswag", json.dumps(HELLASWAG[0][0] | {"label": ""}).encode(), "test split"),
        ("--hellaswag", json.dumps(HELLASWAG[0][0] | {"endings": 1}).encode(), "'endings'"),
    ],
)
def test_a_wrong_file_is_named_before_the_model_is_loaded(tmp_path, flag, content, message):
    (tmp_path / "task.jsonl").write_bytes(content)
    said = refused("evaluate", "./no-such-model", flag, tmp_path / "task.jsonl")
    assert re.search(rf"task\.jsonl.*{message}", said)


def test_texts_that_are_cut_are_counted(tmp_path):
    run = make_run(tmp_path / "run", small_model(context=8), byte_tokenizer())
    texts = ["short one", "longer one", "a b"]  # the last token need not fit, so 9 do
    task = jsonl(tmp_path / "l.jsonl", [{"text": t} for t in texts])
    said = commands.run("evaluate", run, "--lambada", task).err
    assert "LAMBADA: 1 of 3 texts cut from the left" in said
