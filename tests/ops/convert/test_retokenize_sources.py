"""Shards that other people made, whole, in fragments or damaged."""

import json
import os
import re

import numpy as np
import pytest
import tokenizers

import shardmill
from tests.commands import (
    contents,
    finish,
    read_llmc,
    refused,
    run,
    start,
    stream,
    write_bare,
    write_jsonl,
    write_llmc,
)
from tests.references import SMOL, expected, library_tokenizer, prose, reference

pytestmark = pytest.mark.usefixtures("inline_workers")

DOCUMENTS = prose(40)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpt2(text):
    return reference("gpt2")[0](text)


@pytest.mark.slow
def test_olmo_files_go_into_one_folder_at_once(tmp_path, styles):
    target, parts = styles["superbpe"], [prose(200, seed) for seed in range(3)]
    for number, documents in enumerate(parts):
        write_bare(tmp_path / f"{number}.npy", expected(SMOL, documents, "after"), "<u4")
    flags = [target, "--from", SMOL, "--to", "raw"]
    jobs = [start("retokenize", f"{n}.npy", f"new/{n}.npy", *flags) for n in range(3)]
    assert [finish(job).status for job in jobs] == [0, 0, 0]
    for number, documents in enumerate(parts):
        tokens = np.fromfile(f"new/{number}.npy", "<u2").tolist()
        assert tokens == expected(target, documents, "after")
    data = shardmill.open("new")
    assert len(data) == 600
    assert any(b" " in data.tokenizer.token_bytes(token).strip() for token in data[0])


@pytest.mark.parametrize(
    ("before", "after"), [([128000], [128001]), ([128000], []), ([], [128001])]
)
def test_delimiters_on_either_side_or_both(tmp_path, fitted, before, after):
    encode = reference("llama")[0]
    tokens = [token for text in DOCUMENTS for token in (*before, *encode(text), *after)]
    write_bare(tmp_path / "a.bin", tokens, "<u4")
    run("retokenize", "a.bin", "b.bin", fitted, "--from", "llama")
    assert read_llmc("b.bin") == expected(fitted, DOCUMENTS)


@pytest.mark.parametrize("to", ["llmc", "raw"])
def test_a_lone_shard_keeps_its_fragments_and_gains_no_delimiter(tmp_path, fitted, to):
    head, tail = gpt2("😀 and so it ended."), gpt2("It began with 😀")
    write_llmc(tmp_path / "a.bin", [*head[1:], *expected("gpt2", DOCUMENTS), 50256, *tail[:-1]])
    assert "kept 2 fragments" in run("retokenize", "a.bin", "b.bin", fitted, "--to", to).out
    tokens = np.fromfile("b.bin", "<u2", offset=1024 if to == "llmc" else 0)
    source, target = shardmill.load_tokenizer("gpt2"), shardmill.load_tokenizer(fitted)
    assert target.decode_bytes(tokens) == source.decode_bytes(read_llmc("a.bin"))
    assert np.sum(tokens == target.delimiter) == len(DOCUMENTS) + 1


def test_bytes_that_the_target_cannot_hold_stop_the_job_or_are_reported(tmp_path):
    write_llmc(tmp_path / "a.bin", [*gpt2("😀")[1:], 50256, *gpt2("The mill.")])
    arguments = ["retokenize", "a.bin", "b.bin", "google-t5/t5-small"]
    assert re.search("token 1: the bytes 80 .*--allow-lossy", refused(*arguments))
    assert "1 byte could not be kept" in run(*arguments, "--allow-lossy").out
    assert json.loads((tmp_path / "b.bin.shardmill/skipped.jsonl").read_text())["token"] == 1


@pytest.mark.parametrize("target", ["fitted", "superbpe", "sentencepiece"])
def test_a_stream_with_no_delimiter_is_encoded_as_one_text(tmp_path, fitted, styles, target):
    target, text = ({"fitted": fitted} | styles)[target], "\n".join(prose(900))
    write_bare(tmp_path / "a.bin", gpt2(text))
    arguments = ["a.bin", "b.bin", target, "--from", "gpt2", "--workers", 2]
    assert "--src-delimiter none" in refused("retokenize", *arguments)
    run("retokenize", *arguments, "--src-delimiter", "none")
    assert read_llmc("b.bin") == reference(target)[0](text)


def test_special_tokens_map_by_name_or_need_a_flag(tmp_path, fitted):
    source, target = library_tokenizer(SMOL), tokenizers.Tokenizer.from_file(fitted)
    target.add_special_tokens(["<|im_start|>"])
    target.save("tok.json")
    old, new = reference(SMOL)[0], reference(fitted)[0]
    opening, closing = map(source.token_to_id, ("<|im_start|>", "<|im_end|>"))
    write_bare(tmp_path / "a.bin", [0, *old("the"), opening, *old("mi"), closing, *old("ll")])
    arguments = ["a.bin", "b.bin", "tok.json", "--from", SMOL, "--overwrite"]
    assert "token 5: tok has no special token <|im_end|>" in refused("retokenize", *arguments)
    for choice, text in (("drop", "mill"), ("text", "mi<|im_end|>ll")):
        run("retokenize", *arguments, "--special-tokens", choice)
        assert read_llmc("b.bin") == [399, *new("the"), 400, *new(text)]


def test_invalid_utf8_inside_a_document_stops_or_is_kept(tmp_path, fitted):
    write_llmc(tmp_path / "a.bin", [50256, *gpt2("a"), gpt2("😀")[0], *gpt2("b"), 50256, 64])
    assert "--invalid-utf8 keep" in refused("retokenize", "a.bin", "b.bin", fitted)
    run("retokenize", "a.bin", "b.bin", fitted, "--invalid-utf8", "keep")
    data = shardmill.open("b.bin")
    assert data.tokenizer.decode_bytes(data[0][1:]) == b"a\xf0\x9f\x98b"


def test_a_wordpiece_source_decodes_as_its_reference_does(tmp_path, fitted):
    spec, text = "google-bert/bert-base-uncased", "The Miller's unbelievable grain, isn't it?"
    ids = library_tokenizer(spec).encode(text, add_special_tokens=False).ids
    write_bare(tmp_path / "a.bin", [*ids, 102] * 3)
    run("retokenize", "a.bin", "b.bin", fitted, "--from", spec, "--src-delimiter", "[SEP]")
    assert read_llmc("b.bin") == expected(fitted, [library_tokenizer(spec).decode(ids)] * 3)


@pytest.mark.parametrize(
    ("written", "dtype", "flags", "message"),
    [
        ("gpt2", "<u2", "", "does not name its vocabulary.*--from gpt2"),
        ("olmo", "<u4", "", "100257 suggests OLMo-2"),
        ("olmo", "<u4", "--from gpt2", "holds id 100,257.*Correct --from"),
        ("gpt2", "<u2", "--from llama", "does not look like llama3's.*--from gpt2"),
        ("gpt2", "<u2", "--from EleutherAI/pythia-70m", "does not look like"),
        (SMOL, "<u2", "--from gpt2", "does not look like gpt2's"),
        ("gpt2", "<u2", "--from gpt2 --src-dtype uint32", "is not uint32|not uint32"),
        ("gpt2", "<u4", "--from gpt2 --src-dtype uint16", "is not uint16"),
    ],
)
def test_a_doubtful_source_names_the_flag(tmp_path, fitted, written, dtype, flags, message):
    tokens = [5, 900, 100257] * 50 if written == "olmo" else expected(written, DOCUMENTS, "after")
    write_bare(tmp_path / "a.bin", tokens, dtype)
    assert re.search(message, refused("retokenize", "a.bin", "b.bin", fitted, *flags.split()))
    assert os.listdir() == ["a.bin"]


def test_another_vocabulary_under_gpt2s_magic_is_not_taken_for_it(tmp_path, fitted):
    write_llmc(tmp_path / "a.bin", expected(SMOL, DOCUMENTS))
    assert "never holds its delimiter 50256" in refused("retokenize", "a.bin", "b.bin", fitted)
    run("retokenize", "a.bin", "b.bin", fitted, "--from", SMOL)
    assert read_llmc("b.bin") == expected(fitted, DOCUMENTS)


@pytest.mark.parametrize("keeps_manifest", [True, False])
@pytest.mark.parametrize("damage", ["truncated", "empty", "missing", "flipped"])
def test_damage_is_named(tmp_path, fitted, damage, keeps_manifest):
    run("prep", write_jsonl(tmp_path / "t.jsonl", DOCUMENTS), "--out", "a", "--shard-size", 500)
    shard = tmp_path / "a/t_train_000003.bin"
    data = bytearray(shard.read_bytes())
    data[1100:1102] = b"\xff\xff"
    shard.write_bytes({"truncated": data[:-10], "empty": b""}.get(damage, data))
    if damage == "missing":
        shard.unlink()
    if not keeps_manifest:
        (tmp_path / "a/manifest.json").unlink()
    cause = {"missing": "missing|lacks", "flipped": "checksum|id 65,535"}.get(damage, damage)
    for command in (["retokenize", "a", "b", fitted], ["shardmill", "verify", "a"]):
        message = refused(*command)
        assert re.search(cause, message) and shard.name in message
    assert not (tmp_path / "b/manifest.json").exists()


@pytest.mark.parametrize(
    ("command", "file"),
    [
        *((command, "t_train_000003.bin") for command in ("retokenize", "raw", "jsonl")),
        *((command, "index/t_train_000003.bin.origins") for command in ("retokenize", "raw")),
    ],
)
def test_a_change_that_only_the_checksum_shows_stops_the_job(tmp_path, fitted, command, file):
    text = write_jsonl(tmp_path / "t.jsonl", ["the mill turns and the wheel turns"] * 200)
    run("prep", text, "--out", "a", "--tokenizer", fitted, "--shard-size", 400, "--val-fraction", 0)
    data = bytearray((tmp_path / "a" / file).read_bytes())
    if file.endswith(".bin"):  # one word for another: still a valid id, and still UTF-8
        tokens, (the, wheel) = read_llmc(f"a/{file}"), reference(fitted)[0]("the wheel")[:2]
        at = 1024 + 2 * tokens.index(the)
        data[at : at + 2] = wheel.to_bytes(2, "little")
    else:
        data[5] ^= 1  # a row's number
    (tmp_path / "a" / file).write_bytes(data)
    arguments = [fitted] if command == "retokenize" else ["--to", command]
    name = "retokenize" if command == "retokenize" else "convert"
    assert f"{file} is damaged: its checksum" in refused("shardmill", name, "a", "b", *arguments)
    assert not list(tmp_path.glob("b/*.json*"))


def test_dst_is_kept_unless_overwrite_and_src_is_never_harmed(tmp_path, fitted):
    source = write_llmc(tmp_path / "data/a.bin", expected("gpt2", DOCUMENTS))
    (tmp_path / "b.bin").write_bytes(b"precious")
    (tmp_path / "soft.bin").symlink_to(source)
    (tmp_path / "hard.bin").hardlink_to(source)
    before = contents(tmp_path)
    assert "--overwrite" in refused("retokenize", source, "b.bin", fitted)
    for same in (source, "soft.bin", "hard.bin", "data/../data/a.bin"):
        assert "source itself" in refused("retokenize", source, same, fitted, "--overwrite")
    assert "source itself" in refused("retokenize", "data", "data/", fitted, "--overwrite")
    assert "must be a folder" in refused("retokenize", "data", "c.bin", fitted)
    assert "must name a file" in refused("retokenize", source, "data", fitted)
    assert contents(tmp_path) == before

    run("retokenize", source, "b.bin", fitted, "--overwrite")
    assert "nothing to do" in run("retokenize", source, "b.bin", fitted).out
    assert "TOKENIZER was fitted" in refused("retokenize", source, "b.bin", "gpt2")


def test_overwrite_spares_a_dataset_that_the_source_links_to(tmp_path, fitted):
    run("prep", write_jsonl(tmp_path / "t.jsonl", DOCUMENTS), "--out", "a")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/x.bin").symlink_to(tmp_path / "a/t_train_000001.bin")
    assert "is an input" in refused("retokenize", "links", "a", fitted, "--overwrite")


@pytest.mark.parametrize("documents", [0, 3000], ids=["at once", "midway"])
def test_a_failed_job_does_not_claim_its_dst(tmp_path, fitted, documents):
    good = expected("gpt2", prose(documents))
    write_llmc(tmp_path / "bad.bin", [*good, 50256, gpt2("😀")[0], 64, 50256, 64])
    write_llmc(tmp_path / "good.bin", expected("gpt2", DOCUMENTS))
    refused("retokenize", "bad.bin", "new.bin", fitted, "--workers", 1)
    assert os.path.exists("new.bin.shardmill") == bool(documents)
    (tmp_path / "new.bin").write_bytes(b"precious")
    for source in ("bad.bin", "good.bin"):
        assert "new.bin exists" in refused("retokenize", source, "new.bin", fitted)


def test_a_shard_of_a_dataset_knows_both_of_its_ends(tmp_path, fitted):
    run("prep", write_jsonl(tmp_path / "t.jsonl", DOCUMENTS), "--out", "a", "--val-tokens", 99)
    pieces = []
    for name in ("t_val_000000.bin", "t_train_000001.bin"):
        assert "kept 1 fragment" in run("retokenize", f"a/{name}", name, fitted, "--to", "raw").out
        pieces += np.fromfile(name, "<u2").tolist()
    text = shardmill.load_tokenizer(fitted).decode(pieces)
    assert text == "".join(f"{document}<|endoftext|>" for document in DOCUMENTS)
    assert "says that its documents have 50256 before" in refused(
        "retokenize", "a", "b", fitted, "--src-delimiter-side", "after"
    )


def test_delimiters_only_between_documents(tmp_path, fitted):
    write_bare(tmp_path / "in/a.bin", expected("gpt2", DOCUMENTS, "after")[:-1])
    run("retokenize", "in/a.bin", "b.bin", fitted, "--from", "gpt2", "--src-whole")
    run("retokenize", "in", "out", fitted, "--from", "gpt2")
    assert read_llmc("b.bin") == stream(tmp_path / "out") == expected(fitted, DOCUMENTS)


def test_nothing_in_a_folder_is_left_out_without_a_word(tmp_path):
    for name in ("train.bin", "eval.bin", "tokens.00003", "more/a.bin"):
        write_bare(tmp_path / "in" / name, expected("gpt2", DOCUMENTS, "after"))
    ended = run("shardmill", "info", "in", "--json")
    assert {k: v["shards"] for k, v in json.loads(ended.out)["splits"].items()} == {
        "val": 1,
        "train": 2,
    }
    assert "passed over more/" in ended.err
    (tmp_path / "in/b.npy").write_text("version 1 of a pointer to a large file")
    assert "b.npy holds text" in refused("shardmill", "info", "in")
    (tmp_path / "in/b.npy").unlink()
    (tmp_path / "in/b.npy").symlink_to("gone")
    assert "b.npy is a link" in refused("shardmill", "info", "in")
