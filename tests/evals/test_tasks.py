"""The examples are made up. Beside each stand the context and the endings it should give."""

import json
import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from shardmill.tokenizer import load_tokenizer
from tests import commands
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
    plain, normed, right = [], [], []
    for row, context, choices in HELLASWAG:
        each = np.array([likelihood(context, " " + choice)[0] for choice in choices])
        answer = int(row["label"])
        plain.append(each.argmax() == answer)
        normed.append((each / [len(choice) for choice in choices]).argmax() == answer)
        right.append((each[answer], " " + choices[answer]))
    perplexity = math.exp(-np.mean(totals))
    lambada = {
        **mean("accuracy", greedy),
        "perplexity": perplexity,
        "perplexity_stderr": perplexity * mean("loss", totals)["loss_stderr"],
        **bits_per_byte(totals, [ending for _, ending in LAMBADA]),
    }
    hellaswag = mean("accuracy", plain) | mean("accuracy_norm", normed)
    hellaswag |= bits_per_byte(*zip(*right, strict=True))
    return {
        "lambada": lambada | {"examples": 5, "shots": 0},
        "hellaswag": hellaswag | {"examples": 3, "shots": 0},
    }


def mean(name, values):
    return {name: np.mean(values), f"{name}_stderr": np.std(values, ddof=1) / len(values) ** 0.5}


def bits_per_byte(log_probabilities, endings):
    """The error is the textbook's for a ratio of two means, from their covariance."""
    bits, sizes = -np.array(log_probabilities) / math.log(2), [len(e.encode()) for e in endings]
    gradient = np.array([1, -bits.sum() / sum(sizes)]) / np.mean(sizes)
    variance = gradient @ np.cov(bits, sizes) @ gradient / len(sizes)
    return {"bpb": bits.sum() / sum(sizes), "bpb_stderr": variance**0.5}


def about(expected):
    return {name: pytest.approx(scores, rel=1e-3) for name, scores in expected.items()}


@pytest.mark.slow
def test_gpt2_scores_as_it_does_directly_in_transformers(tmp_path):
    encode = AutoTokenizer.from_pretrained(GPT2).encode
    expected = expected_scores(from_transformers(GPT2), encode, 1024)
    assert scores(tmp_path, "gpt2") == about(expected)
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
    assert scores(tmp_path, run, "--batch-tokens", batch) == about(expected)


def test_any_multiple_choice_file_scores_as_hellaswag_does(tmp_path):
    run = make_run(tmp_path / "run", small_model(context=128), byte_tokenizer())
    rows = [{"question": q, "choices": c, "answer": int(r["label"])} for r, q, c in HELLASWAG]
    found = scores(tmp_path, run, "--task", jsonl(tmp_path / "quiz.jsonl", rows))
    assert found["quiz"] == found["hellaswag"]


def test_a_lone_word_follows_the_delimiter_and_one_example_has_no_error(tmp_path):
    model = small_model()
    run = make_run(tmp_path / "run", model, byte_tokenizer())
    (tmp_path / "l.jsonl").write_text('\n{"text": "a"}\n{"text": "not scored"}\n')
    line = commands.run("evaluate", run, "--lambada", tmp_path / "l.jsonl", "--limit", 1).out
    total = logits_of(model, [256, 32]).log_softmax(1)[[0, 1], [32, 97]].sum()
    assert line.startswith("lambada    accuracy 0.00%, perplexity") and "(1 example)" in line
    assert float(line.split()[4].replace(",", "")) == pytest.approx(math.exp(-total), rel=1e-4)


def test_each_examples_result_is_written_but_never_over_another_file(tmp_path):
    model = small_model(context=128)
    run, results = make_run(tmp_path / "run", model, byte_tokenizer()), tmp_path / "new/r.jsonl"
    for _ in range(2):
        found = scores(tmp_path, run, "--per-example", results)
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert [line["example"] for line in lines] == [0, 1, 2, 3, 4, 0, 1, 2]
    for line, (row, context, choices) in zip(lines[5:], HELLASWAG, strict=True):
        totals = []
        for choice in choices:
            tokens = list(f"{context} {choice}".encode())
            each = logits_of(model, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            totals.append(each[len(context) - 1 :].sum().item())
        assert line["log_probabilities"] == pytest.approx(totals, rel=1e-4)
        assert (line["task"], line["answer"]) == ("hellaswag", int(row["label"]))
        assert line["predicted"] == np.argmax(totals)
        assert line["correct"] == (line["predicted"] == line["answer"])
    bits, size = (sum(line[key] for line in lines[:5]) for key in ("bits", "bytes"))
    assert found["lambada"]["bpb"] == pytest.approx(bits / size)

    before = (task := tmp_path / "l.jsonl").read_bytes()
    said = commands.refused("evaluate", run, "--task", task, "--per-example", task)
    assert "name a new file" in said and task.read_bytes() == before


def test_texts_that_are_cut_are_counted(tmp_path):
    run = make_run(tmp_path / "run", small_model(context=8), byte_tokenizer())
    texts = ["short one", "longer one", "a b"]  # the last token need not fit, so 9 do
    task = jsonl(tmp_path / "l.jsonl", [{"text": t} for t in texts])
    said = commands.run("evaluate", run, "--lambada", task).err
    assert "lambada: 1 of 3 texts cut from the left" in said
