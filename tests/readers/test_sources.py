"""Which files a source stands for."""

import gzip
import os

import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import find_inputs
from tests.readers.reading import jsonl, write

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
