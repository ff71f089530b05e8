"""Huge documents go through, and what is past the limit is refused without being held."""

import tracemalloc

import pytest
import zstandard

from shardmill.errors import ShardmillError
from tests.marks import soak
from tests.readers.reading import parquet, read, write

pytestmark = pytest.mark.slow

MEGABYTE = 10**6
# What stands before and after one long document, which lies between two good ones.
FRAMES = {
    "a.jsonl": (b'"good"\n{"text": "', b'"}\n"good"\n'),
    "a.json": (b'["good", {"text": "', b'"}, "good"]'),
    "a.csv": (b'text\ngood\n"', b'"\ngood\n'),
    "a.txt": (b"good||", b"||good"),
}


def with_long_document(path, megabytes, line=b"x" * 1000):
    before, after = map(zstandard.compress, FRAMES[path.name])
    block = zstandard.compress(line * (MEGABYTE // len(line)))
    frames = [before, *[block] * megabytes, after]
    # Padding, so that the decompressor's own bursts stay small.
    return write(path, bytes(500).join(frames))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", *map(soak, ["a.json", "a.csv", "a.parquet"])])
def test_200_megabytes_go_through(tmp_path, name):
    if name in FRAMES:
        with_long_document(tmp_path / name, 200)
    else:
        write(tmp_path / name, parquet({"text": ["good", "x" * 200 * MEGABYTE, "good"]}))
    first, long, last = read(tmp_path / name, separator="||").texts
    assert (first, last) == ("good", "good")
    assert len(long) == long.count("x") == 200 * MEGABYTE


@pytest.mark.parametrize(
    ("name", "line"),
    [*((name, b"x") for name in FRAMES), soak("a.csv", b"x" * 9997 + b'""\n')],
    ids=[*FRAMES, "a cell of many lines"],
)
def test_more_than_the_limit_is_never_in_memory(tmp_path, name, line):
    path = with_long_document(tmp_path / name, 502, line)
    tracemalloc.start()
    try:
        result = read(path, separator="||", on_error="skip")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.skipped["too large"] == 1 and "at most 500 MB" in result.problems[0][1]
    assert result.texts == ["good"] * (1 if name == "a.csv" else 2)
    assert peak < 100 * MEGABYTE


def test_a_huge_text_file_is_refused_by_its_size(tmp_path):
    with write(tmp_path / "a.txt", "words " * 20_000).open("r+b") as file:
        file.truncate(100 * 10**9)  # sparse
    with pytest.raises(ShardmillError, match="500 MB; cut the file with --separator"):
        read(tmp_path / "a.txt")


def test_a_long_cell_keeps_its_text_and_the_line_numbers(tmp_path):
    text = 'a "word"\r\n' * 300_000
    quoted = text.replace('"', '""')
    result = read(write(tmp_path / "a.csv", f'text,id\n"{quoted}",1\nnext,2\n'))
    assert result.texts == [text, "next"]
    assert result.rows == [2, 300_003]


def test_nesting_up_to_the_limit_goes_through(tmp_path):
    def nested(depth):
        return '{"text": "a", "b": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    for name, data in {"a.jsonl": "{}\n{}", "a.json": "[{}, {}]"}.items():
        path = write(tmp_path / name, data.format(nested(1024), nested(1025)))
        result = read(path, on_error="skip")
        assert (result.texts, result.skipped) == (["a"], {"too deep": 1})
