"""Which files a source stands for."""

import gzip
import os
import re

import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import find_inputs
from tests.readers.reading import jsonl, read, write

ROWS = jsonl(["a", "b"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(*sources):
    return [os.path.relpath(file.path) for file in find_inputs(sources)]


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (
            ["a.jsonl", "b/c.PARQUET", "d.csv.gz"],
            ["README.md", "LICENSE", "dataset_info.json", "a.jsonl.bak", "make.py", "_SUCCESS"],
        ),
        (["a.txt", "b.md"], [".DS_Store", ".git/config", "__MACOSX/a.txt", "README.md"]),
        (["a.md", "guide/README.md"], ["README.md"]),
        (["README.md", "a.py", "b.c", "c.rs"], ["fixture.json"]),
        (["a.txt"], ["out/web_train_000001.bin", "out/manifest.json", "out/tokenizer.json"]),
        (["README.md"], []),
    ],
    ids=["dataset", "hidden", "pages", "repository", "our own output", "nothing else"],
)
def test_a_folder_gives_its_data_and_names_the_rest(tmp_path, capsys, data, others):
    for name in data + others:
        write(tmp_path / name, "some words")
    assert found(".") == data
    assert ("passed over" in capsys.readouterr().err) == bool(others)


@pytest.mark.parametrize("name", ["c4.json.gz", "a.csv"])
@pytest.mark.parametrize("suffix", ["py", "md"])
def test_one_large_table_outweighs_many_small_files(tmp_path, name, suffix):
    write(tmp_path / name, ROWS * 100)
    for n in range(5):
        write(tmp_path / f"{n}.{suffix}", "some words")
    assert name in found(".")


def test_a_file_with_no_extension_is_looked_into(tmp_path):
    write(tmp_path / "part-00000", gzip.compress(ROWS.encode()))
    write(tmp_path / "image", b"\x89PNG\r\n")
    assert found(".") == ["part-00000"]


def test_sources_keep_their_order_and_repeats_are_read_once(tmp_path, capsys):
    for name in ("z.jsonl", "d/b.jsonl", "d/e/a.jsonl", "d/README.md", "x[1].txt"):
        write(tmp_path / name, ROWS)
    assert found("z.jsonl", "**/*.jsonl") == ["z.jsonl", "d/b.jsonl", "d/e/a.jsonl"]
    assert "1 repeat" in capsys.readouterr().err
    assert found("d/*") == ["d/b.jsonl", "d/e/a.jsonl"]
    assert found("d/*.md", "x[1].txt") == ["d/README.md", "x[1].txt"]
    assert found(f"file://{tmp_path}/z.jsonl") == ["z.jsonl"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path / "d/a.jsonl", ROWS)
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    assert found("d") == ["d/a.jsonl"]
    (tmp_path / "d/b.jsonl").symlink_to("gone")
    with pytest.raises(ShardmillError, match=r"b\.jsonl is a link to a file that is gone"):
        found("d")


def test_a_file_is_read_once_however_many_links_lead_to_it(tmp_path, capsys):
    original = write(tmp_path / "d/a.jsonl", ROWS)
    write(tmp_path / "d/copy.jsonl", ROWS)
    (tmp_path / "d/hard.jsonl").hardlink_to(original)
    (tmp_path / "d/soft.jsonl").symlink_to(original)
    (tmp_path / "d/0123abc").symlink_to(original)
    (tmp_path / "e").symlink_to("d")
    assert found("d") == ["d/a.jsonl", "d/copy.jsonl"]
    assert "3 repeats" in capsys.readouterr().err
    assert found("e/soft.jsonl", "d", "e", "*/*.jsonl") == ["e/soft.jsonl", "d/copy.jsonl"]


@pytest.mark.parametrize("source", ["cache", "cache/*", "cache/**"])
@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "train.txt"])
def test_a_folder_of_the_hubs_cache(tmp_path, name, source):
    snapshot = tmp_path / "cache/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    write(tmp_path / "cache/refs/main", snapshot.name)
    for n, link in enumerate([name, "README.md", ".gitattributes"]):
        (snapshot / link).symlink_to(write(tmp_path / f"cache/blobs/{n}f", ROWS))
    assert found(source) == [os.path.relpath(snapshot / name)]


def test_dolmas_attributes_are_not_documents(tmp_path):
    write(tmp_path / "v1/documents/0.jsonl", ROWS)
    write(tmp_path / "v1/attributes/lang/0.jsonl", '{"id": "a", "attributes": {}}')
    write(tmp_path / "attributes/0.jsonl", ROWS)
    assert found(".") == ["attributes/0.jsonl", "v1/documents/0.jsonl"]


@pytest.mark.parametrize(
    ("names", "remark"),
    [
        ("test.jsonl train/0.jsonl val.jsonl", r"test.jsonl, val.jsonl .* train .* train/0.jsonl"),
        ("a/validation-0-of-1.parquet a/x.parquet", r"validation-0-of-1.parquet may be held-out"),
        ("Stories-train.txt Stories-valid.txt", r"Stories-valid.txt may be held-out"),
        ("x.jsonl x.jsonl.gz", r"x.jsonl and x.jsonl.gz may hold the same documents"),
        ("x.csv x.parquet", r"x.csv and x.parquet may hold"),
        ("val/0.jsonl val/1.jsonl", "^$"),
        ("contest.jsonl interval.jsonl a/x.jsonl b/x.jsonl", "^$"),
        ("a.py train.py test_a.py a.md", "^$"),
    ],
    ids=range(8),
)
def test_a_line_says_what_the_names_suggest(tmp_path, capsys, names, remark):
    for name in names.split():
        write(tmp_path / name, "some words")
    assert found(".") == sorted(names.split())
    assert re.search(remark, capsys.readouterr().err)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 52000000\n"


@pytest.mark.parametrize("suffix", ["", ".txt", ".csv", ".json", ".jsonl.zst", ".parquet", ".xyz"])
@pytest.mark.parametrize("beside", ["a.jsonl", "a.txt", "download.py"])
def test_an_lfs_pointer_is_refused(tmp_path, suffix, beside):
    write(tmp_path / beside, ROWS * 50)
    path = write(tmp_path / f"train{suffix}", POINTER)
    for source, options in ((".", {}), (path, {"plain_text": True, "encoding": "cp1252"})):
        with pytest.raises(ShardmillError, match=f"train{suffix}.*`git lfs pull`"):
            read(source, **options)


def test_pointers_to_pictures_and_pages_about_pointers_are_no_obstacle(tmp_path):
    write(tmp_path / "logo.png", POINTER)
    write(tmp_path / "a.md", POINTER + "is what a pointer looks like.")
    assert len(read(".").texts) == 1


@pytest.mark.parametrize("name", ["a.warc.wet.gz", "a.warc", "a.txt", "part-0"])
def test_a_web_archive_is_refused(tmp_path, name):
    record = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2\r\n\r\nHi\r\n\r\n"
    write(tmp_path / name, gzip.compress(record) * 2 if name.endswith("gz") else record * 2)
    with pytest.raises(ShardmillError, match=f"{name}.*WARC or WET"):
        read(".")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("nothing.txt", "no such file"),
        ("", "no such file"),
        ("someone/web", "write hf:someone/web"),
        ("*.parquet", "no file matches"),
        ("empty", "has no files to read"),
        ("pipe", "cannot be read twice"),
        ("shards", "use `shardmill retokenize`"),
    ],
)
def test_mistakes(tmp_path, source, problem):
    os.mkdir("empty")
    os.mkfifo("pipe")
    write(tmp_path / "shards/web_val_000000.bin", "")
    with pytest.raises(ShardmillError, match=problem):
        found(source)
