"""Exact, compatible, reproducible, accounted for, and no leak."""

import functools
import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings, strategies

import shardmill
from tests.commands import contents, manifest, read_llmc, stream, write_jsonl, write_llmc
from tests.references import SMOL, expected, prose, texts

load = functools.cache(shardmill.load_tokenizer)  # with its engine, which takes seconds to start


def prep(source, out, tokenizer, **settings):
    shardmill.prepare(source, out, load(tokenizer), **settings)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["gpt2", "llama"])
@given(
    documents=strategies.lists(texts, min_size=20, max_size=40),
    shard_size=strategies.integers(100, 400),
)
def test_shards_are_the_references_tokens_as_llmc_writes_them(
    inline_workers, spec, tmp_path_factory, documents, shard_size
):
    folder = tmp_path_factory.mktemp("exact")
    documents = [*documents, "longer than a shard, " * 100]
    source = write_jsonl(folder / "text.jsonl", documents)
    out = prep(source, folder / "out", spec, shard_size=shard_size, val_tokens=shard_size)
    tokens = expected(spec, documents)
    for number, start in enumerate(range(0, len(tokens), shard_size)):
        name = f"text_{'train' if number else 'val'}_{number:06}.bin"
        dtype = "<u2" if spec == "gpt2" else "<u4"
        write_llmc(folder / "llmc" / name, tokens[start : start + shard_size], dtype)
    assert contents(out, "*.bin") == contents(folder / "llmc")
    assert spec == "gpt2" or max(tokens) > 65_535


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "val", "train"),
    [
        (
            "gpt2",
            "fe99db720dc7c83e694806d4e047a952909411da1daccde4ccc2e55f40882a62",
            "8a70606be574040c26d225694f5f9759973b419852d22f7fe5c118e1b359dcc8",
        ),
        (
            "llama",
            "9b740aafe195e921270b29e385bfc44d3d09c5b77f341221289dbd01847b37e6",
            "815e09bd8a6c6308b1c0dadcc01bda23bd46e3f8a38630a982b3a62e38cda80d",
        ),
    ],
)
def test_tiny_shakespeare_has_llmcs_checksums(tinyshakespeare, tmp_path, spec, val, train):
    prep("tinyshakespeare", tmp_path, spec, input=tinyshakespeare)
    files = sorted(tmp_path.glob("*.bin"))
    assert [hashlib.sha256(file.read_bytes()).hexdigest() for file in files] == [train, val]


def test_a_stream_that_fills_its_shards_exactly_leaves_no_empty_one(tmp_path, fitted):
    documents = prose(10) * 3
    size = len(expected(fitted, prose(10)))
    source = write_jsonl(tmp_path / "text.jsonl", documents)
    out = prep(source, tmp_path / "out", fitted, shard_size=size, val_fraction=0)
    assert [len(read_llmc(file)) for file in out.glob("*.bin")] == [size] * 3
    data = shardmill.open(out)
    assert [data.text(number) for number in range(len(data))] == documents


def test_a_stray_shard_of_another_vocabulary_is_not_taken_for_gpt2(tmp_path):
    out = prep(write_jsonl(tmp_path / "text.jsonl", prose(5)), tmp_path / "out", SMOL)
    stray = (out / "text_train_000001.bin").rename(tmp_path / "stray.bin")
    assert (shardmill.open(stray).delimiter, shardmill.open(stray).vocab_size) == (0, 49152)
    with pytest.raises(shardmill.ShardmillError, match="not in gpt2's vocabulary"):
        shardmill.open(stray, tokenizer="gpt2")


@pytest.mark.slow
@settings(max_examples=8)
@given(seed=strategies.integers(0, 999), shard_size=strategies.integers(10_000, 60_000))
def test_workers_and_engine_change_no_byte(
    inline_workers, tmp_path_factory, fitted, seed, shard_size
):
    folder, documents = tmp_path_factory.mktemp("same"), prose(800, seed)
    write_jsonl(folder / "in/a.jsonl", documents[:350])
    pq.write_table(pa.table({"text": documents[350:700]}), folder / "in/b.parquet", 70)
    for start in range(700, 800, 20):
        write_jsonl(folder / f"in/c{start}.jsonl", documents[start : start + 20])
    flags = {"shard_size": shard_size, "val_fraction": 0.3}
    one = prep(folder / "in", folder / "one", fitted, **flags, workers=1)
    for name, more in (("three", {"workers": 3}), ("slow", {"engine": "reference"})):
        assert contents(prep(folder / "in", folder / name, fitted, **flags, **more)) == contents(
            one
        )

    def is_val(text):
        return xxhash.xxh3_64_intdigest(text.encode()) / 2**64 < 0.3

    assert stream(one, "val") == expected(fitted, filter(is_val, documents))
    assert stream(one, "train") == expected(fitted, [t for t in documents if not is_val(t)])


@pytest.mark.slow
@given(documents=strategies.lists(texts, min_size=30, max_size=60, unique=True))
def test_copies_fall_on_one_side_in_every_vocabulary(
    inline_workers, tmp_path_factory, fitted, documents
):
    folder, held_out = tmp_path_factory.mktemp("leak"), []
    source = write_jsonl(folder / "text.jsonl", documents + documents[::-1])
    for number, spec in enumerate(("gpt2", fitted)):
        out = prep(source, folder / str(number), spec, val_fraction=0.4)
        val, train = (shardmill.open(out, split) for split in ("val", "train"))
        held_out.append([val.text(n) for n in range(len(val))])
        assert {train.text(n) for n in range(len(train))} == set(documents) - set(held_out[-1])
    assert held_out[0] == held_out[1]


@pytest.mark.slow
@given(faults=strategies.dictionaries(strategies.integers(0, 1499), strategies.integers(0, 2)))
def test_every_row_is_a_document_or_counted(inline_workers, tmp_path_factory, fitted, faults):
    folder, documents = tmp_path_factory.mktemp("rows"), prose(1500, words=25)
    faults |= {1400: 2}
    bad = ['{"text": null}', '{"text": ""}', '{"text": "cut']
    lines = [
        bad[faults[n]] if n in faults else json.dumps({"text": documents[n]}) for n in range(1500)
    ]
    (folder / "text.jsonl").write_text("\n".join(lines))
    out = prep(folder / "text.jsonl", folder / "out", fitted, on_error="skip", val_fraction=0)

    counts, kept = manifest(out)["counts"], [n for n in range(1500) if n not in faults]
    assert counts["rows"] == 1500 == counts["documents"] + sum(counts["skipped"].values())
    assert counts["text_bytes"] == sum(len(documents[n].encode()) for n in kept)
    assert stream(out) == expected(fitted, [documents[n] for n in kept])
    report = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert [entry["line"] - 1 for entry in report] == sorted(n for n in faults if faults[n] == 2)
    data = shardmill.open(out)
    for number in np.linspace(0, len(kept) - 1, 40, dtype=int):
        assert data.origin(number) == f"{folder}/text.jsonl, line {kept[number] + 1}"
