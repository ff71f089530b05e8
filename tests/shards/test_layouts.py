"""Other people's layouts are known for what they are, or refused by name."""

import gzip
import json
import pickle
import re
import shutil
import struct

import numpy as np
import pytest

import shardmill
from tests.commands import read_llmc, refused, run, stream, write_bare, write_llmc
from tests.datasets import byte_tokenizer
from tests.references import SMOL, expected, prose, reference
from tests.shards.layouts import (
    in_rows,
    with_offsets,
    write_datatrove,
    write_dolma,
    write_litdata,
    write_megatron,
)

pytestmark = pytest.mark.usefixtures("inline_workers")

TEXTS = prose(24)
EOS = 50256


@pytest.fixture
def documents():
    return [expected("gpt2", [text], "after") for text in TEXTS]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(path, **keywords):
    data = shardmill.open(path, **keywords)
    return [data.text(number) for number in range(len(data))]


def info(*arguments):
    return json.loads(run("shardmill", "info", *arguments, "--json").out)


@pytest.mark.parametrize(
    ("dtype", "kind"), [("<u2", "tensor:20"), ("<i4", "tensor:16"), ("<i8", "numpy:3")]
)
def test_litdata_chunks_are_read_without_their_offsets(tmp_path, documents, dtype, kind):
    chunks = [documents[n : n + 2] for n in range(0, 24, 2)]
    write_litdata(tmp_path / "in", chunks, dtype, f"no_header_{kind}")
    assert texts("in") == TEXTS
    assert texts("in/chunk-0-10.bin") == TEXTS[20:22]
    (batch,) = shardmill.Loader("in", seq_len=sum(map(len, documents)) - 1, batch_size=1, epochs=1)
    assert batch.y[0].tolist() == np.concatenate(documents)[1:].tolist()
    (tmp_path / "in/chunk-0-11.bin").unlink()
    assert "chunk-0-11.bin is missing" in refused("shardmill", "verify", "in")


@pytest.mark.parametrize(
    "fault", ["no index", "cut", "compression", "floats", "not TokensLoader", "unlisted"]
)
def test_other_litdata_is_refused(tmp_path, documents, fault):
    config = {
        "compression": {"compression": "zstd"},
        "floats": {"kind": "no_header_tensor:8"},
        "not TokensLoader": {"item_loader": "PyTreeLoader"},
    }
    write_litdata(tmp_path, [documents], **config.get(fault, {}))
    chunk = tmp_path / "chunk-0-0.bin"
    if fault == "no index":
        (tmp_path / "index.json").unlink()
    elif fault == "cut":
        chunk.write_bytes(chunk.read_bytes()[:-2])
    elif fault == "unlisted":
        chunk = chunk.rename("tokens.bin")
    for path in (tmp_path, chunk):
        assert ("truncated" if fault == "cut" else "litData") in refused(
            "shardmill", "verify", path
        )


ROWS = [bytes(range(40))] * 3
NOT_TOKENS = {
    "MosaicML MDS": ("shard.00000.mds", with_offsets(ROWS, b'{"column_encodings": ["bytes"]}')),
    "MDS shard": ("renamed.bin", with_offsets(ROWS, b'{"column_encodings": ["bytes"]}')),
    "TinyLlama": ("a_0000000000.bin", b"LITPKDS" + struct.pack("<QBQ", 1, 8, 60) + ROWS[0] * 3),
    "safetensors": ("a.bin", struct.pack("<Q", 8) + b'{"a": 1}' + ROWS[0]),
    "HDF5": ("a.bin", b"\x89HDF\r\n\x1a\n" + ROWS[0]),
    "pickle": ("a.bin", pickle.dumps(list(range(300)), 4).ljust(1000, b"\0")),
    "evaluation task of llm.c": ("hellaswag_val.bin", struct.pack("<i", 20240522) + bytes(2000)),
    "git lfs pull": (
        "a.npy",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    ),
    "mask of zeros and ones": ("label_mask.npy", bytes([0] * 40 + [1] * 40)),
}


@pytest.mark.parametrize("name", NOT_TOKENS)
def test_what_is_not_tokens_is_refused_by_name(tmp_path, name):
    file, data = NOT_TOKENS[name]
    (tmp_path / file).write_bytes(data)
    for path in (tmp_path, file):
        assert name in refused("shardmill", "verify", path)


@pytest.mark.parametrize("name", ["train_mask.bin", "train_offsets.npy", "train_labels.bin"])
def test_an_unknown_array_beside_tokens_is_no_shard(tmp_path, documents, name):
    write_bare(tmp_path / "train.bin", np.concatenate(documents))
    write_bare(tmp_path / name, range(300))
    assert f"{name} seems to describe train.bin" in refused("shardmill", "info", ".")
    assert texts("train.bin") == TEXTS


def test_shards_that_only_have_such_a_word_in_their_name_are_read(tmp_path, documents):
    write_megatron(tmp_path / "drug_label_text_document", documents[:9])
    write_megatron(tmp_path / "pubmed_text_document", documents[9:])
    write_megatron(tmp_path / "pubmed_label_document", [[5, EOS]] * 15)  # --json-keys text label
    assert texts(".") == TEXTS
    assert "passed over pubmed_label_document.bin" in run("shardmill", "info", ".").err


def with_masks(folder, layout, documents, masks):
    """Returns the file of tokens, and that of the mask."""
    if layout.startswith("neox"):
        key = {"neox chat": "messages", "neox text": "text"}[layout]
        label = "c_messages_label" if key == "messages" else "c_label"
        write_megatron(folder / f"c_{key}_document", documents, dtype="<i4")
        labels = [np.where(mask, ids, -100) for ids, mask in zip(documents, masks, strict=True)]
        write_megatron(folder / f"{label}_document", labels, dtype="<i4")
        return f"c_{key}_document.bin", f"{label}_document.bin"
    names = {
        "olmo": ("input_ids.npy", "label_mask.npy"),
        "open-instruct": ("token_ids_part_0000.npy", "labels_mask_part_0000.npy"),
        "numpy": ("input_ids.npy", "label_mask.npy"),
        "datatrove": ("a.ds", "a.ds.loss"),
    }[layout]
    write = {"open-instruct": write_dolma, "datatrove": write_datatrove}.get(layout)
    if write:
        write(folder / names[0], documents)
    else:
        write_bare(folder / names[0], np.concatenate(documents))
    mask = np.concatenate(masks).astype(bool)
    np.save(folder / names[1], mask) if layout == "numpy" else mask.tofile(folder / names[1])
    return names


@pytest.mark.parametrize(
    "layout", ["neox chat", "neox text", "olmo", "open-instruct", "numpy", "datatrove"]
)
def test_a_loss_mask_decides_what_is_trained(tmp_path, documents, fitted, layout):
    masks = [np.arange(len(tokens)) > 2 for tokens in documents]
    tokens, mask = with_masks(tmp_path / "in", layout, documents, masks)
    targets = np.where(np.concatenate(masks), np.concatenate(documents), -100)[1:]
    for path in ("in", f"in/{tokens}"):
        assert texts(path) == TEXTS
        (batch,) = shardmill.Loader(
            path, seq_len=len(targets), batch_size=1, epochs=1, packing="concat"
        )
        assert batch.y[0].tolist() == targets.tolist()
    assert "passed over" not in run("shardmill", "verify", "in").err
    assert mask in refused("retokenize", "in", "out", fitted, "--from", "gpt2")
    assert "--drop-mask" in refused("shardmill", "convert", "in", "out", "--to", "raw")
    run("shardmill", "convert", "in", "out", "--to", "datatrove")
    (written,) = tmp_path.glob("out/*.ds.loss")
    assert written.read_bytes() == np.concatenate(masks).tobytes()
    if layout.startswith("neox"):
        assert "holds labels" in refused("shardmill", "info", f"in/{mask}")
    (path := tmp_path / "in" / mask).write_bytes(path.read_bytes()[:-4])
    assert f"{mask} is no loss mask for" in refused("shardmill", "info", "in")


def test_a_mask_of_ones_does_not_stop_retokenizing(tmp_path, documents, fitted):
    with_masks(tmp_path / "in", "datatrove", documents, [np.ones(len(d)) for d in documents])
    run("retokenize", "in", "out", fitted, "--from", "gpt2")
    assert stream(tmp_path / "out") == expected(fitted, TEXTS)
    write_datatrove(tmp_path / "in/b.ds", documents)
    assert "b.ds has none" in refused("shardmill", "info", "in")


def test_labels_that_are_other_ids_are_refused(tmp_path, documents):
    write_megatron(tmp_path / "c_text_document", documents, dtype="<i4")
    write_megatron(tmp_path / "c_label_document", [d[::-1] for d in documents], dtype="<i4")
    assert "neither -100 nor" in refused("shardmill", "verify", ".")


def test_index_maps_are_passed_over(tmp_path, documents):
    write_megatron(tmp_path / "c_text_document", documents)
    (tmp_path / "c_text_document/cache/GPTDataset_indices").mkdir(parents=True)
    maps = [
        "c_text_document_train_0_indexmap_9ns_32sl_1s_packedpi_ac_sample_idx.npy",
        "c_text_document_valid_indexmap_100mns_512msl_0.10ssp_1234s.npy",
        f"{'a1' * 16}_shuffle_idx.npy",
        f"{'a1' * 16}-GPTDataset-train-document_index.npy",
    ]
    for name in maps:
        np.save(name, np.arange(24, dtype=np.int32))
        assert "index map" in refused("shardmill", "info", name)
    assert texts(".") == texts("c_text_document") == TEXTS


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_dolmas_sidecar_says_where_documents_are(tmp_path, documents, fitted, dtype):
    documents[3], documents[14] = documents[3][:-1], documents[14][:-1]
    write_dolma(tmp_path / "in/part-0.npy", documents[:10], dtype)
    write_dolma(tmp_path / "in/part-1.npy", documents[10:], dtype)
    assert texts("in") == TEXTS
    assert texts("in/part-1.npy") == TEXTS[10:]
    ended = run("retokenize", "in", "out", fitted, "--from", "gpt2", "--src-delimiter", EOS)
    assert stream(tmp_path / "out") == expected(fitted, TEXTS) and "passed over" not in ended.err
    (tmp_path / "in/part-1.csv.gz").unlink()
    assert "part-1.npy lacks the index" in refused("shardmill", "info", "in")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (gzip.compress(b"0,4\n4,9\n"), "ends at token 9"),
        (gzip.compress(b"0,4\n5,10\n"), "gap or an overlap at row 2"),
        (gzip.compress(b"0,4\n4,x\n"), "is damaged"),
        (gzip.compress(b"0,4\n4,10\n")[:-6], "is damaged"),
        (b"0,4\n4,10\n", "is not gzip"),
    ],
    ids=range(5),
)
def test_a_sidecar_that_does_not_fit_is_refused(tmp_path, rows, message):
    write_bare(tmp_path / "a.npy", [500, 600, 700, 800, EOS] * 2)
    (tmp_path / "a.csv.gz").write_bytes(rows)
    assert re.search(f"a.csv.gz .*{message}", refused("shardmill", "verify", "."))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\nThe mill\n"))
    assert info(".")["documents"] == 2


def test_a_changed_index_is_a_changed_input_and_a_copied_one_is_not(tmp_path, documents):
    write_dolma(tmp_path / "in/a.npy", documents)
    arguments = ["shardmill", "convert", "in", "out", "--to", "raw"]
    run(*arguments)
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    assert "nothing to do" in run("shardmill", "convert", "copy", *arguments[3:]).out
    write_dolma(tmp_path / "b.npy", [documents[0] + documents[1], *documents[2:]])
    shutil.copy("b.csv.gz", "in/a.csv.gz")
    assert "a.csv.gz has changed" in refused(*arguments)
    (tmp_path / "in/a.csv.gz").unlink()
    run(*arguments, "--overwrite")
    shutil.copy("b.csv.gz", "in/a.csv.gz")
    assert "a.csv.gz is new" in refused(*arguments)


PACKED = {
    "rows": lambda documents: (in_rows(documents, 128), None),
    "rows, and no documents": lambda documents: (in_rows(documents, 128), [0]),
    "merged rows": lambda documents: (
        in_rows(documents[:9], 99) + in_rows(documents[9:], 99),
        None,
    ),
    "no documents": lambda documents: (documents, [0]),
}


@pytest.mark.parametrize("flags", [[], ["--src-delimiter", EOS]], ids=["unasked", "asked"])
@pytest.mark.parametrize("layout", PACKED)
def test_megatrons_rows_are_not_taken_for_documents(tmp_path, documents, fitted, layout, flags):
    write_megatron(tmp_path / "a", *PACKED[layout](documents))
    assert texts("a") == TEXTS
    run("retokenize", "a", "b.bin", fitted, "--from", "gpt2", *flags)
    assert read_llmc("b.bin") == expected(fitted, TEXTS)


def test_a_loader_says_which_call_takes_the_delimiter(tmp_path, documents, capsys):
    write_megatron(tmp_path / "rows", documents, [0, 24])
    shardmill.Loader(tmp_path / "rows.bin", seq_len=8, batch_size=1, prefetch=0).close()
    assert f"with shardmill.open's delimiter={EOS}" in capsys.readouterr().err


@pytest.mark.parametrize("ends", [[0, 24], range(0, 25, 3)], ids=["one", "several"])
def test_whole_documents_in_rows_need_a_flag_to_be_written_elsewhere(
    tmp_path, documents, fitted, ends
):
    write_megatron(tmp_path / "a", documents, ends)
    assert f"split them there with --delimiter {EOS}" in run("shardmill", "info", "a").err
    assert info("a")["documents"] == len(ends) - 1
    assert texts("a", delimiter=EOS) == TEXTS
    arguments = ["retokenize", shardmill.open("a").path, "b.bin", fitted, "--from", "gpt2"]
    assert "--src-delimiter none" in refused(*arguments)
    assert "--delimiter none" in refused("shardmill", "convert", "a", "b.bin", "--to", "raw")
    run(*arguments, "--src-delimiter", "none")
    data = shardmill.retokenize(
        shardmill.open("a", tokenizer="gpt2", delimiter=EOS), "c.bin", fitted
    )
    assert (len(shardmill.open("b.bin")), len(data)) == (len(ends) - 1, 24)


def test_an_index_of_documents_is_trusted_over_a_stray_delimiter_or_padding(tmp_path, documents):
    width = max(map(len, documents)) + 1
    write_megatron(tmp_path / "padded", [d + [EOS] * (width - len(d)) for d in documents])
    documents[5].insert(2, EOS)
    write_megatron(tmp_path / "stray", documents)
    for name in ("padded", "stray"):
        assert info(name)["documents"] == info(name, "--delimiter", EOS)["documents"] == 24


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("vocabulary", ["bytes", "fitted", SMOL, "EleutherAI/pythia-70m"])
def test_llmcs_header_does_not_name_another_vocabulary(tmp_path, fitted, vocabulary, dtype):
    tokenizer = {"bytes": byte_tokenizer(), "fitted": fitted}.get(vocabulary, vocabulary)
    tokenizer = shardmill.load_tokenizer(tokenizer)
    tokens = [t for text in TEXTS for t in (tokenizer.delimiter, *tokenizer.encode(text))]
    write_llmc(tmp_path / "a.bin", tokens, dtype)
    for flags in ([], ["--delimiter", tokenizer.delimiter]):
        assert info("a.bin", *flags)["tokenizer"] is None
        assert "does not name its vocabulary" in refused("shardmill", "show", "a.bin", *flags)
    assert "does not name its vocabulary" in run("shardmill", "verify", "a.bin").out
    assert len(shardmill.open("a.bin", tokenizer=tokenizer)) == 24


@pytest.mark.parametrize(("spec", "dtype"), [("gpt2", "<u2"), ("llama", "<u4")])
def test_small_shards_of_llmcs_own_vocabularies_are_still_known(tmp_path, spec, dtype):
    tokenizer = shardmill.load_tokenizer(spec)
    kinds = {
        "a short document": expected(spec, ["a b"]),
        "the middle of a book": reference(spec)[0](" ".join(TEXTS)),
        "a few words of it": reference(spec)[0]("and so the mill turns"),
        "random ids": np.random.default_rng(0).integers(0, tokenizer.vocab_size - 300, 3000),
    }
    for kind, tokens in kinds.items():
        assert info(write_llmc(tmp_path / "a.bin", tokens, dtype))["tokenizer"] == tokenizer.name, (
            kind
        )


@pytest.mark.parametrize("write", [write_bare, write_llmc])
def test_convert_checks_a_vocabulary_that_it_only_infers(tmp_path, write):
    """Another vocabulary may have GPT-2's size and delimiter."""
    theirs = [token or EOS for token in expected(SMOL, TEXTS)]
    write(tmp_path / "theirs.bin", theirs)
    message = refused("shardmill", "convert", "theirs.bin", "a.jsonl", "--to", "jsonl")
    assert "does not look like gpt2's" in message and "--tokenizer" in message
    write(tmp_path / "val.bin", expected("gpt2", TEXTS))
    run("shardmill", "convert", "val.bin", "a.jsonl", "--to", "jsonl")
    rows = map(json.loads, (tmp_path / "a.jsonl").read_bytes().splitlines())
    assert list(rows) == [{"text": text, "split": "val"} for text in TEXTS]


def test_a_test_file_stays_out_whatever_the_others_are_called(tmp_path, documents):
    write_bare(tmp_path / "part-0.bin", np.concatenate(documents[:20]))
    write_bare(tmp_path / "test.bin", np.concatenate(documents[20:]))
    assert (texts("."), texts("test.bin")) == (TEXTS[:20], TEXTS[20:])


def test_nanogpts_pickle_is_named_and_never_opened(tmp_path):
    write_bare(tmp_path / "train.bin", np.arange(1000) % 65)
    (tmp_path / "meta.pkl").write_bytes(b"cos\nmkdir\n(S'unpickled'\ntR.")
    assert "meta.pkl is a pickle" in refused("shardmill", "show", ".")
    assert "is a pickle" in refused("shardmill", "show", ".", "--tokenizer", "meta.pkl")
    assert shardmill.open(".").vocab_size == 65 and not (tmp_path / "unpickled").exists()
