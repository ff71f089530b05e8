"""Every character of an ending is scored, also where a token holds the context's end too."""

import math

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from shardmill.evals.likelihood import score_examples
from shardmill.evals.tasks import read_tasks, task_scores
from shardmill.tokenizer import load_tokenizer
from tests.commands import run
from tests.loader.helpers import write_jsonl
from tests.models import logits_of, small_model

LINES = ["She shut the door.\nThen she left", "He lost the key to the door", "It is the end of it"]


@pytest.fixture(scope="module")
def superword(tmp_path_factory):
    folder = tmp_path_factory.mktemp("superword")
    rows = ({"text": f"{n} {LINES[n % 3]}"} for n in range(60))
    flags = "--vocab-size", "330", "--superword-from", "290", "--out", folder / "tok.json"
    run("shardmill", "fit-tokenizer", write_jsonl(folder / "text.jsonl", rows), *flags)
    return load_tokenizer(folder / "tok.json")


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """As in SentencePiece, a space is a character like any other, and one opens each text."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁the", "▁"), ("▁the▁", "d"), (".", "\n")]
    names = ["</s>", *sorted(set("".join(LINES).replace(" ", "▁"))), *map("".join, merges)]
    spec = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, merges))
    spec.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    spec.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    spec.add_special_tokens(["</s>"])
    spec.save(str(path := tmp_path_factory.mktemp("pieces") / "tok.json"))
    return load_tokenizer(path)


def scores(row, model, tokenizer, tmp_path, scoring="harness"):
    path = write_jsonl(tmp_path / "task.jsonl", [row])
    task = read_tasks({}, [str(path)], None, scoring=scoring)["task"]
    return task_scores(task, score_examples(task, model, tokenizer, 64, 2048))


def log_probabilities(model, tokens):
    """Of each token but the first."""
    return logits_of(model, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("vocabulary", ["superword", "pieces"])
def test_the_scored_tokens_spell_the_last_word(request, tmp_path, vocabulary):
    tokenizer = request.getfixturevalue(vocabulary)
    model, spanning = small_model(vocab_size=tokenizer.vocab_size, context=64), 0
    words = LINES[1].split()
    texts = [" ".join(words[:count]) for count in range(2, 8)] + ["to the  door", " door"]
    for text in texts:
        context, _, word = text.rpartition(" ")
        tokens, own = tokenizer.encode(text).tolist(), tokenizer.encode(context.rstrip()).tolist()
        start = max(n for n in range(len(tokens)) if tokens[:n] == own[:n])
        spanning += start < len(own)
        assert b"".join(map(tokenizer.token_bytes, tokens[start:])).decode().endswith(f" {word}")
        read = tokens if start else [tokenizer.delimiter, *tokens]
        expected = log_probabilities(model, read)[start - len(tokens) :].sum().item()
        found = scores({"text": text}, model, tokenizer, tmp_path)
        assert -math.log(found["perplexity"]) == pytest.approx(expected, rel=1e-4), text
        assert found["accuracy"] == 0
    assert spanning


def test_core_pays_for_a_token_that_spans_the_join_too(pieces, tmp_path):
    model = small_model(vocab_size=pieces.vocab_size, context=64)
    tokens = [pieces.delimiter, *pieces.encode("to the door").tolist()]
    assert pieces.token_bytes(tokens[-4]) == b" the d"
    expected = log_probabilities(model, tokens)[-4:].sum().item()
    found = scores({"text": "to the door"}, model, pieces, tmp_path, "core")
    assert found["bpb"] == pytest.approx(-expected / math.log(2) / len(" door"), rel=1e-4)


def test_all_choices_pay_for_the_same_part_of_the_context(pieces, tmp_path):
    """So they rank as their whole texts do. The last choice has no token across the join."""
    model = small_model(vocab_size=pieces.vocab_size, context=64)
    for question in ("She shut the", "He lost the", "It is the", "to the"):
        for choices in (["door", "the"], ["d", "the"], ["key", "the the"]):
            texts = [pieces.encode(f"{question} {choice}").tolist() for choice in choices]
            totals = [log_probabilities(model, text).sum().item() for text in texts]
            row = {"question": question, "choices": choices, "answer": totals.index(max(totals))}
            assert scores(row, model, pieces, tmp_path)["accuracy"] == 1


def test_a_line_end_that_joins_the_context_is_treated_as_the_harness_does(pieces, tmp_path):
    model = small_model(vocab_size=pieces.vocab_size, context=64)
    context = pieces.encode("She shut the door.").tolist()
    ending = pieces.encode(text := "She shut the door.\n Then").tolist()[len(context) :]
    expected = log_probabilities(model, context + ending)[-len(ending) :].sum().item()
    found = scores({"text": text}, model, pieces, tmp_path)
    assert -math.log(found["perplexity"]) == pytest.approx(expected, rel=1e-4)
