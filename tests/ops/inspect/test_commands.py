import json
import shutil

import numpy as np
import pytest
import tokenizers

from tests.commands import contents, refused, run, write_jsonl, write_llmc
from tests.references import expected, prose

pytestmark = pytest.mark.usefixtures("inline_workers")

DOCUMENTS = ["a\x1b[2Jb\r\n\u202e😀", *prose(200)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    text = write_jsonl(folder / "text.jsonl", DOCUMENTS)
    run("prep", text, "--out", folder / "data", "--shard-size", 5000, "--val-tokens", 1000)
    return folder / "data"


def test_info_counts_alike_by_index_and_by_scan(dataset, tmp_path):
    write_llmc(tmp_path / "a.bin", expected("gpt2", DOCUMENTS))
    lengths = np.array([len(expected("gpt2", [text])) for text in DOCUMENTS])
    for path in (dataset, tmp_path):
        facts = json.loads(run("shardmill", "info", path, "--json").out)
        assert (facts["tokenizer"], facts["vocab_size"]) == ("gpt2", 50257)
        assert (facts["documents"], facts["tokens"]) == (len(DOCUMENTS), lengths.sum())
        percentiles = np.percentile(lengths, [0, 50, 90, 100], method="inverted_cdf").tolist()
        assert [facts["lengths"][key] for key in ("min", "p50", "p90", "max")] == percentiles
        for bar in facts["histogram"]:
            assert bar["documents"] == np.sum((bar["from"] <= lengths) & (lengths <= bar["to"]))
        assert "64-127" in run("shardmill", "info", path).out


def test_info_sets_datasets_side_by_side(dataset, tmp_path, fitted):
    bare = write_llmc(tmp_path / "a.bin", expected("gpt2", DOCUMENTS))
    run("prep", dataset.parent / "text.jsonl", "--out", tmp_path / "small", "--tokenizer", fitted)
    paths, size = [dataset, tmp_path / "small", bare], len("".join(DOCUMENTS).encode())
    tokens = [len(expected(spec, DOCUMENTS)) for spec in ("gpt2", fitted, "gpt2")]
    listed = json.loads(run("shardmill", "info", *paths, "--json").out)
    assert [(each["tokens"], each["text_bytes"]) for each in listed] == [(n, size) for n in tokens]
    rows = [line.split()[-3:] for line in run("shardmill", "info", *paths).out.splitlines()]
    assert rows[0] == list(map(str, paths))
    assert [f"{n:,}" for n in tokens] in rows and [f"{size / n:.2f}" for n in tokens] in rows
    other = write_llmc(tmp_path / "b.bin", expected("gpt2", DOCUMENTS[:50]))
    assert run("shardmill", "info", dataset, other).out.count("%") == 1  # of other text, no share
    assert "nowhere" in refused("shardmill", "info", dataset, "nowhere")


def test_show_names_the_row_and_escapes_control_characters(dataset):
    shown = run("shardmill", "show", dataset, "--split", "val", "--doc", 0).out
    assert shown.endswith("text.jsonl, line 1\n\na\\x1b[2Jb\\r\n\\u202e😀\n")
    marked = run("shardmill", "show", dataset, "--doc", -1, "--tokens").out
    assert "line 201\n\n<|endoftext|>│No│.│ 199│" in marked
    assert "there is no document 999" in refused("shardmill", "show", dataset, "--doc", 999)


def test_verify_notices_one_flipped_bit_in_any_file(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    assert "is sound" in run("shardmill", "verify", copy).out
    for name, data in contents(copy).items():
        if name != "manifest.json":
            (copy / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
            assert name in refused("shardmill", "verify", copy)
            (copy / name).write_bytes(data)


def test_a_fitted_tokenizer_has_its_size_and_keeps_any_text(fitted):
    tokenizer, text = tokenizers.Tokenizer.from_file(fitted), "the miller \x00 한국어\r\n"
    assert tokenizer.get_vocab_size() == 400
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert len(tokenizer.encode(" the miller").ids) == 2


def test_fitting_to_a_dataset_is_fitting_to_its_text(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", DOCUMENTS)
    run("prep", text, "--out", tmp_path / "data", "--val-fraction", 0)
    flags = ["--vocab-size", 300, "--out", tmp_path / "tok.json"]
    run("shardmill", "fit-tokenizer", text, *flags)
    first = (tmp_path / "tok.json").read_bytes()
    bare = write_llmc(tmp_path / "llmc/a_train.bin", expected("gpt2", DOCUMENTS))
    for shards in (tmp_path / "data", bare, bare.parent):
        run("shardmill", "fit-tokenizer", shards, *flags, "--overwrite")
        assert (tmp_path / "tok.json").read_bytes() == first
    half = write_llmc(tmp_path / "half/a_train.bin", expected("gpt2", DOCUMENTS[:50]))
    more = write_llmc(tmp_path / "more/a_train.bin", expected("gpt2", DOCUMENTS[50:120]))
    rest = write_jsonl(tmp_path / "rest.jsonl", DOCUMENTS[120:])
    run("shardmill", "fit-tokenizer", half, rest, more, *flags, "--max-bytes", "1MB")  # the same
    smaller = ["--vocab-size", 280, "--out", tmp_path / "tok.json"]
    assert "--overwrite" in refused("shardmill", "fit-tokenizer", text, *smaller)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{broken}\n')
    assert "line 2" in refused("shardmill", "fit-tokenizer", tmp_path / "bad.jsonl", *flags)
