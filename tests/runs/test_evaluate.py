import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import shardmill
from benchmarks.shards import write_shard
from shardmill.tokenizer import load_tokenizer
from tests import commands
from tests.commands import refused
from tests.datasets import byte_tokenizer, make_dataset
from tests.models import logits_of, make_run, small_model

TEXTS = ["First, a short one.", "Naïve 東京 🙂 " * 5, "x", "And the last of them all. " * 3]
DOCUMENTS = [list(text.encode()) for text in TEXTS]
STREAM = [token for document in DOCUMENTS for token in (256, *document)]


def scores(model, shards, *flags):
    return json.loads(commands.run("evaluate", model, "--shards", shards, "--json", *flags).out)


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", small_model(), byte_tokenizer())


def losses_of(tokens, seq_len=32):
    """Of each token but the first, under `small_model`, one row at a time."""
    model, rows = small_model(), range(0, len(tokens) - 1, seq_len)
    logits = torch.cat([logits_of(model, tokens[:-1][at : at + seq_len]) for at in rows])
    return F.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none").double().numpy()


def uniform_run(folder, tokenizer):
    model = small_model(vocab_size=tokenizer.vocab_size)
    model.embedding.weight.detach().zero_()
    return make_run(folder, model, tokenizer)


@pytest.mark.parametrize(("seq_len", "batch"), [(32, 2048), (32, 1), (7, 20), (1, 5)])
def test_every_token_of_val_is_scored_once(tmp_path, run, seq_len, batch):
    shards = make_dataset(tmp_path / "data", [[1, 2, 3]], DOCUMENTS, shard_size=50)
    result = scores(run, shards, "--seq-len", seq_len, "--batch-tokens", batch)
    losses, size = losses_of(STREAM, seq_len), len("".join(TEXTS).encode())
    assert (result["split"], result["tokens"], result["bytes"]) == ("val", len(STREAM) - 1, size)
    assert result["loss"] == pytest.approx(losses.mean())
    assert result["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-5)
    text = np.array(STREAM[1:]) != 256
    assert result["bpb"] == pytest.approx(losses[text].sum() / size / math.log(2))


@pytest.mark.parametrize(
    ("flags", "texts"),
    [([], TEXTS[:2]), (["--limit", 1], TEXTS[:1]), (["--limit", 2], TEXTS[:2]),
     (["--split", "train"], TEXTS[2:]), (["--split", "train", "--limit", 1], TEXTS[2:3])],
)  # fmt: skip
def test_llmc_shards_and_a_copy_in_another_vocabulary_cover_the_same_text(tmp_path, flags, texts):
    gpt2 = load_tokenizer("gpt2")
    tokens = gpt2.encode_documents(TEXTS).tokens
    (tmp_path / "llmc").mkdir()
    write_shard(tmp_path / "llmc/web_val_000000.bin", tokens[:20])  # cuts the second document
    write_shard(tmp_path / "llmc/web_train_000001.bin", tokens[20:])
    make_dataset(tmp_path / "copy", DOCUMENTS[2:], DOCUMENTS[:2])

    size = len("".join(texts).encode())
    for name, tokenizer in (("llmc", gpt2), ("copy", byte_tokenizer())):
        result = scores(uniform_run(tmp_path / f"{name}-run", tokenizer), tmp_path / name, *flags)
        bits = len(tokenizer.encode_batch(texts).tokens) * math.log2(tokenizer.vocab_size)
        assert (result["bytes"], result["bpb"]) == (size, pytest.approx(bits / size))


def test_the_space_that_sentencepiece_puts_first_is_not_counted(tmp_path):
    spec = Tokenizer(models.WordLevel({"▁one": 0, "▁three": 1, "<unk>": 2, "<s>": 3}, "<unk>"))
    spec.pre_tokenizer, spec.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    spec.add_special_tokens(["<unk>", "<s>"])
    spec.save(str(tmp_path / "tok.json"))
    tokenizer, texts = load_tokenizer(tmp_path / "tok.json"), ["one three", "three one one"]
    shards = make_dataset(
        tmp_path / "data", list(map(tokenizer.encode, texts)), tokenizer=tokenizer
    )
    assert scores(uniform_run(tmp_path / "run", tokenizer), shards)["bytes"] == len("".join(texts))


def test_bare_shards_with_the_delimiter_after_lose_no_first_token(tmp_path, run):
    np.array([*STREAM[1:], 256], "<u2").tofile(tmp_path / "val.bin")
    result = scores(run, tmp_path / "val.bin", "--shard-dtype", "uint16")
    assert result["bytes"] == len("".join(TEXTS).encode())
    assert result["loss"] == pytest.approx(losses_of([*STREAM, 256]).mean())


def test_conversations_are_kept_whole_and_scored_where_the_mask_says(tmp_path, run):
    documents = [list(range(start, start + 20)) for start in (0, 50, 100)]
    masks = [[at % 3 == 0 for at in range(20)]] * 3
    result = scores(run, make_dataset(tmp_path / "data", documents, masks=masks, shard_size=50))
    kept = np.concatenate([losses_of([256, *document])[masks[0]] for document in documents])
    assert (result["split"], result["tokens"], result["bytes"]) == ("train", 21, 21)
    assert result["loss"] == pytest.approx(kept.mean())


def test_a_run_trained_on_whole_documents_is_scored_on_them(tmp_path):
    run = make_run(tmp_path / "run", small_model(), byte_tokenizer(), packing="best-fit")
    a, b, long = [1] * 10, [2] * 12, list(range(40))
    rows = [[256, *a, 256, *b, 256], [256, *long]]
    result = scores(run, make_dataset(tmp_path / "data", [a, b, long]))
    assert result["loss"] == pytest.approx(np.concatenate(list(map(losses_of, rows))).mean())


def test_a_run_trained_with_a_document_mask_is_scored_with_one(tmp_path):
    run = make_run(tmp_path / "run", small_model(), byte_tokenizer(), document_mask=True)
    first, second = list(b"one document"), list(b"and another")
    alone = np.concatenate([losses_of([256, *first, 256]), losses_of([256, *second])])
    result = scores(run, make_dataset(tmp_path / "data", [first, second]))
    assert result["loss"] == pytest.approx(alone.mean())


def test_a_run_with_no_tokenizer_has_a_loss_but_no_bits_per_byte(tmp_path):
    run = make_run(tmp_path / "run", small_model(), None)
    np.array(STREAM, "<u2").tofile(tmp_path / "val.bin")
    result = scores(run, tmp_path / "val.bin", "--shard-dtype", "uint16")
    assert (result["loss"], result["bpb"]) == (pytest.approx(losses_of(STREAM).mean()), None)
    np.array([*STREAM, 300], "<u2").tofile(tmp_path / "val.bin")
    flags = "--shards", tmp_path / "val.bin", "--shard-dtype", "uint16"
    assert "holds id 300" in refused("evaluate", run, *flags)


def test_another_vocabulary_is_refused_with_the_way_to_convert(tmp_path, run):
    shards = make_dataset(tmp_path / "data", DOCUMENTS, tokenizer=byte_tokenizer(300))
    advice = f"`shardmill retokenize {shards} DST {run}`"
    assert advice in refused("evaluate", run, "--shards", shards)
    checkpoint = f"{run}/checkpoints/step-000001"  # it holds no tokenizer
    assert advice in refused("evaluate", checkpoint, "--shards", shards)


def test_the_plain_report_gives_the_figures_and_the_split(tmp_path, run):
    printed = commands.run("evaluate", run, "--shards", make_dataset(tmp_path / "data", DOCUMENTS))
    assert f"loss {losses_of(STREAM).mean():.4f}" in printed.out and "bits per byte" in printed.out
    assert printed.out.startswith("train ")


def test_the_call_returns_what_the_command_prints(tmp_path, run):
    shards = make_dataset(tmp_path / "data", DOCUMENTS)
    printed = scores(run, shards, "--limit", 2)
    assert shardmill.evaluate(run, shards, limit=2) == printed
    assert shardmill.Run(run).evaluate(shardmill.open(shards), limit=2) == printed
    assert "something to score on: --shards, --val-set" in refused("evaluate", run)
