"""Each format, against the writers and readers of the project that defines it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shardmill
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Format
from tests.commands import (
    contents,
    read_llmc,
    refused,
    run,
    stream,
    write_bare,
    write_jsonl,
    write_llmc,
)
from tests.datasets import byte_tokenizer, make_dataset
from tests.references import expected, prose, reference

DOCUMENTS = prose(30)
pytestmark = [
    pytest.mark.usefixtures("inline_workers"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]
FIXTURES = Path(__file__).parents[1] / "fixtures/v1/dataset"


def each(side="after"):
    encode = reference("gpt2")[0]
    return [expected("gpt2", [text], side) if side else encode(text) for text in DOCUMENTS]


def by_megatron(folder, documents):
    pytest.importorskip("megatron.core")
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "a.bin"), np.int32)
    for tokens in documents:
        builder.add_document(tokens, [1, len(tokens) - 1])  # two sequences
    builder.finalize(str(folder / "a.idx"))


def by_datatrove(folder, documents):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(str(folder), "a.ds", tokenizer_name_or_path="gpt2")
    for tokens in documents:
        file.write(tokens, None)
    file.close()


WRITERS = {
    "llm.c": lambda folder: write_llmc(folder / "a.dat", expected("gpt2", DOCUMENTS)),
    "build-nanogpt": lambda folder: np.save(
        folder / "a_train_000001", np.array(expected("gpt2", DOCUMENTS), "<u2")
    ),
    "nanoGPT": lambda folder: write_bare(folder / "train.bin", np.concatenate(each())),
    "OLMo": lambda folder: write_bare(folder / "a.npy", np.concatenate(each()), "<u4"),
    "datatrove": lambda folder: by_datatrove(folder, each()),
    "datatrove without delimiters": lambda folder: by_datatrove(folder, each(None)),
    "Megatron": lambda folder: by_megatron(folder, each()),
    "Megatron without delimiters": lambda folder: by_megatron(folder, each(None)),
}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    text = write_jsonl(folder / "text.jsonl", DOCUMENTS)
    run("prep", text, "--out", folder / "llmc", "--shard-size", 700, "--val-fraction", 0)
    return folder / "llmc"


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_their_files_open_load_and_retokenize(tmp_path, fitted, writer):
    (source := tmp_path / "theirs").mkdir()
    WRITERS[writer](source)
    before = contents(source)
    data = shardmill.open(source, tokenizer="gpt2")
    assert [data.text(number) for number in range(len(data))] == DOCUMENTS
    batch = next(iter(shardmill.Loader(source, seq_len=data.num_tokens - 1, batch_size=1)))
    assert batch.x[0].tolist() == np.concatenate(list(data))[:-1].tolist()
    run("shardmill", "verify", source)
    run("retokenize", source, tmp_path / "new", fitted, "--from", "gpt2")
    assert stream(tmp_path / "new") == expected(fitted, DOCUMENTS)
    assert contents(source) == before


@pytest.mark.slow
def test_megatrons_reader_reads_ours(ours, tmp_path):
    pytest.importorskip("megatron.core")
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    run("shardmill", "convert", ours, tmp_path, "--to", "megatron")
    pairs = [IndexedDataset(str(path.with_suffix(""))) for path in sorted(tmp_path.glob("*.bin"))]
    assert len(pairs) > 1
    assert [pair[n].tolist() for pair in pairs for n in range(len(pair))] == each()


@pytest.mark.slow
def test_datatroves_reader_reads_ours(ours, tmp_path):
    from datatrove.pipeline.tokens.merger import load_doc_ends
    from datatrove.utils.dataset import DatatroveFileDataset

    run("shardmill", "convert", ours, tmp_path, "--to", "datatrove", "--shard-size", "1M")
    (path,), tokens = tmp_path.glob("*.ds"), np.concatenate(each()).tolist()
    assert DatatroveFileDataset(str(path), len(tokens) - 1)[0]["input_ids"].tolist() == tokens
    with open(f"{path}.index", "rb") as index:
        assert list(load_doc_ends(index)) == np.cumsum(list(map(len, each()))).tolist()


@pytest.mark.parametrize("to", ["raw", "npy", "megatron", "datatrove"])
def test_there_and_back_changes_no_shard(ours, tmp_path, to):
    run("shardmill", "convert", ours, tmp_path / "there", "--to", to)
    run("shardmill", "verify", tmp_path / "there")
    run("shardmill", "convert", tmp_path / "there", tmp_path / "back", "--to", "llmc")
    assert contents(tmp_path / "back", "*.bin") == contents(ours, "*.bin")
    load = np.load if to == "npy" else lambda path: np.fromfile(path, "<u2")
    files = [
        path for path in tmp_path.glob("there/text*") if path.suffix in (".bin", ".npy", ".ds")
    ]
    tokens = np.concatenate([load(path) for path in sorted(files)]).tolist()
    assert tokens == expected("gpt2", DOCUMENTS, "before" if to == "npy" else "after")


def test_jsonl_gives_the_text_back(ours, tmp_path):
    arguments = ["convert", ours, tmp_path / "text.jsonl", "--to", "jsonl"]
    run("shardmill", *arguments)
    lines = (tmp_path / "text.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["text"] for line in lines] == DOCUMENTS
    assert "--overwrite" in refused("shardmill", *arguments)


def test_datasets_of_version_1_still_open(tmp_path):
    texts = ["The mill turns.", "日本語 😀", "<|endoftext|> stays text", "Grain, then flour."]
    for name in ("text", "lone/part.npy"):
        run("shardmill", "verify", FIXTURES / name)
    splits = [shardmill.open(FIXTURES / "text", split) for split in ("val", "train")]
    assert sorted(data.text(n) for data in splits for n in range(len(data))) == sorted(texts)
    single = shardmill.open(FIXTURES / "lone/part.npy")
    assert sorted(single.text(n) for n in range(len(single))) == sorted(texts)
    origins = {data.text(n): data.origin(n) for data in splits for n in range(len(data))}
    assert origins[texts[3]].endswith("text.jsonl, line 4")

    stray = shutil.copy(FIXTURES / "text/text_train_000001.bin", tmp_path)
    assert (shardmill.open(stray).vocab_size, shardmill.open(stray).delimiter) == (257, 256)
    chat = shardmill.open(FIXTURES / "chat")
    (batch,) = shardmill.Loader(chat, seq_len=chat.num_tokens - 1, batch_size=1, epochs=1)
    assert chat.tokenizer.decode(batch.y[batch.y >= 0].tolist()).startswith("Flour.")


@pytest.mark.slow
def test_a_megatron_pair_by_prefix_with_some_delimiters_missing(tmp_path, fitted):
    documents = [tokens[:-1] if n in (3, 29) else tokens for n, tokens in enumerate(each())]
    by_megatron(tmp_path, documents)
    run("retokenize", tmp_path / "a", tmp_path / "b.bin", fitted, "--from", "gpt2")
    assert read_llmc(tmp_path / "b.bin") == expected(fitted, DOCUMENTS)
    for to in ("raw", "jsonl"):
        arguments = [tmp_path / "a.bin", tmp_path / "a.idx", "--to", to, "--overwrite"]
        assert "write" in refused("shardmill", "convert", *arguments, "--tokenizer", "gpt2")


def test_a_format_is_one_entry_in_the_table(tmp_path):
    def detect(file):
        return file.as_shard("toy", np.dtype("<u2"), 4) if file.head.startswith(b"TOY!") else None

    toy = Format("toy", ".toy", detect, (b"TOY!",), "before", header=lambda *_: b"TOY!")
    with mock.patch.dict(FORMATS, {"toy": toy} | FORMATS, clear=True):
        make_dataset(tmp_path, [b"ab", b"cde"], format="toy", shard_size=4)
        assert (tmp_path / "data_train_000002.toy").read_bytes() == b"TOY!c\0d\0e\0"
        (tmp_path / "manifest.json").unlink()
        data = shardmill.open(tmp_path, tokenizer=byte_tokenizer())
        assert [data.text(number) for number in range(len(data))] == ["ab", "cde"]


def test_the_errors_of_open_name_its_keywords(tmp_path):
    data = shardmill.open(write_bare(tmp_path / "a.bin", [7, 100_257, 9], "<u4"))
    with pytest.raises(shardmill.ShardmillError, match='which is tokenizer="allenai/dolma2'):
        data.text(0)
