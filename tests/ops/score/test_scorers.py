"""Each kind of scorer, against the library that it stands on."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from tests.commands import refused, run
from tests.curating import dataset, sentences, texts, write_rows

TEXTS = [*sentences(6), "", "two\nlines\r\n", "a\tb\u2028c\rd", "é😀 __label__hq"]
ENGLISH = "The miller walked down to the river, where the wheel had stopped in the night. "
GERMAN = "Der Müller ging zum Fluss hinunter, wo das Rad in der Nacht stehen geblieben war. "


def values(scorer, path="web"):
    shardmill.score(path, {"x": scorer}, overwrite=True)
    return shardmill.open(path).columns("x")[0].to_pylist()


def test_language_judges_a_long_text_by_all_of_it_and_does_not_guess():
    long = GERMAN * 50 + ENGLISH * 2000
    dataset("web", [ENGLISH, GERMAN, "東京は日本の首都です。" * 400, long, "", "ok", "12 + 3"])
    assert "en 28.6%" in run("shardmill", "score", "web", "language").out
    found = shardmill.open("web").columns()["language"].to_pylist()
    assert found == ["en", "de", "ja", "en", "und", "und", "und"]
    facts = json.loads(run("shardmill", "score", "web", "language", "--json").out)
    assert facts == shardmill.score("web", "language")
    shardmill.curate("web", "english", where='language == "en"')
    assert texts("english") == [ENGLISH, long]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda batch: np.array([[0.5], [np.nan]], np.float32), [0.5, None]),
        (lambda batch: (np.int8(len(text)) for text in batch), [1, 2]),
        (lambda batch: [1, 0.5], [1.0, 0.5]),
        (lambda batch: pd.Series(batch).str.contains("b"), [False, True]),
        (lambda batch: pa.array(["x", None]), ["x", None]),
        (lambda batch: [None, None], [None, None]),
    ],
)
def test_a_function_may_answer_in_any_usual_form(function, expected):
    dataset("web", ["a", "bb"])
    assert repr(values(function)) == repr(expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: [1], "returned 1 value for a list of 2 texts"),
        (lambda batch: "ab", "returned 'ab' for a list of 2 texts"),
        (lambda batch: [1 / 0], r"raised ZeroDivisionError.* in <lambda>, line \d+"),
        (lambda batch: [{"score": 1}] * 2, "returned {'score': 1} for a text"),
        (lambda batch: [1, "a"], "returned 1 and 'a'"),
        (lambda batch: [2**70, 1], "returned what a column cannot hold"),
    ],
)
def test_a_wrong_answer_names_the_column_and_the_documents(function, message):
    dataset("web", ["a", "bb"])
    with pytest.raises(
        ShardmillError, match=f"x for train documents 0 to 1: its function {message}"
    ):
        values(function)
    assert not Path("web/.shardmill").exists()


def test_batches_agree_on_one_type():
    dataset("web", ["a" * 9, "b" * 9, "c" * 9], shard_size=10)
    assert values(lambda batch: [{"a": None, "b": 1, "c": 0.5}[batch[0][0]]]) == [None, 1.0, 0.5]
    with pytest.raises(ShardmillError, match="one kind of value"):
        values(lambda batch: [1 if "a" in batch[0] else "x"])


def test_our_classifier_gives_the_probability_of_good():
    good, bad = sentences(40, 1), [text.replace("a", "z") for text in sentences(40, 2)]
    for name, rows in (("good", good), ("bad", bad)):
        write_rows(f"{name}.jsonl", [{"text": text} for text in rows])
    shardmill.fit_classifier(good="good.jsonl", bad="bad.jsonl", out="q.model")
    dataset("web", [good[0], bad[0], ""])
    high, low, _ = values(Path("q.model"))
    assert 1 > high > 0.5 > low > 0


def fit_fasttext(path, labels, **options):
    import fasttext

    lines = [f"__label__{labels[n % len(labels)]} {t}" for n, t in enumerate(sentences(30))]
    Path("lines.txt").write_text("\n".join(lines))
    # With fewer than ten threads, the library leaves some weights uninitialized.
    usual = {"dim": 4, "wordNgrams": 2, "bucket": 300, "lr": 0.5, "thread": 11, "verbose": 0}
    model = fasttext.train_supervised("lines.txt", **usual | options)
    if path.endswith(".ftz"):
        model.quantize(cutoff=256, qnorm=True)
    model.save_model(path)
    return fasttext.load_model(path)


def predictions(model):
    found = (model.predict(text.replace("\n", " "), k=-1) for text in TEXTS)
    return [dict(zip(labels, probabilities, strict=True)) for labels, probabilities in found]


def test_fasttext_scores_are_the_librarys():
    dataset("web", TEXTS)
    found = predictions(fit_fasttext("q.bin", ["cc", "hq"]))
    assert values("q.bin") == [each["__label__hq"] for each in found]
    assert "x: the probability of 'hq', by q.bin" in run("shardmill", "score", "web", "x=.").out
    assert "--overwrite" in refused("shardmill", "score", "web", "x=q.bin:cc")
    assert values("q.bin:__label__cc") == [each["__label__cc"] for each in found]

    found = predictions(fit_fasttext("many.ftz", ["en", "de", "fr"], loss="hs", minn=2, maxn=3))
    assert values("many.ftz") == [next(iter(each))[9:] if each else None for each in found]
    assert "It has" in refused("shardmill", "score", "web", "y=many.ftz:es")
    assert "2 models" in refused("shardmill", "score", "web", "y=.")

    fit_fasttext("spam.bin", ["spam", "ham"])
    assert "as in spam.bin:" in refused("shardmill", "score", "web", "y=spam.bin")
    for column, model, label in (("spam", "spam.bin", "spam"), ("cc", "q.bin", "cc")):
        assert f"of '{label}'" in run("shardmill", "score", "web", f"{column}={model}").out


def test_a_damaged_fasttext_model_is_refused_before_the_library_reads_it():
    dataset("web", TEXTS)
    fit_fasttext("q.ftz", ["good", "bad"])
    whole = Path("q.ftz").read_bytes()
    cuts = [whole[:at] for at in [0, 7, 70, *random.Random(0).sample(range(len(whole)), 9), -1]]
    huge = [whole[:at] + struct.pack("<i", 2**30) + whole[at + 4 :] for at in (8, 48, 64, 68, 84)]
    for damaged in [*cuts, *huge, b"no model"]:
        Path("q.ftz").write_bytes(damaged)
        with pytest.raises(ShardmillError, match=r"damaged or cut short|neither a fastText model"):
            values("q.ftz")


def save_bert(folder, head="ForSequenceClassification", **config):
    import torch
    import transformers

    letters = "abcdefghijklmnop"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{each}" for each in letters)]
    tokenizer = transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 32, "initializer_range": 0.5}
    torch.manual_seed(0)
    model = getattr(transformers, f"Bert{head}")(
        transformers.BertConfig(vocab_size=len(tokenizer), **sizes, **config)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = tokenizer(TEXTS, truncation=True, max_length=32, padding=True, return_tensors="pt")
    return model.eval()(**inputs)[0].detach()


@pytest.mark.slow
def test_transformers_scores_are_the_librarys_whatever_is_scored_beside_them():
    dataset("web", TEXTS)
    logits = save_bert("edu", num_labels=1)
    assert values("edu") == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
    assert values("edu", dataset("few", TEXTS[6:])) == values("edu")[6:]

    logits = save_bert("pair", id2label={0: "POSITIVE", 1: "NEGATIVE"})
    assert values("pair") == pytest.approx(logits.softmax(1)[:, 0].tolist(), abs=1e-5)
    names = {0: "a", 1: "b", 2: "c"}
    logits = save_bert("tags", id2label=names, problem_type="multi_label_classification")
    assert values("tags") == [names[number] for number in logits.argmax(1).tolist()]
    assert values("tags:c") == pytest.approx(logits.sigmoid()[:, 2].tolist(), abs=1e-5)


@pytest.mark.slow
def test_a_transformers_model_that_would_score_at_random_is_refused():
    dataset("web", TEXTS)
    save_bert("bare", head="Model")
    assert "no trained head" in refused("shardmill", "score", "web", "x=bare")
    config = Path("bare/config.json")
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    assert "classifier.bias is missing" in refused("shardmill", "score", "web", "x=bare")

    save_bert("mute")
    Path("mute/tokenizer.json").unlink()
    assert "no tokenizer" in refused("shardmill", "score", "web", "x=mute")
    Path("mute/model.safetensors").rename("mute/pytorch_model.bin")
    assert "pickled" in refused("shardmill", "score", "web", "x=mute")


def test_a_hub_name_finds_the_one_model_of_a_commit(monkeypatch, tmp_path):
    repo, commit = tmp_path / "hub/models--org--name", "1" * 40
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    model = fit_fasttext(f"{repo}/snapshots/{commit}/q.bin", ["0", "1"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    dataset("web", TEXTS)
    assert values("org/name") == [each["__label__1"] for each in predictions(model)]
    for same in (f"org/name@{commit}", "org/name/q.bin:1"):
        assert "already scored" in run("shardmill", "score", "web", f"x={same}").out
