"""Retokenizing gives what preparing the text would have given."""

import functools

import pytest
from hypothesis import given, settings, strategies

import shardmill
from tests.commands import contents, manifest, run, stream, write_jsonl
from tests.references import AWKWARD, SMOL, expected, prose, texts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline_workers")]
# It keeps its engine, which takes seconds to start. SmolLM2's lacks a few bytes.
load = functools.cache(lambda spec: shardmill.load_tokenizer(spec, allow_lossy=spec == SMOL))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("gpt2", "llama"),
        ("llama", "gpt2"),
        ("gpt2", SMOL),
        ("llama", "fitted"),
        ("fitted", "gpt2"),
        ("fitted", "superbpe"),
        ("sentencepiece", "fitted"),
        ("superbpe", "sentencepiece"),
    ],
)
@settings(max_examples=8)
@given(
    documents=strategies.lists(texts, min_size=5, max_size=15),
    shard_size=strategies.integers(37, 200),
)
def test_the_same_shards_and_index(
    source, target, fitted, styles, tmp_path_factory, documents, shard_size
):
    source, target = (({"fitted": fitted} | styles).get(name, name) for name in (source, target))
    folder = tmp_path_factory.mktemp("equal")
    documents = [text.replace("▁", "_") for text in documents]  # SentencePiece's own space
    text = write_jsonl(folder / "text.jsonl", [*documents, *AWKWARD, "".join(AWKWARD) * 3])
    for name, spec in (("a", source), ("b", target)):
        shardmill.prepare(text, folder / name, load(spec), shard_size=shard_size, val_fraction=0.3)
    shardmill.retokenize(folder / "a", folder / "c", load(target), src_tokenizer=load(source))
    ours, prepared = contents(folder / "c"), contents(folder / "b")
    assert ours | {"manifest.json": b""} == prepared | {"manifest.json": b""}
    for count in ("documents", "tokens", "text_bytes"):
        assert manifest(folder / "c")["counts"][count] == manifest(folder / "b")["counts"][count]


@pytest.mark.parametrize("keeps_manifest", [True, False])
def test_a_document_that_crosses_from_val_is_joined_and_stays_there(
    tmp_path, fitted, keeps_manifest
):
    documents = ["😀" * 40, *prose(30)]
    text = write_jsonl(tmp_path / "text.jsonl", documents)
    run("prep", text, "--out", tmp_path / "a", "--shard-size", 37, "--val-tokens", 20)
    if not keeps_manifest:
        (tmp_path / "a/manifest.json").unlink()
    run("retokenize", tmp_path / "a", tmp_path / "b", fitted)
    assert stream(tmp_path / "b", "val") == expected(fitted, documents[:1])
    assert stream(tmp_path / "b", "train") == expected(fitted, documents[1:])
    origin = "text.jsonl, line 2" if keeps_manifest else "text_train_000002.bin, token 25"
    assert shardmill.open(tmp_path / "b").origin(0).endswith(origin)


def test_tiny_shakespeares_gpt2_pair_becomes_its_llama_stream(tinyshakespeare, tmp_path):
    for spec in ("gpt2", "llama"):
        flags = ["--input", tinyshakespeare, "--tokenizer", spec, "--out", tmp_path / spec]
        run("prep", "tinyshakespeare", *flags)
    (tmp_path / "llmc").mkdir()
    for split in ("val", "train"):
        next(tmp_path.glob(f"gpt2/*{split}*.bin")).rename(tmp_path / f"llmc/tiny_{split}.bin")
    summary = run("retokenize", tmp_path / "llmc", tmp_path / "out", "llama").out
    assert stream(tmp_path / "out") == stream(tmp_path / "llama")
    for fact in ("7,222 documents", "1.12 MB", "338,028 tokens", "3.30 bytes", "308,992", "3.61"):
        assert fact in summary
